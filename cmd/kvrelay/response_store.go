package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
	"kvrelay/internal/redisclient"
	"kvrelay/internal/responsestore"
)

// The defaults of --response-store-size.
const (
	defaultResponseMemoryBytes = 32 << 20
	defaultResponseRedisBytes  = 256 << 20
)

// responseStoreFlags configure the storage of /v1/responses.
type responseStoreFlags struct {
	ResponseStore             string          `name:"response-store" placeholder:"off|memory|URL" help:"Where responses are stored. Default: a gateway's --store, and memory for serve."`
	ResponseStoreCA           string          `name:"response-store-ca" group:"tuning" placeholder:"FILE" type:"path" help:"Like --store-ca, for a URL in --response-store."`
	ResponseStorePasswordFile string          `name:"response-store-password-file" group:"tuning" placeholder:"FILE" type:"path" help:"Like --store-password-file, for a URL in --response-store."`
	ResponseStoreCert         string          `name:"response-store-cert" group:"tuning" placeholder:"FILE" type:"path" help:"Like --store-cert, for a URL in --response-store."`
	ResponseStoreKey          string          `name:"response-store-key" group:"tuning" placeholder:"FILE" type:"path" help:"Like --store-key, for a URL in --response-store."`
	ResponseStoreSize         config.ByteSize `name:"response-store-size" group:"tuning" placeholder:"SIZE" help:"Size of all stored responses, of which each tenant has an equal share. Default: 32MiB in memory, 256MiB in Redis."`
	ResponseTTL               time.Duration   `name:"response-ttl" group:"tuning" default:"720h" help:"How long a conversation is stored after its last turn."`
}

func (f *responseStoreFlags) getResponseRedisFlags() redisFlags {
	return redisFlags{StoreCA: f.ResponseStoreCA, StorePasswordFile: f.ResponseStorePasswordFile, StoreCert: f.ResponseStoreCert, StoreKey: f.ResponseStoreKey}
}

func (f *responseStoreFlags) isResponseStoreOff() bool {
	return strings.EqualFold(strings.TrimSpace(f.ResponseStore), "off")
}

// selectResponseStore returns the options of --response-store, or defaultOptions if it is not set.
func (f *responseStoreFlags) selectResponseStore(defaultOptions redisclient.Options) redisclient.Options {
	address := strings.TrimSpace(f.ResponseStore)
	if address == "" {
		return defaultOptions
	}
	options := f.getResponseRedisFlags().toRedisOptions(address)
	options.FlagName = "--response-store"
	return options
}

// validateResponseStore checks all that needs no connection. defaultOptions apply without --response-store.
func (f *responseStoreFlags) validateResponseStore(defaultOptions redisclient.Options) error {
	address := strings.TrimSpace(f.ResponseStore)
	switch {
	case f.isResponseStoreOff():
		return nil
	case f.ResponseTTL < time.Second:
		return fmt.Errorf("--response-ttl is %v: give 1s or more, or --response-store off", f.ResponseTTL)
	case !strings.Contains(address, "://") && address != "" && !isMemoryStore(address):
		return errors.New("--response-store: give off, memory, or a URL such as redis://127.0.0.1:6379")
	case !strings.Contains(address, "://") && f.getResponseRedisFlags() != redisFlags{}:
		return errors.New("--response-store-cert, --response-store-key, --response-store-ca and --response-store-password-file require a URL in --response-store")
	}
	return validateStoreOptions(f.selectResponseStore(defaultOptions))
}

// openResponseStore sets cfg.Responses, unless storage is off, and cfg.MemoryLimitBytes, which excludes a memory store.
// defaultOptions apply without --response-store.
func (f *responseStoreFlags) openResponseStore(ctx context.Context, cfg *gateway.Config, defaultOptions redisclient.Options) (closeStore func(), err error) {
	if err := f.validateResponseStore(defaultOptions); err != nil {
		return nil, err
	}
	if f.isResponseStoreOff() {
		cfg.MemoryLimitBytes = applyMemoryLimit(0, 0)
		return func() {}, nil
	}
	storeConfig := responsestore.Config{TTL: f.ResponseTTL, CapacityBytes: cmp.Or(int(f.ResponseStoreSize), defaultResponseMemoryBytes), Log: cfg.Log}
	if options := f.selectResponseStore(defaultOptions); !isMemoryStore(options.URL) {
		options.Log, options.DownMessage = cfg.Log, "the response store is down"
		if storeConfig.Redis, err = redisclient.Open(ctx, options); err != nil {
			return nil, err
		}
		storeConfig.CapacityBytes = cmp.Or(int(f.ResponseStoreSize), defaultResponseRedisBytes)
	}

	store := responsestore.New(storeConfig)
	cfg.Responses, cfg.MemoryLimitBytes = store, applyMemoryLimit(0, store.CountHeapBytes())
	promauto.With(cfg.Registry).NewCounterFunc(prometheus.CounterOpts{
		Name: "kvrelay_response_save_failures_total", Help: "Responses that could not be stored.",
	}, func() float64 { return float64(store.CountFailedSaves()) })
	return func() {
		if store.Close(); storeConfig.Redis != nil {
			storeConfig.Redis.Close()
		}
	}, nil
}
