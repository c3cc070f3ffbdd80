package httpio

import (
	"testing"

	"kvrelay/internal/quota"
)

func TestSetKeysReusesLabelsOfRemainingKeys(t *testing.T) {
	policy := NewAccessPolicy(nil, false)
	policy.SetKeys([]string{"kept", "removed"}, quota.Limits{}, nil)
	for _, key := range []string{"kept", "removed"} {
		policy.keys.Load().findTenant(key).getLabel = func() string { return "cached" }
	}
	policy.SetKeys([]string{"kept"}, quota.Limits{}, nil)
	policy.SetKeys([]string{"removed", "kept"}, quota.Limits{}, nil)
	for key, expected := range map[string]string{"kept": "cached", "removed": deriveLabel("removed")} {
		if actual := policy.keys.Load().findTenant(key).getLabel(); actual != expected {
			t.Errorf("label of key %q: actual %q, expected %q", key, actual, expected)
		}
	}
}
