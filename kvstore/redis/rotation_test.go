package redis_test

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync"
	"testing"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore/redis"

	"github.com/rs/zerolog"
)

func overwriteFile(t *testing.T, path, content string) {
	t.Helper()
	assertNoError(t, os.WriteFile(path+".new", []byte(content), 0o600))
	assertNoError(t, os.Rename(path+".new", path))
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	assertNoError(t, err)
	return string(content)
}

// runOnServers sends command to each of servers.
func runOnServers(t *testing.T, servers []*testenv.RedisServer, command ...any) {
	t.Helper()
	for _, server := range servers {
		assertNoError(t, server.Client.Do(t.Context(), command...).Err())
	}
}

// A deployment is the data nodes of a standalone Redis, a Cluster or a Sentinel set.
type deployment struct {
	url       string
	dataNodes []*testenv.RedisServer
}

func TestRotatedPasswordFileIsReadForNewConnections(t *testing.T) {
	t.Parallel()
	for name, startDeployment := range map[string]func(*testing.T) deployment{
		"standalone": func(t *testing.T) deployment {
			server := testenv.StartRedis(t)
			return deployment{url: server.URL, dataNodes: []*testenv.RedisServer{server}}
		},
		"Cluster": func(t *testing.T) deployment {
			cluster := testenv.StartRedisCluster(t)
			return deployment{url: cluster.URL, dataNodes: cluster.Nodes}
		},
		"Sentinel": func(t *testing.T) deployment {
			sentinelSet := testenv.StartRedisSentinel(t)
			return deployment{url: sentinelSet.URL, dataNodes: []*testenv.RedisServer{sentinelSet.Master}}
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			deployment, passwordFile := startDeployment(t), writeTempFile(t, testPassword+"-1\n")
			setPassword := func(password string) {
				runOnServers(t, deployment.dataNodes, "acl", "setuser", "kvrelay", "on", "resetpass", ">"+password, "~*", "&*", "+@all")
			}
			setPassword(testPassword + "-1")
			var log logBuffer
			store := openStore(t, redis.Options{URL: strings.Replace(deployment.url, "://", "://kvrelay@", 1), PasswordFile: passwordFile, Log: zerolog.New(&log)})

			// The session stays up, and concurrent calls need further connections.
			overwriteFile(t, passwordFile, testPassword+"-2\n")
			setPassword(testPassword + "-2")
			var calls sync.WaitGroup
			for i := range 8 {
				calls.Go(func() { assertRoundTrip(t, store, newEntries(fmt.Sprint("rotated", i), largeShape, 2)) })
			}
			calls.Wait()

			setPassword(testPassword + "-3")
			runOnServers(t, deployment.dataNodes, "client", "kill", "user", "kvrelay")
			waitUntil(t, "the authentication error", func() bool { return log.countOccurrences("rejected the username or password") > 0 })
			overwriteFile(t, passwordFile, "")
			waitUntil(t, "the file error", func() bool { return log.countOccurrences("is empty") > 0 })
			overwriteFile(t, passwordFile, testPassword+"-3")
			waitUntil(t, "recovery", store.IsUp)
			assertRoundTrip(t, store, newEntries("recovered", smallShape, 8))
			if log.countOccurrences(testPassword) != 0 {
				t.Error("the log contains the password")
			}
		})
	}
}

