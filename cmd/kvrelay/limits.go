package main

import (
	"context"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/internal/config"
	"kvrelay/internal/quota"
	"kvrelay/internal/redisclient"
)

// limitFlags are the default limits of each tenant.
type limitFlags struct {
	RequestsPerMinute     config.Count `name:"requests-per-minute" placeholder:"N" help:"Requests that each tenant may make in a minute. Default: no limit."`
	TokensPerMinute       config.Count `name:"tokens-per-minute" placeholder:"N" help:"Prompt and completion tokens that each tenant may use in a minute. Default: no limit."`
	MaxConcurrentRequests config.Count `name:"max-concurrent-requests" placeholder:"N" help:"Requests that each tenant may have in progress. Default: no limit."`
}

func (f limitFlags) toLimits() quota.Limits {
	return quota.Limits{RequestsPerMinute: int(f.RequestsPerMinute), TokensPerMinute: int(f.TokensPerMinute), Concurrent: int(f.MaxConcurrentRequests)}
}

// limitStoreFlags configure a gateway's --store, which holds limit counters and no blocks.
type limitStoreFlags struct {
	Store string `name:"store" default:"memory" help:"Where tenants' limits are counted: memory, or the URL of a Redis that gateways share."`
	redisFlags
}

// connectLimiter makes limiter keep its counters in --store, if that is Redis, until closeStore is called.
// The flags must have passed [validateStoreOptions].
func (f *limitStoreFlags) connectLimiter(ctx context.Context, limiter *quota.Limiter, registry prometheus.Registerer, log zerolog.Logger) (closeStore func(), _ error) {
	if isMemoryStore(f.Store) {
		return func() {}, nil
	}
	// The client has no logger, since the limiter logs its own outages.
	client, err := redisclient.Open(ctx, f.toRedisOptions(f.Store))
	if err != nil {
		return nil, err
	}
	if err := client.Err(); err != nil {
		log.Warn().Err(newOutageError(client.String(), err)).Msg("limits are counted by this gateway alone until the store works")
	}
	stopSharing := limiter.UseSharedStore(client, log.With().Stringer("store", client).Logger())
	registerBoolGauge(registry, "kvrelay_limits_shared", "1 while tenants' limits are counted in Redis, and 0 while this gateway counts alone.",
		func() bool { return client.IsUp() && limiter.IsShared() })
	return func() {
		stopSharing()
		client.Close()
	}, nil
}
