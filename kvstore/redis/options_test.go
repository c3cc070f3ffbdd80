package redis_test

import (
	"context"
	"errors"
	"net/url"
	"os"
	"regexp"
	"strings"
	"testing"
	"time"

	"kvrelay/internal/testenv"
	"kvrelay/kvstore/redis"

	"github.com/rs/zerolog"
)

const testPassword = "hunter2"

// assertOpenFails checks that Open returns a single-line error that contains
// expectedMessage and not the password.
func assertOpenFails(t *testing.T, opts redis.Options, expectedMessage string) {
	t.Helper()
	store, err := redis.Open(t.Context(), opts)
	if err == nil {
		_ = store.Close()
		t.Fatalf("Open(%s) succeeded with Err %v, expected an error", opts.URL, store.Err())
	}
	if message := err.Error(); !strings.Contains(message, expectedMessage) || strings.Contains(message, testPassword) || strings.Contains(message, "\n") {
		t.Errorf("%s: actual %q, expected one line with %q and no password", opts.URL, message, expectedMessage)
	}
}

func TestPasswords(t *testing.T) {
	t.Parallel()
	const password = testPassword + "@/:?#% é"
	server := testenv.StartRedis(t, `requirepass "`+password+`"`)
	buildURL := func(user *url.Userinfo) string { return "redis://" + user.String() + "@" + server.Addr }

	for _, opts := range []redis.Options{
		{URL: buildURL(url.UserPassword("", password))},
		{URL: buildURL(url.UserPassword("default", password)) + "/\r\n"},
		{URL: server.URL, PasswordFile: writeTempFile(t, password)},
		{URL: buildURL(url.User("default")), PasswordFile: writeTempFile(t, "\uFEFF"+password+"\r\n")},
	} {
		store := openStore(t, opts)
		assertRoundTrip(t, store, newEntries("password", smallShape, 1))
		if store.String() != server.URL {
			t.Errorf("String returned %q, expected the URL without credentials", store)
		}
	}
	assertOpenFails(t, redis.Options{URL: server.URL}, "requires a password")
	assertOpenFails(t, redis.Options{URL: buildURL(url.UserPassword("", testPassword))}, "rejected the username or password")
	assertOpenFails(t, redis.Options{URL: buildURL(url.UserPassword("nobody", password))}, "rejected the username or password")
}

func TestAuthFailureOnReconnectIsLoggedOnceAndRetried(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "user kvrelay on >other ~* +@all")
	server.Stop()
	var log logBuffer
	store := openStore(t, redis.Options{URL: "redis://kvrelay:" + testPassword + "@" + server.Addr, Log: zerolog.New(&log)})
	server.Start()
	waitUntil(t, "three failed authentication attempts", func() bool {
		entries := server.Client.ACLLog(t.Context(), 1).Val()
		return len(entries) == 1 && entries[0].Count >= 6 // HELLO, then AUTH
	})
	assertDown(t, store)
	assertNoError(t, server.Client.ACLSetUser(t.Context(), "kvrelay", ">"+testPassword).Err())
	waitUntil(t, "recovery", store.IsUp)
	if log.countOccurrences("rejected the username or password") != 1 || log.countOccurrences(testPassword) != 0 {
		t.Errorf("expected one authentication error and no password in the log:\n%s", &log.content)
	}
}

func TestDocumentedACLIsSufficient(t *testing.T) {
	t.Parallel()
	document, err := os.ReadFile("../../docs/store.md")
	assertNoError(t, err)
	rules := regexp.MustCompile(`(?m)^ACL SETUSER kvrelay (.*)$`).FindAllStringSubmatch(string(document), -1)
	if len(rules) != 3 {
		t.Fatalf("docs/store.md has %d ACL lines, expected one each for workers, Cluster and the kv commands", len(rules))
	}
	buildUserConfig := func(ruleIndices ...int) string {
		config := []string{"user kvrelay"}
		for _, i := range ruleIndices {
			config = append(config, strings.Replace(rules[i][1], "PASSWORD", testPassword, 1))
		}
		return strings.Join(config, " ")
	}
	buildURL := func(server *testenv.RedisServer) string { return "redis://kvrelay:" + testPassword + "@" + server.Addr }
	assertNoACLDenials := func(t *testing.T, servers ...*testenv.RedisServer) {
		for _, server := range servers {
			for _, entry := range server.Client.ACLLog(t.Context(), 10).Val() {
				t.Errorf("%s was denied", entry.Object)
			}
		}
	}

	t.Run("worker rules on database 3", func(t *testing.T) {
		server := testenv.StartRedis(t, buildUserConfig(0))
		store := openStore(t, redis.Options{URL: buildURL(server) + "/3"})
		testContract(t, store, nil)
		assertNoACLDenials(t, server)
		if keyspace := server.Client.Info(t.Context(), "keyspace").Val(); !strings.Contains(keyspace, "db3:") || strings.Contains(keyspace, "db0:") {
			t.Errorf("actual keyspace %q, expected keys in db3 and none in db0", keyspace)
		}
		assertNoError(t, server.Client.ACLSetUser(t.Context(), "kvrelay", "-info").Err())
		if servers, err := store.FetchServers(t.Context()); len(servers) != 0 || err != nil {
			t.Errorf("with INFO denied, FetchServers returned %v, %v, expected no servers and no error", servers, err)
		}
	})
	t.Run("all rules on a Cluster", func(t *testing.T) {
		cluster := testenv.StartRedisCluster(t, buildUserConfig(0, 1, 2))
		testScans(t, openStore(t, redis.Options{URL: buildURL(cluster.Nodes[0])}), cluster.Client, 3)
		assertNoACLDenials(t, cluster.Nodes...)
	})
	t.Run("user without access to the key prefix", func(t *testing.T) {
		assertOpenFails(t, redis.Options{URL: buildURL(testenv.StartRedis(t, "user kvrelay on >"+testPassword+" ~other:* +@all"))}, "lacks a permission")
	})
}

