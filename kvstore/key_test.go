package kvstore_test

import (
	"strings"
	"testing"

	"kvrelay/kvstore"
)

func TestHashesDependOnPartBoundaries(t *testing.T) {
	if kvstore.ComputeRootHash("ab", "c") == kvstore.ComputeRootHash("a", "bc") || kvstore.ComputeRootHash("a", "") == kvstore.ComputeRootHash("", "a") {
		t.Error("different tenant and salt pairs have equal root hashes")
	}
	if kvstore.NewNamespace("a") == kvstore.NewNamespace("a", "") {
		t.Error("appending an empty part did not change the namespace")
	}
}

func TestParseKeyAcceptsOnlyCanonicalNames(t *testing.T) {
	name := newExampleKey().String()
	if key, err := kvstore.ParseKey(name); key != newExampleKey() || err != nil {
		t.Errorf("ParseKey returned %v, %v, expected the example key", key, err)
	}
	suffix := strings.TrimPrefix(name, kvstore.KeyPrefix)
	hexDigits := strings.Replace(suffix, ":", "", 1)
	for _, invalidName := range []string{
		"", suffix, "x" + name, name + "00", name + "\n", name[:len(name)-2], kvstore.KeyPrefix,
		kvstore.KeyPrefix + strings.ToUpper(suffix),
		kvstore.KeyPrefix + hexDigits,
		kvstore.KeyPrefix + hexDigits[:30] + ":" + hexDigits[30:],
	} {
		if _, err := kvstore.ParseKey(invalidName); err == nil {
			t.Errorf("ParseKey(%q) succeeded, expected an error", invalidName)
		}
	}
}
