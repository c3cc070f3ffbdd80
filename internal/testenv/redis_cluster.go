package testenv

import (
	"fmt"
	"testing"

	"github.com/redis/go-redis/v9"
)

// A Cluster is a Redis Cluster of three masters.
type Cluster struct {
	URL    string // contains only the address of Nodes[0]
	Nodes  []*RedisServer
	Client *redis.ClusterClient

	config []string
}

// StartRedisCluster starts a cluster, which takes two or three seconds. Each element of
// config is a line of every node's redis.conf. A restarted node rejoins with its slots and
// no keys.
func StartRedisCluster(tb testing.TB, config ...string) *Cluster {
	tb.Helper()
	const masterCount, slotCount = 3, 16384
	cluster := &Cluster{config: config}
	for i := range masterCount {
		node := cluster.addNode(tb)
		node.runCommand("cluster", "addslotsrange", i*slotCount/masterCount, (i+1)*slotCount/masterCount-1)
	}
	for _, node := range cluster.Nodes {
		node.waitUntil("the cluster to form", func() bool { return node.replyContains("cluster_state:ok", "cluster", "info") })
	}
	cluster.URL = cluster.Nodes[0].URL
	cluster.Client = redis.NewClusterClient(&redis.ClusterOptions{Addrs: []string{cluster.Nodes[0].Addr}})
	tb.Cleanup(func() { _ = cluster.Client.Close() })
	return cluster
}

// Failover adds a replica of Nodes[0] to Nodes, kills Nodes[0], and blocks until the
// replica serves its slots and keys.
func (c *Cluster) Failover() {
	master := c.Nodes[0]
	tb := master.tb
	tb.Helper()
	replica := c.addNode(tb)
	masterID := master.Client.ClusterMyID(tb.Context()).Val()
	replica.waitUntil("the replica to discover its master", func() bool { return replica.replyContains("OK", "cluster", "replicate", masterID) })
	replica.waitForReplicaSync()
	replicaID := replica.Client.ClusterMyID(tb.Context()).Val()
	for _, node := range c.Nodes {
		node.waitUntil("every node to discover the replica", func() bool {
			return node.replyContains(replicaID, "cluster", "replicas", masterID) && node.replyContains("cluster_state:ok", "cluster", "info")
		})
	}
	master.Stop()
	replica.runCommand("cluster", "failover", "takeover")
	for _, node := range c.Nodes[1:] {
		node.waitUntil("the replica's promotion", func() bool {
			return node.replyContains(replicaID, "cluster", "slots") && !node.replyContains(masterID, "cluster", "slots") &&
				node.replyContains("cluster_state:ok", "cluster", "info")
		})
	}
}

func (c *Cluster) addNode(tb testing.TB) *RedisServer {
	tb.Helper()
	busPort := FindFreePort(tb)
	node := StartRedis(tb, append([]string{"cluster-enabled yes", fmt.Sprint("cluster-port ", busPort)}, c.config...)...)
	node.runCommand("cluster", "set-config-epoch", len(c.Nodes)+1)
	for _, peer := range c.Nodes {
		peer.runCommand("cluster", "meet", "127.0.0.1", node.getPort(), busPort)
	}
	c.Nodes = append(c.Nodes, node)
	return node
}

func (s *RedisServer) waitForReplicaSync() {
	s.tb.Helper()
	s.waitUntil("the replica to synchronize", func() bool { return s.replyContains("master_link_status:up", "info", "replication") })
}
