package engine

import (
	"reflect"
	"testing"
)

func TestEveryFingerprintFieldIsNamedAndChangesTheID(t *testing.T) {
	seenValues := map[string]bool{Fingerprint{}.ComputeID(): true}
	for index := range reflect.TypeFor[Fingerprint]().NumField() {
		var modified Fingerprint
		if field := reflect.ValueOf(&modified).Elem().Field(index); field.CanInt() {
			field.SetInt(1)
		} else if field.Kind() == reflect.Bool {
			field.SetBool(true)
		} else {
			field.SetString("x")
		}
		names, id := Fingerprint{}.ListDifferences(Fingerprint{}, modified, modified), modified.ComputeID()
		if len(names) != 1 || seenValues[names[0]] || seenValues[id] {
			t.Fatalf("%+v has the differences %q and the id %s; expected one new name and a new id", modified, names, id)
		}
		seenValues[names[0]], seenValues[id] = true, true
	}
}

// The expected id is the start of the SHA-256 of the six parts, as Go literals on one line each.
func TestFingerprintIDMatchesGoldenValue(t *testing.T) {
	fingerprint := Fingerprint{Weights: "w", Quantization: "q", Tokenizer: "t", Arithmetic: 1, Sampler: 2, Grammar: 3}
	if actual, expected := fingerprint.ComputeID(), "fp_7087b12f6326"; actual != expected {
		t.Errorf("actual id %s, expected %s", actual, expected)
	}
}
