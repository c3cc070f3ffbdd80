package redisclient

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"sync"
	"time"

	goredis "github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
	"golang.org/x/sync/errgroup"
)

const (
	connectionsPerNode = 16
	// probeKey matches the key pattern of every documented ACL.
	probeKey = "kvrelay:kv:probe"
)

// A Session is a go-redis client for the detected server mode. It is closed at the next
// outage.
type Session struct {
	client  goredis.UniversalClient
	masters []*goredis.Client // the masters at connection time; client owns them
}

// Pipeline starts a pipeline, whose commands are routed by their keys.
func (s *Session) Pipeline() goredis.Pipeliner { return s.client.Pipeline() }

// Commands returns the client for single commands and scripts, which are routed by their keys.
func (s *Session) Commands() goredis.Cmdable { return s.client }

// connect returns a session that has passed a probe. In addition to the URL's addresses it
// tries peerAddrs, the masters of the previous session, because the node in the URL may
// have failed.
func (t *target) connect(ctx context.Context, peerAddrs []string) (*Session, error) {
	addr, mode, err := t.findReachableAddress(ctx, peerAddrs)
	if err != nil {
		return nil, err
	}
	opts := t.buildClientOptions(addr)
	opts.DB, opts.IsClusterMode = t.db, mode == "cluster"
	opts.MasterName = t.masterName
	opts.SentinelUsername, opts.SentinelPassword = t.sentinelCredentials.username, t.sentinelCredentials.password
	session := &Session{client: goredis.NewUniversalClient(opts)}

	// Only closing a client interrupts its reads.
	defer context.AfterFunc(ctx, session.close)()
	if session.masters, err = session.FindMasters(ctx); err == nil {
		err = session.probeMasters(ctx)
	}
	if err != nil {
		session.close()
		return nil, t.toSetupError(err)
	}
	return session, nil
}

// findReachableAddress sends HELLO to all addresses concurrently and returns the first
// usable one. go-redis, given all addresses, would block on an unresponsive one.
func (t *target) findReachableAddress(ctx context.Context, peerAddrs []string) (addr, mode string, err error) {
	type helloResult struct {
		addr, mode string
		err        error
	}
	addrs := slices.Concat(t.addrs, peerAddrs)
	slices.Sort(addrs)
	addrs = slices.Compact(addrs)
	results := make(chan helloResult, len(addrs))

	var goroutines sync.WaitGroup
	defer goroutines.Wait()
	ctx, cancel := context.WithTimeout(ctx, BaseTimeout)
	defer cancel()
	for _, addr := range addrs {
		goroutines.Go(func() {
			mode, err := t.getServerMode(ctx, addr)
			results <- helloResult{addr, mode, err}
		})
	}
	for range addrs {
		result := <-results
		if result.err == nil {
			return result.addr, result.mode, nil
		}
		if _, isSetupError := errors.AsType[setupError](result.err); isSetupError || err == nil {
			err = result.err
		}
	}
	return "", "", err
}

// getServerMode returns the mode of the server at addr, or an error if the mode is
// incompatible with the URL. It uses HELLO, which ACLs cannot deny.
func (t *target) getServerMode(ctx context.Context, addr string) (mode string, err error) {
	usesSentinel, opts := t.masterName != "", t.buildClientOptions(addr).Simple()
	if usesSentinel {
		opts.CredentialsProviderContext, opts.Username, opts.Password = nil, t.sentinelCredentials.username, t.sentinelCredentials.password
	}
	client := goredis.NewClient(opts)
	defer client.Close()
	defer context.AfterFunc(ctx, func() { _ = client.Close() })()

	helloCommand := goredis.NewMapStringInterfaceCmd(ctx, "hello", respVersion)
	err = client.Process(ctx, helloCommand)
	mode, _ = helloCommand.Val()["mode"].(string)
	switch {
	case usesSentinel && goredis.IsAuthError(err):
		return "", t.flagName.newSetupError("the Sentinel rejected the credentials: check ?sentinel_password= and sentinel_username in the --store URL")
	case err != nil && ctx.Err() != nil:
		return "", fmt.Errorf("no response from %s: %w", addr, ctx.Err())
	case err != nil:
		return "", t.toSetupError(err)
	case usesSentinel && mode != "sentinel":
		return "", setupError(addr + " is not a Sentinel: specify the Sentinel addresses, or use a redis:// URL")
	case !usesSentinel && mode == "sentinel":
		return "", setupError(addr + " is a Sentinel: write redis+sentinel://" + addr + "/<master name>")
	case mode == "cluster" && t.db != 0:
		return "", t.flagName.newSetupError("a Cluster has only database 0: remove the database number from the --store URL")
	case mode == "standalone" && !slices.Equal(t.addrs, []string{addr}):
		return "", t.flagName.newSetupError("%s is not a Cluster node: specify one host in the --store URL", addr)
	}
	return mode, nil
}

