package testenv

import (
	"fmt"
	"testing"
)

// A SentinelSet is a master, its replica and the Sentinel that monitors them.
type SentinelSet struct {
	URL                       string // redis+sentinel://host:port/name
	Master, Replica, Sentinel *RedisServer
}

// SentinelName is the master name of a [SentinelSet].
const SentinelName = "blocks"

// StartRedisSentinel starts a set that is ready to fail over.
func StartRedisSentinel(tb testing.TB) *SentinelSet {
	tb.Helper()
	sentinelSet := &SentinelSet{Master: StartRedis(tb)}
	sentinelSet.Replica = StartRedis(tb, "replicaof 127.0.0.1 "+sentinelSet.Master.getPort())
	sentinelSet.Replica.waitForReplicaSync()
	sentinelSet.Sentinel = StartSentinel(tb, sentinelSet.Master.getPort())
	sentinelSet.URL = fmt.Sprintf("redis+sentinel://%s/%s", sentinelSet.Sentinel.Addr, SentinelName)
	return sentinelSet
}

// StartSentinel starts a Sentinel that monitors masterPort on loopback as [SentinelName]. Each element of config is a line of its configuration.
func StartSentinel(tb testing.TB, masterPort string, config ...string) *RedisServer {
	tb.Helper()
	return startRedis(tb, append([]string{fmt.Sprintf("sentinel monitor %s 127.0.0.1 %s 1", SentinelName, masterPort)}, config...))
}

// Failover waits until the replica has all of the master's keys, promotes it through the
// Sentinel, and kills the master. It swaps Master and Replica. Call it at most once.
func (s *SentinelSet) Failover() {
	sentinel := s.Sentinel
	sentinel.tb.Helper()
	ctx := sentinel.tb.Context()
	s.Replica.waitUntil("the replica to have every key", func() bool {
		return s.Replica.Client.DBSize(ctx).Val() == s.Master.Client.DBSize(ctx).Val()
	})
	sentinel.waitUntil("a replica eligible for promotion", func() bool { return sentinel.replyContains("OK", "sentinel", "failover", SentinelName) })
	sentinel.waitUntil("the promotion", func() bool {
		return sentinel.replyContains(s.Replica.getPort(), "sentinel", "get-master-addr-by-name", SentinelName)
	})
	s.Master.Stop()
	s.Master, s.Replica = s.Replica, s.Master
}