func TestClientCertificateErrorsNameTheCause(t *testing.T) {
	t.Parallel()
	certFile, keyFile := testenv.CreateCertificate(t)
	otherCertFile, otherKeyFile := testenv.CreateCertificate(t)
	for _, protocol := range []string{"TLSv1.2", "TLSv1.3"} {
		server, caFile := testenv.StartRedisTLS(t, "tls-auth-clients yes", "tls-ca-cert-file "+certFile, "tls-protocols "+protocol)
		combinedFile := writeTempFile(t, "\uFEFF"+strings.ReplaceAll(readFile(t, certFile)+readFile(t, keyFile), "\n", "\r\n"))
		assertRoundTrip(t, openStore(t, redis.Options{URL: server.URL, CAFile: caFile, CertFile: combinedFile, KeyFile: combinedFile}), newEntries("mtls", largeShape, 2))
		for range 10 { // The alert races with the first write.
			assertOpenFails(t, redis.Options{URL: server.URL, CAFile: caFile}, "requires a client certificate")
			assertOpenFails(t, redis.Options{URL: server.URL, CAFile: caFile, CertFile: otherCertFile, KeyFile: otherKeyFile}, "rejected the client certificate")
		}
	}
	const tlsURL = "rediss://127.0.0.1:1" // The errors precede a connection.
	assertOpenFails(t, redis.Options{URL: tlsURL, CertFile: certFile}, "both --store-cert and --store-key")
	assertOpenFails(t, redis.Options{URL: tlsURL, KeyFile: keyFile}, "both --store-cert and --store-key")
	assertOpenFails(t, redis.Options{URL: "redis://127.0.0.1:1", CertFile: certFile, KeyFile: keyFile}, "--store-cert requires TLS")
	assertOpenFails(t, redis.Options{URL: tlsURL, CertFile: certFile, KeyFile: keyFile + ".missing"}, "--store-key: open")
	assertOpenFails(t, redis.Options{URL: tlsURL, CertFile: certFile, KeyFile: otherKeyFile}, "does not match")
	assertOpenFails(t, redis.Options{URL: tlsURL, CertFile: certFile, KeyFile: writeTempFile(t, testPassword)}, "unencrypted key")
}

func TestRotatedCertificatesAreReadForNewConnections(t *testing.T) {
	t.Parallel()
	// One self-signed certificate is the CA, the server's and the client's.
	formatTLSConfig := func(port int, certFile, keyFile string) string {
		return fmt.Sprintf("tls-port %d\ntls-auth-clients yes\ntls-cert-file %[2]q\ntls-ca-cert-file %[2]q\ntls-key-file %[3]q", port, certFile, keyFile)
	}
	for _, mode := range []string{"standalone", "Cluster", "Sentinel"} {
		t.Run(mode, func(t *testing.T) {
			t.Parallel()
			certFile, keyFile := testenv.CreateCertificate(t)
			port, config := testenv.FindFreePort(t), ""
			if mode == "Cluster" {
				config = fmt.Sprint("cluster-enabled yes\ntls-cluster yes\ncluster-announce-ip 127.0.0.1\ncluster-port ", testenv.FindFreePort(t))
			}
			server := testenv.StartRedis(t, formatTLSConfig(port, certFile, keyFile), config)
			opts := redis.Options{URL: fmt.Sprint("rediss://127.0.0.1:", port), CAFile: certFile, CertFile: certFile, KeyFile: keyFile}
			switch mode {
			case "Cluster":
				assertNoError(t, server.Client.ClusterAddSlotsRange(t.Context(), 0, 16383).Err())
				waitUntil(t, "the Cluster", func() bool { return strings.Contains(server.Client.ClusterInfo(t.Context()).Val(), "cluster_state:ok") })
			case "Sentinel":
				sentinelPort := testenv.FindFreePort(t)
				testenv.StartSentinel(t, strconv.Itoa(port), formatTLSConfig(sentinelPort, certFile, keyFile), "tls-replication yes")
				opts.URL = fmt.Sprintf("rediss+sentinel://127.0.0.1:%d/%s", sentinelPort, testenv.SentinelName)
			}
			store := openStore(t, opts)
			assertRoundTrip(t, store, newEntries("before", smallShape, 4))
			if mode == "Sentinel" {
				return // A Sentinel has no CONFIG SET, so it cannot rotate its certificate.
			}

			newCertFile, newKeyFile := testenv.CreateCertificate(t)
			assertNoError(t, server.Client.Do(t.Context(), "config", "set", "tls-cert-file", newCertFile, "tls-key-file", newKeyFile, "tls-ca-cert-file", newCertFile).Err())
			assertNoError(t, server.Client.ClientKillByFilter(t.Context(), "type", "normal").Err())
			waitUntil(t, "the outage", func() bool { return !store.IsUp() })
			overwriteFile(t, certFile, readFile(t, newCertFile))
			overwriteFile(t, keyFile, readFile(t, newKeyFile))
			waitUntil(t, "recovery", store.IsUp)
			assertRoundTrip(t, store, newEntries("after", smallShape, 4))
		})
	}
}
