package redisclient

import "strings"

// EvictsKeysWithoutTTL reports whether Redis, with this maxmemory-policy, can evict a key that has no TTL.
func EvictsKeysWithoutTTL(policy string) bool { return strings.HasPrefix(policy, "allkeys-") }
