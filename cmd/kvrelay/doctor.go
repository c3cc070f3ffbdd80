package main

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize/english"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/internal/config"
	"kvrelay/internal/doctor"
	"kvrelay/internal/httpserver"
	"kvrelay/internal/redisclient"
	"kvrelay/kvstore/redis"
)

// doctorCmd accepts all of the gateway's flags, so that it can replace "gateway" in any command line.
type doctorCmd struct {
	reportFlags
	CheckTimeout time.Duration `name:"check-timeout" default:"1m" help:"Timeout of each step: loading a model's tokenizer, connecting to its workers, and one hand-off."`
	gatewayCmd
}

func (c *doctorCmd) Run(ctx context.Context, command *kong.Context, root *cli) (err error) {
	if c.CheckTimeout <= 0 {
		return fmt.Errorf("--check-timeout is %v, expected a positive duration such as 1m", c.CheckTimeout)
	}
	cfg := doctor.Config{Stores: c.listStoreConfigs(), Timeout: c.CheckTimeout}
	if len(cfg.Stores) == 0 || len(root.scope.ListSetFlags("config", "listen", "admin-listen", "model", "models", "prefill", "decode", "worker")) > 0 {
		if cfg.Gateway, err = c.buildGatewayConfig(); err != nil {
			return err
		}
	}
	if cfg.Models, err = c.listModelConfigs(root.scope); err != nil {
		return err
	}
	report := doctor.Run(ctx, cfg)
	if err := ctx.Err(); err != nil {
		return err
	}
	if err := c.writeReport(command.Stdout, report); err != nil {
		return err
	}
	if failureCount := report.CountFindings(doctor.StatusFailed); failureCount > 0 {
		return errors.New(english.Plural(failureCount, "check", "") + " failed")
	}
	return nil
}

// listModelConfigs omits the models without workers, which serve runs in its own process.
func (c *doctorCmd) listModelConfigs(scope config.Scope) (models []doctor.ModelConfig, _ error) {
	var plans []modelPlan
	if c.hasWorkers() {
		plan, err := planRemoteModel(&c.remoteModelFlags, scope)
		if err != nil {
			return nil, err
		}
		plans = append(plans, plan)
	}
	plans, err := c.Models.appendPlans(plans, true)
	if err != nil {
		return nil, err
	}
	for _, plan := range plans {
		serverConfig, err := c.buildServerConfig(zerolog.Nop(), prometheus.NewRegistry())
		if err != nil {
			return nil, err
		}
		if plan.local == nil {
			models = append(models, plan.model.ToDoctorConfig(serverConfig))
		}
	}
	return models, nil
}

func (c *doctorCmd) listStoreConfigs() (stores []doctor.StoreConfig) {
	blockOptions := c.toRedisOptions(c.Store)
	responseOptions := c.selectResponseStore(blockOptions)
	isStoreShared := responseOptions.FlagName == blockOptions.FlagName
	if !isMemoryStore(c.Store) {
		store := newStoreConfig(blockOptions)
		store.HoldsBlocks, store.HoldsResponses = true, isStoreShared
		stores = append(stores, store)
	}
	if !isStoreShared && strings.Contains(responseOptions.URL, "://") {
		store := newStoreConfig(responseOptions)
		store.HoldsResponses = true
		stores = append(stores, store)
	}
	return stores
}

func newStoreConfig(options redisclient.Options) doctor.StoreConfig {
	return doctor.StoreConfig{FlagName: options.FlagName, Open: func(ctx context.Context) (*redis.Store, error) {
		if err := validateStoreOptions(options); err != nil {
			return nil, err
		}
		return redis.Open(ctx, redis.Options{Options: options, TTL: doctor.ProbeTTL})
	}}
}

// buildGatewayConfig addresses the gateway that listens on this host with the same settings.
func (c *doctorCmd) buildGatewayConfig() (cfg doctor.GatewayConfig, err error) {
	const timeout = 5 * time.Second
	var tlsConfig *tls.Config
	if c.TLSCert != "" {
		if tlsConfig, err = httpserver.NewPinnedClientConfig(c.TLSCert); err != nil {
			return cfg, fmt.Errorf("--tls-cert: %w", err)
		}
	}
	// Unlike the default transport, this one ignores HTTP_PROXY.
	cfg.Client = &http.Client{Timeout: timeout, Transport: &http.Transport{DisableKeepAlives: true, TLSClientConfig: tlsConfig}}
	cfg.AdminKey = string(c.AdminKey)
	var adminErr error
	cfg.APIURL, err = resolveLocalURL("--listen", c.Listen, c.TLSCert != "")
	cfg.AdminURL, adminErr = resolveLocalURL("--admin-listen", c.AdminListen, c.TLSCert != "")
	return cfg, cmp.Or(err, adminErr)
}
