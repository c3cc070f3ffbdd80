package chaos

import (
	"bytes"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/santhosh-tekuri/jsonschema/v6"
	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

// assertObjectsMatchSchemas validates every object, and rejects unknown fields.
func assertObjectsMatchSchemas(t *testing.T, releases []kubernetesObjects) {
	t.Helper()
	const prometheusOperator, keda = "github.com/prometheus-operator/prometheus-operator@v0.96.0", "github.com/kedacore/keda/v2@v2.21.2"
	customSchemas := map[string]*jsonschema.Schema{
		"monitoring.coreos.com/v1 ServiceMonitor": compileCRD(t, prometheusOperator, "example/prometheus-operator-crd/monitoring.coreos.com_servicemonitors.yaml"),
		"monitoring.coreos.com/v1 PrometheusRule": compileCRD(t, prometheusOperator, "example/prometheus-operator-crd/monitoring.coreos.com_prometheusrules.yaml"),
		"keda.sh/v1alpha1 ScaledObject":           compileCRD(t, keda, "config/crd/bases/keda.sh_scaledobjects.yaml"),
	}
	var builtInObjects []string
	for _, objects := range releases {
		for key, object := range objects {
			if schema, isCustom := customSchemas[object.Get("apiVersion").Str+" "+object.Get("kind").Str]; !isCustom {
				builtInObjects = append(builtInObjects, object.Raw)
			} else if err := schema.Validate(object.Value()); err != nil {
				t.Errorf("%s: %v", key, err)
			}
		}
	}
	cmd := exec.CommandContext(t.Context(), testenv.FindProgram(t, "kubernetes-validate"), "--strict", "-")
	cmd.Stdin = strings.NewReader(strings.Join(builtInObjects, "\n---\n"))
	// An unknown kind causes only a warning, so the objects that passed are counted.
	if output, err := cmd.CombinedOutput(); err != nil || bytes.Count(output, []byte(" passed ")) != len(builtInObjects) {
		t.Errorf("kubernetes-validate did not accept all %d objects: %v\n%s", len(builtInObjects), err, output)
	}
}

// compileCRD returns the schema of the CustomResourceDefinition at path in an operator's Go module.
func compileCRD(t *testing.T, module, path string) *jsonschema.Schema {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), testenv.FindProgram(t, "go"), "mod", "download", "-json", module)
	cmd.Dir = t.TempDir() // Within kvrelay's module, the command could edit go.sum.
	output, err := cmd.Output()
	if err != nil {
		testenv.SkipMissingDependency(t, "this test needs the Go module %s: %v %s", module, err, output)
	}
	data, err := os.ReadFile(filepath.Join(gjson.GetBytes(output, "Dir").Str, path))
	assertNoError(t, err)
	var definition jsonObject
	decodeYAML(t, string(data), &definition)
	schema := gjson.GetBytes(definition.encode(), "spec.versions.#(storage==true).schema.openAPIV3Schema").Value()
	forbidUnknownFields(schema)
	compiler := jsonschema.NewCompiler()
	assertNoError(t, compiler.AddResource("crd.json", schema))
	compiled, err := compiler.Compile("crd.json")
	assertNoError(t, err)
	return compiled
}

// forbidUnknownFields makes schema reject the fields that an API server would prune.
func forbidUnknownFields(schema any) {
	node, _ := schema.(map[string]any)
	if properties, ok := node["properties"].(map[string]any); ok {
		node["additionalProperties"] = false
		for _, property := range properties {
			forbidUnknownFields(property)
		}
	}
	if items, ok := node["items"]; ok {
		forbidUnknownFields(items)
	}
}
