package redis

import (
	"context"
	"math"
	"strconv"

	"kvrelay/internal/redisclient"

	goredis "github.com/redis/go-redis/v9"
)

// defaultHostFraction is the fraction of host memory that a Redis with no maxmemory may
// use. The remainder is reserved for fragmentation, snapshot forks and other processes,
// such as workers. The connector's memory.py has the same policy.
const defaultHostFraction = 0.25

// ServerInfo contains the memory statistics of one master, for all of its keys.
type ServerInfo struct {
	Addr      string // host:port, or the Sentinel master name
	UsedBytes int64
	MaxBytes  int64  // 0 for no limit
	Policy    string // maxmemory-policy

	hostBytes    int64 // physical memory, ignoring container limits; 0 if not reported
	replicaCount int64 // read only if MaxBytes is 0
}

// HasEvictionPolicy reports whether the server evicts blocks when it reaches MaxBytes.
func (s ServerInfo) HasEvictionPolicy() bool { return s.Policy != "noeviction" }

// FetchServers returns the memory statistics of each master. It omits masters that reply to
// INFO with an error, such as NOPERM.
func (s *Store) FetchServers(ctx context.Context) (servers []ServerInfo, err error) {
	err = s.forEachMaster(ctx, func(master *goredis.Client) error {
		return s.runOperation(ctx, redisclient.BaseTimeout, func(ctx context.Context, _ *redisclient.Session) error {
			server, err := s.fetchServer(ctx, master)
			if err == nil {
				servers = append(servers, server)
			} else if !redisclient.IsReply(err) {
				return err
			}
			return nil
		})
	})
	return servers, err
}

// fetchServer sends one INFO for each section, as Redis 6 requires. A field that
// the server omits is 0.
func (s *Store) fetchServer(ctx context.Context, master *goredis.Client) (ServerInfo, error) {
	info := master.InfoMap(ctx, "memory")
	parseField := func(section, name string) int64 {
		value, _ := strconv.ParseInt(info.Item(section, name), 10, 64)
		return value
	}
	server := ServerInfo{
		Addr: s.client.GetMasterName(master),
		// Not used_memory_rss, which falls when Redis is swapped out and may stay high after keys expire.
		UsedBytes: parseField("Memory", "used_memory"),
		MaxBytes:  parseField("Memory", "maxmemory"),
		Policy:    info.Item("Memory", "maxmemory_policy"),
		hostBytes: parseField("Memory", "total_system_memory"),
	}
	if info.Err() == nil && server.MaxBytes == 0 {
		info = master.InfoMap(ctx, "replication")
		server.replicaCount = parseField("Replication", "connected_slaves")
	}
	return server, info.Err()
}

// A memoryState classifies the memory limits of the masters.
type memoryState int32

const (
	memoryLimited   memoryState = iota // every master has a maxmemory
	memoryUnlimited                    // a master has none, and is below its threshold
	memoryPaused                       // a master has none, and has reached its threshold
	memoryUnknown                      // INFO is denied, or omits total_system_memory
)

// A memoryUsage describes the master with no maxmemory that is closest to its threshold.
type memoryUsage struct {
	state                     memoryState
	addr                      string
	usedBytes, thresholdBytes int64
}

// getHeadroom returns the number of bytes that may be saved before the next check.
func (u memoryUsage) getHeadroom() int64 {
	switch u.state {
	case memoryPaused:
		return 0
	case memoryUnlimited:
		return u.thresholdBytes - u.usedBytes
	default:
		return math.MaxInt64 / 2 // a byte count can be added without overflow
	}
}

// evaluateMemoryUsage compares each master's usage with its threshold. INFO does not
// identify nodes that share a host, so hostFraction is divided among all masters with no
// maxmemory and their replicas. If wasPaused, saves resume only when every master is below
// 90% of its threshold.
func evaluateMemoryUsage(masters []ServerInfo, hostFraction float64, wasPaused bool) memoryUsage {
	var nodeCount int64
	for _, master := range masters {
		if master.MaxBytes == 0 {
			nodeCount += 1 + master.replicaCount
		}
	}
	usage, highestRatio := memoryUsage{state: memoryUnknown}, -1.0
	if nodeCount == 0 {
		usage.state = memoryLimited
	}
	for _, master := range masters {
		if master.MaxBytes > 0 || master.hostBytes == 0 {
			continue
		}
		thresholdBytes := int64(float64(master.hostBytes)*hostFraction) / nodeCount
		if ratio := float64(master.UsedBytes) / float64(thresholdBytes); ratio > highestRatio {
			usage, highestRatio = memoryUsage{memoryUnlimited, master.Addr, master.UsedBytes, thresholdBytes}, ratio
		}
	}
	if highestRatio >= 1 || wasPaused && highestRatio >= 0.9 {
		usage.state = memoryPaused
	}
	return usage
}
