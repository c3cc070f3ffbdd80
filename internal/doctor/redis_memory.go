package doctor

import (
	"cmp"
	"context"
	"fmt"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"kvrelay/internal/redisclient"
	"kvrelay/kvstore/redis"
)

// A storeChecker holds a reachable store and its measurements.
type storeChecker struct {
	cfg       StoreConfig
	store     *redis.Store
	servers   []redis.ServerInfo // empty if INFO is denied
	bandwidth bandwidth          // zero if it was not measured
}

// connectStore checks the connection and the memory settings. The checker is nil if the store is
// unusable; otherwise the caller must close its store.
func connectStore(ctx context.Context, cfg StoreConfig) (*storeChecker, []Finding) {
	finding := Finding{Check: checkRedisConnection}
	store, err := cfg.Open(ctx)
	if err != nil {
		return nil, []Finding{finding.withResult(StatusFailed, err.Error(), "correct "+cfg.FlagName+" or its credentials (docs/store.md)")}
	}
	checker := &storeChecker{cfg: cfg, store: store}
	finding.Subject = store.String()
	if err = store.Err(); err == nil {
		checker.servers, err = store.FetchServers(ctx)
	}
	if err != nil {
		store.Close()
		return nil, []Finding{finding.withResult(StatusFailed, err.Error(),
			"check that Redis is running, and the host, port and scheme (rediss for TLS) in "+cfg.FlagName)}
	}
	if len(checker.servers) == 0 {
		return checker, []Finding{
			finding.withResult(StatusOK, "connected", ""),
			Finding{Check: checkRedisLimit, Subject: finding.Subject}.withResult(StatusWarning,
				"INFO is denied or renamed, so the memory limit and the eviction policy are unknown",
				"grant +info in the user's ACL, or check that Redis has a maxmemory and maxmemory-policy volatile-lru"),
		}
	}
	findings := []Finding{finding.withResult(StatusOK, "connected to "+english.Plural(len(checker.servers), "master", ""), "")}
	for _, server := range checker.servers {
		findings = append(findings, checker.checkMemoryLimit(server), checker.checkEvictionPolicy(server))
	}
	return checker, findings
}

// formatConfigFix returns the instruction to set a Redis parameter.
func formatConfigFix(name, value string) string {
	return fmt.Sprintf("on every node, run CONFIG SET %[1]s %[2]s, and keep it with CONFIG REWRITE or, if Redis has no config file, --%[1]s %[2]s "+
		"on its command line; on a managed Redis, set it in the provider's settings", name, value)
}

func formatBytes[T int | int64 | float64](byteCount T) string {
	return humanize.IBytes(uint64(byteCount))
}

func (c *storeChecker) checkMemoryLimit(server redis.ServerInfo) Finding {
	finding := Finding{Check: checkRedisLimit, Subject: server.Addr, Values: map[string]float64{
		"used_bytes": float64(server.UsedBytes), "maxmemory_bytes": float64(server.MaxBytes),
	}}
	if server.MaxBytes > 0 {
		return finding.withResult(StatusOK, fmt.Sprintf("%s used of %s", formatBytes(server.UsedBytes), formatBytes(server.MaxBytes)), "")
	}
	observed := fmt.Sprintf("maxmemory is not set (%s used)", formatBytes(server.UsedBytes))
	fix := formatConfigFix("maxmemory", "SIZE") + ". SIZE is about 80% of the memory that Redis may use, such as 8gb"
	switch {
	case !c.cfg.HoldsBlocks: // --response-store-size bounds the data.
		return finding.withResult(StatusOK, observed, "")
	case c.store.AreSavesPaused():
		return finding.withResult(StatusFailed, observed+", and workers have paused their saves", fix)
	}
	return finding.withResult(StatusFailed, observed+", so Redis grows until workers pause their saves or it runs out of memory", fix)
}

func (c *storeChecker) checkEvictionPolicy(server redis.ServerInfo) Finding {
	finding, fix := Finding{Check: checkRedisPolicy, Subject: server.Addr}, formatConfigFix("maxmemory-policy", "volatile-lru")
	observed := "maxmemory-policy is " + cmp.Or(server.Policy, "not reported")
	switch {
	case server.Policy == "":
		return finding.withResult(StatusWarning, observed, fix)
	case c.cfg.HoldsBlocks && !server.HasEvictionPolicy():
		return finding.withResult(StatusFailed, observed+", so a full Redis rejects new blocks until old ones expire", fix)
	case c.cfg.HoldsResponses && redisclient.EvictsKeysWithoutTTL(server.Policy):
		return finding.withResult(StatusWarning, observed+", which can evict stored responses", fix)
	}
	return finding.withResult(StatusOK, observed, "")
}
