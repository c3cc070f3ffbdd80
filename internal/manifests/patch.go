package main

import (
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v4"
)

// An operation is one step of a JSON Patch (RFC 6902).
type operation struct {
	Op    string `yaml:"op"`
	Path  string `yaml:"path"`
	Value any    `yaml:"value,omitempty"`
}

// buildComponent returns a Kustomize component that patches the objects of baseYAML into those of targetYAML.
// Both must have the same objects in the same order.
func buildComponent(baseYAML, targetYAML string) (string, error) {
	var baseObjects, targetObjects []map[string]any
	if err := yaml.Load([]byte(baseYAML), &baseObjects, yaml.WithAllDocuments()); err != nil {
		return "", err
	}
	if err := yaml.Load([]byte(targetYAML), &targetObjects, yaml.WithAllDocuments()); err != nil {
		return "", err
	}
	if !slices.EqualFunc(baseObjects, targetObjects, func(a, b map[string]any) bool { return formatTarget(a) == formatTarget(b) }) {
		return "", fmt.Errorf("the overlay's %d objects are not the base's %d, and a patch cannot add or remove one", len(targetObjects), len(baseObjects))
	}
	var component strings.Builder
	component.WriteString("apiVersion: kustomize.config.k8s.io/v1alpha1\nkind: Component\npatches:\n")
	for index, base := range baseObjects {
		operations := diffValues("", base, targetObjects[index])
		if len(operations) == 0 {
			continue
		}
		patch, err := yaml.Dump(operations, yaml.WithLineWidth(-1))
		if err != nil {
			return "", err
		}
		fmt.Fprintf(&component, "  - target: %s\n    patch: |\n", formatTarget(base))
		for line := range strings.Lines(string(patch)) {
			component.WriteString("      " + line)
		}
	}
	return component.String(), nil
}

func formatTarget(object map[string]any) string {
	metadata, _ := object["metadata"].(map[string]any)
	return fmt.Sprintf("{kind: %s, name: %s}", object["kind"], metadata["name"])
}

// diffValues returns the operations that turn base into target, at the JSON Pointer pointer. It leaves equal
// fields and list items unpatched, so that they keep a user's edits to the base, such as the gateway's image.
func diffValues(pointer string, base, target any) (operations []operation) {
	if reflect.DeepEqual(base, target) {
		return nil
	}
	switch target := target.(type) {
	case map[string]any:
		if base, ok := base.(map[string]any); ok {
			escaper := strings.NewReplacer("~", "~0", "/", "~1")
			for _, key := range slices.Sorted(maps.Keys(base)) {
				if _, exists := target[key]; !exists {
					operations = append(operations, operation{Op: "remove", Path: pointer + "/" + escaper.Replace(key)})
				}
			}
			for _, key := range slices.Sorted(maps.Keys(target)) {
				fieldPointer := pointer + "/" + escaper.Replace(key)
				if baseValue, exists := base[key]; exists {
					operations = append(operations, diffValues(fieldPointer, baseValue, target[key])...)
				} else {
					operations = append(operations, operation{"add", fieldPointer, target[key]})
				}
			}
			return operations
		}
	case []any:
		if base, ok := base.([]any); ok && len(base) == len(target) {
			for index := range target {
				operations = append(operations, diffValues(fmt.Sprint(pointer, "/", index), base[index], target[index])...)
			}
			return operations
		}
	}
	return []operation{{"replace", pointer, target}}
}
