// Command manifests generates the files under deploy/ that are derived from others: the Helm chart's copy
// of the alert rules, the plain manifests, and the patches of their vLLM overlay. It needs helm on PATH.
package main

//go:generate go run . ../../deploy

import (
	"fmt"
	"log"
	"maps"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
)

const (
	chartDirectory = "helm/kvrelay"
	chartHeader    = "# Generated from deploy/helm/kvrelay by go generate, which overwrites edits.\n"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 2 {
		log.Fatal("usage: manifests DEPLOY_DIRECTORY")
	}
	if err := os.Chdir(os.Args[1]); err != nil {
		log.Fatal(err)
	}
	if err := generateFiles(); err != nil {
		log.Fatal(err)
	}
}

func generateFiles() error {
	// A chart can read only files in its own directory.
	alerts, err := os.ReadFile("prometheus/alerts.yaml")
	if err != nil {
		return err
	}
	alertsHeader := "# Generated from deploy/prometheus/alerts.yaml by go generate, which overwrites edits.\n"
	if err := writeFile(chartDirectory+"/files/alerts.yaml", alertsHeader+string(alerts)); err != nil {
		return err
	}

	nativeFiles, err := renderChart()
	if err != nil {
		return err
	}
	for name, content := range nativeFiles {
		if err := writeFile("kubernetes/"+name, chartHeader+content); err != nil {
			return err
		}
	}

	vllmFiles, err := renderChart("--values", chartDirectory+"/values-vllm.yaml", "--set", "vllm.image=kvrelay-vllm")
	if err != nil {
		return err
	}
	// The overlay takes the model and the other settings from its base, where users edit them.
	delete(nativeFiles, "settings.yaml")
	delete(vllmFiles, "settings.yaml")
	component, err := buildComponent(joinFiles(nativeFiles), joinFiles(vllmFiles))
	if err != nil {
		return err
	}
	return writeFile("vllm/kubernetes/patches/kustomization.yaml", chartHeader+component)
}

// renderChart returns the output of each template by its file name. Images have the placeholder names that the
// kustomizations replace. The pods have no checksum, which an edit to settings.yaml would not update.
func renderChart(args ...string) (map[string]string, error) {
	cmd := exec.Command("helm", append([]string{"template", "kvrelay", chartDirectory, "--set", "image=kvrelay,restartOnConfigChange=false"}, args...)...)
	cmd.Stderr = os.Stderr
	output, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("helm template: %w", err)
	}
	files := map[string]string{}
	for _, document := range strings.Split(string(output), "---\n# Source: ")[1:] {
		source, content, _ := strings.Cut(document, "\n")
		files[path.Base(source)] += "---\n" + strings.TrimSpace(content) + "\n"
	}
	return files, nil
}

func joinFiles(files map[string]string) string {
	var documents strings.Builder
	for _, name := range slices.Sorted(maps.Keys(files)) {
		documents.WriteString(files[name])
	}
	return documents.String()
}

func writeFile(name, content string) error {
	if err := os.MkdirAll(filepath.Dir(name), 0o755); err != nil {
		return err
	}
	return os.WriteFile(name, []byte(content), 0o644)
}