// toSetupError converts an error caused by configuration to a setupError with a remedy. It
// returns other errors unchanged.
func (t *target) toSetupError(err error) error {
	if certificateErr, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
		return t.flagName.newSetupError("TLS certificate verification failed (%v): check the hostname, and set the CA certificate with --store-ca", certificateErr.Err)
	}
	switch {
	case isClientCertificateAlert(err) && t.certFile == "":
		return t.flagName.newSetupError("the server requires a client certificate (%v): set --store-cert and --store-key", err)
	case isClientCertificateAlert(err):
		return t.flagName.newSetupError("the server rejected the client certificate (%v): check that --store-cert has not expired, and is issued by a CA in Redis's tls-ca-cert-file", err)
	case goredis.IsAuthError(err) && !t.hasPassword():
		return t.flagName.newSetupError("the server requires a password: use --store-password-file, or put :password@ before the host")
	case goredis.IsAuthError(err):
		return t.flagName.newSetupError("the server rejected the username or password: check the --store URL or --store-password-file")
	case goredis.IsPermissionError(err):
		return setupError(fmt.Sprintf("the user lacks a permission (%v): grant the ACL rules in docs/store.md", err))
	case goredis.HasErrorPrefix(err, "DB index"):
		return t.flagName.newSetupError("the server has no database %d: correct the number in the --store URL", t.db)
	case goredis.HasErrorPrefix(err, "unknown command"): // this reply quotes the arguments, and so the password
		return setupError("the server does not support a required command: use Redis 6 or later, with no command renamed")
	case errors.Is(err, goredis.Nil):
		return t.flagName.newSetupError("the Sentinel has no master named %q: correct the --store URL", t.masterName)
	}
	return err
}

// respVersion selects RESP2, in which go-redis does not poll for push messages before each
// reply.
const respVersion = 2

// buildClientOptions disables go-redis's retries and enables context deadlines; the breaker
// reconnects. With its defaults, go-redis can block a call for 20 seconds.
func (t *target) buildClientOptions(addr string) *goredis.UniversalOptions {
	opts := &goredis.UniversalOptions{
		Addrs:                      []string{addr},
		CredentialsProviderContext: t.readCredentials,
		TLSConfig:                  t.tlsConfig, // selects a Cluster's TLS ports

		ContextTimeoutEnabled: true,
		DialTimeout:           BaseTimeout,
		ReadTimeout:           time.Minute, // for go-redis's background work, which has no context
		DialerRetries:         1,           // counts total attempts, not retries
		MaxRetries:            -1,
		MinRetryBackoff:       -1, // a Cluster's redirections are still followed
		MaxRetryBackoff:       -1,

		PoolSize:         connectionsPerNode,
		PipelinePoolSize: -1,      // no second pool
		ReadBufferSize:   4 << 10, // larger replies are read directly into the caller's buffer

		Protocol:                 respVersion,
		DisableIdentity:          true,
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
	}
	if t.tlsConfig != nil {
		opts.Dialer = t.dialTLS
	}
	return opts
}

// FindMasters returns a client for each current master. In a Cluster, it omits masters
// without slots.
func (s *Session) FindMasters(ctx context.Context) ([]*goredis.Client, error) {
	cluster, ok := s.client.(*goredis.ClusterClient)
	if !ok {
		return []*goredis.Client{s.client.(*goredis.Client)}, nil
	}
	ctx, cancel := context.WithTimeout(ctx, BaseTimeout)
	defer cancel()

	// After a failover, Redis 7.0 still lists the failed master, without slots. Redis 6 has
	// neither CLUSTER SHARDS nor that behaviour.
	shards, err := cluster.ClusterShards(ctx).Result()
	if err != nil && !IsReply(err) {
		return nil, err
	}
	hasNoSlots := make(map[string]bool)
	for _, shard := range shards {
		for _, node := range shard.Nodes {
			for _, port := range []int64{node.Port, node.TLSPort} {
				hasNoSlots[net.JoinHostPort(node.Endpoint, strconv.FormatInt(port, 10))] = len(shard.Slots) == 0
			}
		}
	}

	var mu sync.Mutex
	var masters []*goredis.Client
	err = cluster.ForEachMaster(ctx, func(_ context.Context, master *goredis.Client) error {
		mu.Lock()
		defer mu.Unlock()
		if !hasNoSlots[master.NodeAddress()] {
			masters = append(masters, master)
		}
		return nil
	})
	if err == nil && len(masters) == 0 {
		err = errors.New("no node of the Cluster has slots")
	}
	return masters, err
}

// probeMasters sends STRLEN of probeKey, which is never written, to every master. Unlike
// PING, that fails whenever a block read would fail.
func (s *Session) probeMasters(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, BaseTimeout)
	defer cancel()
	var probes errgroup.Group
	for _, master := range s.masters {
		probes.Go(func() error {
			err := master.StrLen(ctx, probeKey).Err()
			if _, isMoved := goredis.IsMovedError(err); isMoved || IsWrongType(err) {
				return nil
			}
			return err
		})
	}
	return probes.Wait()
}

// getPeerAddrs returns the addresses of a Cluster's masters.
func (s *Session) getPeerAddrs() (addrs []string) {
	if _, ok := s.client.(*goredis.ClusterClient); ok {
		for _, master := range s.masters {
			addrs = append(addrs, master.Options().Addr)
		}
	}
	return addrs
}

// close also interrupts in-flight calls. It is idempotent.
func (s *Session) close() {
	_ = s.client.Close()
}

// IsReply reports whether err is an error reply from the server, as opposed to a network
// error or timeout.
func IsReply(err error) bool {
	_, ok := errors.AsType[goredis.Error](err)
	return ok
}

// IsWrongType reports whether err is a WRONGTYPE reply.
func IsWrongType(err error) bool {
	return err != nil && goredis.HasErrorPrefix(err, "WRONGTYPE")
}
