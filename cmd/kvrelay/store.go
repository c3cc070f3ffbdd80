package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/internal/config"
	"kvrelay/internal/redisclient"
	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"
)

// storeFlags configure the store of KV blocks.
type storeFlags struct {
	Store string `name:"store" default:"memory" help:"Where KV blocks are kept: memory, or a redis://, rediss:// or redis+sentinel:// URL."`
	redisFlags
	StoreTTL  time.Duration   `name:"store-ttl" group:"tuning" default:"${store_ttl}" help:"How long Redis keeps a block after its last use."`
	StoreSize config.ByteSize `name:"store-size" group:"tuning" default:"512MiB" help:"Size of the memory store."`
}

// redisFlags are the credentials of a Redis --store that are not part of its URL.
type redisFlags struct {
	StoreCA           string `name:"store-ca" placeholder:"FILE" type:"path" help:"PEM certificates to trust for a rediss:// store, in place of the system's."`
	StorePasswordFile string `name:"store-password-file" placeholder:"FILE" type:"path" help:"File that holds the store's password. Each new connection reads it again."`
	StoreCert         string `name:"store-cert" placeholder:"FILE" type:"path" help:"PEM client certificate for a rediss:// store. Each new connection reads it again."`
	StoreKey          string `name:"store-key" placeholder:"FILE" type:"path" help:"PEM private key of --store-cert."`
}

func (f redisFlags) toRedisOptions(url string) redisclient.Options {
	return redisclient.Options{FlagName: "--store", URL: url, CAFile: f.StoreCA, PasswordFile: f.StorePasswordFile, CertFile: f.StoreCert, KeyFile: f.StoreKey}
}

func isMemoryStore(address string) bool {
	return strings.EqualFold(strings.TrimSpace(address), "memory")
}

// validateStoreScheme rejects an address without a URL scheme. It does not apply to "memory".
func validateStoreScheme(address string) error {
	if !strings.Contains(address, "://") {
		// The error omits address, since any part of it may be a password.
		return errors.New("--store: give memory, or a URL such as redis://127.0.0.1:6379")
	}
	return nil
}

// newOutageError wraps cause, the reason why the store is down, with a troubleshooting hint.
func newOutageError(name string, cause error) error {
	return fmt.Errorf("%s is down (%w): check that Redis is running, and the host, port and scheme (rediss for TLS) in --store", name, cause)
}

// validateStore returns the errors of openStore that need no connection.
func (f *storeFlags) validateStore() error {
	if isMemoryStore(f.Store) {
		return nil
	}
	if err := validateStoreScheme(f.Store); err != nil {
		return err
	}
	if f.StoreTTL < time.Second {
		return fmt.Errorf("--store-ttl is %v: give 1s or more", f.StoreTTL)
	}
	return f.toRedisOptions(f.Store).Validate()
}

// openStore also succeeds if Redis is unreachable: the store then starts in the down state.
func (f *storeFlags) openStore(ctx context.Context, log zerolog.Logger) (*blockStore, error) {
	if err := f.validateStore(); err != nil {
		return nil, err
	}
	if isMemoryStore(f.Store) {
		return &blockStore{Store: kvstore.NewMemory(int(f.StoreSize)), capacityInBytes: int(f.StoreSize), name: fmt.Sprintf("memory (%v)", f.StoreSize)}, nil
	}
	options := redis.Options{Options: f.toRedisOptions(f.Store), TTL: f.StoreTTL}
	options.Log = log
	redisStore, err := redis.Open(ctx, options)
	if err != nil {
		return nil, err // The error already names the flag.
	}
	return &blockStore{Store: redisStore, redis: redisStore, name: redisStore.String()}, nil
}

// A blockStore is an open --store: memory or Redis.
type blockStore struct {
	kvstore.Store
	redis           *redis.Store // nil for the memory store
	capacityInBytes int          // of the memory store; 0 for Redis
	name            string
}

func (s *blockStore) isUp() bool { return s.redis == nil || s.redis.IsUp() }

// areSavesPaused reports whether saves are paused because Redis has no maxmemory.
func (s *blockStore) areSavesPaused() bool { return s.redis != nil && s.redis.AreSavesPaused() }

// requireUp returns an error if the store is down, for commands that cannot wait for it.
func (s *blockStore) requireUp() error {
	if s.redis == nil {
		return nil
	}
	if err := s.redis.Err(); err != nil {
		return newOutageError(s.name, err)
	}
	return nil
}

// String returns the address or size of the store, without its credentials.
func (s *blockStore) String() string { return s.name }

// Close closes the store's connections.
func (s *blockStore) Close() error {
	if s.redis == nil {
		return nil
	}
	return s.redis.Close()
}
