package main

import (
	"encoding/json/v2"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

const deployDirectory = "../../deploy"

func runPromtool(t *testing.T, args ...string) {
	t.Helper()
	if output, err := exec.CommandContext(t.Context(), testenv.FindProgram(t, "promtool"), args...).CombinedOutput(); err != nil {
		t.Errorf("promtool %s: %v\n%s", args, err, output)
	}
}

func TestEveryAlertIsTestedAndDocumented(t *testing.T) {
	alertTests, manual := readFileText(t, deployDirectory, "prometheus/alerts_test.yaml"), readFileText(t, "../../docs/monitoring.md")
	alerts := regexp.MustCompile(`- alert: (\w+)`).FindAllStringSubmatch(readFileText(t, deployDirectory, "prometheus/alerts.yaml"), -1)
	for _, alert := range alerts {
		if !strings.Contains(alertTests, alert[1]) || !strings.Contains(manual, alert[1]) {
			t.Errorf("%s needs a case in alerts_test.yaml and an entry in monitoring.md", alert[1])
		}
	}
	runPromtool(t, "test", "rules", filepath.Join(deployDirectory, "prometheus/alerts_test.yaml"))
}

func TestGrafanaQueriesAreValid(t *testing.T) {
	var rules []jsonObject
	for _, query := range gjson.Get(readFileText(t, deployDirectory, "grafana/dashboard.json"), "panels.#.targets.#.expr|@flatten").Array() {
		rules = append(rules, jsonObject{"record": "query", "expr": strings.ReplaceAll(query.Str, "$__rate_interval", "1m")})
	}
	file := filepath.Join(t.TempDir(), "rules.json")
	data, _ := json.Marshal(jsonObject{"groups": []jsonObject{{"name": "grafana", "rules": rules}}})
	if err := os.WriteFile(file, data, 0o600); err != nil || len(rules) == 0 {
		t.Fatalf("%d queries: %v", len(rules), err)
	}
	runPromtool(t, "check", "rules", "--lint=none", file)
}

// No fault is injected, so the test also checks that each series exists before
// its first increment, which rate() would otherwise miss.
func TestDeployFilesReferenceOnlyExportedSeries(t *testing.T) {
	cluster := startCluster(t, 1, 1)
	for _, prompt := range [][]int{buildPrompt(200), buildPrompt(3)} {
		streamCompletion(t, newSDKClient(cluster.gateway), buildLongRequest(4, 0).withFields(jsonObject{"prompt": prompt}))
	}
	exportedMetrics := fetchMetrics(t, cluster.gateway) + fetchMetrics(t, cluster.workers["decode-0"])

	selectorPattern := regexp.MustCompile(`\b(kvrelay_\w+)(\{[^}]*\})?`)
	matcherPattern := regexp.MustCompile(`(\w+)(?:=~?|!~)"([^"]*)"`)
	checkedCount := 0
	err := filepath.WalkDir(deployDirectory, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		for _, selector := range selectorPattern.FindAllStringSubmatch(strings.ReplaceAll(readFileText(t, path), `\"`, `"`), -1) {
			if selector[1] == "kvrelay_vllm" { // the connector's Python package
				continue
			}
			patterns := []string{`[{ ]`}
			for _, matcher := range matcherPattern.FindAllStringSubmatch(selector[2], -1) {
				switch label := matcher[1]; label {
				case "job", "instance": // Prometheus adds these.
				case "model":
					patterns = append(patterns, `\{.*model="m"`)
				default:
					for value := range strings.SplitSeq(matcher[2], "|") {
						patterns = append(patterns, `\{.*`+label+`="`+value+`"`)
					}
				}
			}
			for _, pattern := range patterns {
				if checkedCount++; !regexp.MustCompile(`(?m)^` + selector[1] + pattern).MatchString(exportedMetrics) {
					t.Errorf("%s references %s, but no series matches %s", path, selector[0], selector[1]+pattern)
				}
			}
		}
		return nil
	})
	if err != nil || checkedCount == 0 {
		t.Fatalf("%d series were checked: %v", checkedCount, err)
	}
}