func TestTLS(t *testing.T) {
	t.Parallel()
	server, caFile := testenv.StartRedisTLS(t)
	_, otherCAFile := testenv.StartRedisTLS(t)
	assertRoundTrip(t, openStore(t, redis.Options{URL: server.URL, CAFile: caFile}), newEntries("tls", largeShape, 8))
	assertOpenFails(t, redis.Options{URL: server.URL}, "--store-ca")
	assertOpenFails(t, redis.Options{URL: server.URL, CAFile: otherCAFile}, "--store-ca")
	assertOpenFails(t, redis.Options{URL: strings.Replace(server.URL, "127.0.0.1", "localhost", 1), CAFile: caFile}, "check the hostname")
	assertDown(t, openStore(t, redis.Options{URL: strings.Replace(server.URL, "rediss", "redis", 1)}))
}

func TestOpenRejectsInvalidOptions(t *testing.T) {
	t.Parallel()
	server, renamedCommandServer := testenv.StartRedis(t), testenv.StartRedis(t, `rename-command HELLO ""`, `rename-command AUTH ""`)
	addressSuffix := "@" + server.Addr
	for expectedMessage, urls := range map[string][]string{
		"must start with redis://": {"", server.Addr, "http://:" + testPassword + addressSuffix, ":" + testPassword + addressSuffix, "redis:/:" + testPassword + addressSuffix},
		"percent-encode":           {"redis://:" + testPassword + "%zz" + addressSuffix, "redis://:" + testPassword + "/x" + addressSuffix, "redis://:" + testPassword + "#x" + addressSuffix, "redis://:1?" + testPassword + addressSuffix, "redis://:a " + testPassword + addressSuffix},
		"invalid host or port":     {"redis://", "redis://user:" + testPassword, "redis://:" + testPassword + "@", "redis://:" + testPassword + "@127.0.0.1:99999", server.URL + ","},
		"not a database number":    {server.URL + "/" + testPassword, server.URL + "/-1", server.URL + "/0/1"},
		"unknown or malformed":     {server.URL + "?password=" + testPassword, server.URL + "?sentinel_password=" + testPassword, server.URL + "?%zz"},
		"has no master name":       {"redis+sentinel://:" + testPassword + addressSuffix},
		"a user and no password":   {"redis://" + testPassword + addressSuffix},
		"has no database 99":       {server.URL + "/99"},
		"specify one host":         {server.URL + "," + testenv.StartRedis(t).Addr},
		"with no command renamed":  {"redis://:" + testPassword + "@" + renamedCommandServer.Addr},
	} {
		for _, url := range urls {
			assertOpenFails(t, redis.Options{URL: url}, expectedMessage)
		}
	}
	missingPath, tlsURL := t.TempDir()+"/missing", "rediss://"+server.Addr
	assertOpenFails(t, redis.Options{URL: server.URL, PasswordFile: missingPath}, "--store-password-file: open")
	assertOpenFails(t, redis.Options{URL: server.URL, PasswordFile: writeTempFile(t, "\n")}, "is empty")
	assertOpenFails(t, redis.Options{URL: "redis://:" + testPassword + addressSuffix, PasswordFile: writeTempFile(t, testPassword)}, "remove one")
	assertOpenFails(t, redis.Options{URL: server.URL, CAFile: missingPath}, "requires TLS")
	assertOpenFails(t, redis.Options{URL: tlsURL, CAFile: missingPath}, "--store-ca: open")
	assertOpenFails(t, redis.Options{URL: tlsURL, CAFile: writeTempFile(t, testPassword)}, "contains no certificate")
	assertOpenFails(t, redis.Options{URL: server.URL, TTL: -time.Hour}, "--store-ttl")

	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if _, err := redis.Open(ctx, redis.Options{URL: server.URL}); !errors.Is(err, context.Canceled) {
		t.Errorf("Open returned %v, expected context.Canceled", err)
	}
}
