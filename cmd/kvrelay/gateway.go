package main

import (
	"cmp"
	"context"
	"os"
	"runtime"
	"runtime/debug"
	"slices"

	"github.com/alecthomas/kong"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/internal/config"
)

type gatewayCmd struct {
	remoteModelFlags
	apiServerFlags
	limitStoreFlags
}

func (c *gatewayCmd) Run(ctx context.Context, command *kong.Context, root *cli, log zerolog.Logger, registry *prometheus.Registry) error {
	plans, err := c.validateCommand(root.scope, log)
	if err != nil {
		return err
	}
	server, err := c.openServer(ctx, c.toRedisOptions(c.Store), log, registry)
	if err != nil {
		return err
	}
	defer server.Close()
	registerStoreUpGauge(registry, server.IsStoreUp)
	closeLimitStore, err := c.connectLimiter(ctx, server.Limiter(), registry, log)
	if err != nil {
		return err
	}
	defer closeLimitStore()

	defer runtime.KeepAlive(configureGC())

	if err := server.SetModels(ctx, listPlannedModels(plans)); err != nil {
		return annotateModelError(plans, err)
	}
	server.PrintBanner(command.Stdout)
	reloadableFlags := slices.Concat(listAccessFlags(), listFlagNames(&remoteModelFlags{}), []string{"models"})
	return server.Run(ctx, newReloadFunc(command, log, reloadableFlags, func(root *cli) error {
		plans, err := root.Gateway.planModels(root.scope)
		if err != nil {
			return err
		}
		return annotateModelError(plans, server.Reload(ctx, root.Gateway.toAccessConfig(), listPlannedModels(plans)))
	}))
}

func (c *gatewayCmd) validateCommand(scope config.Scope, _ zerolog.Logger) ([]modelPlan, error) {
	plans, err := c.planModels(scope)
	storeOptions := c.toRedisOptions(c.Store)
	return plans, scope.AnnotateError(cmp.Or(err, validateStoreOptions(storeOptions), c.validateServer(storeOptions)))
}

func (c *gatewayCmd) hasWorkers() bool { return len(c.Prefill)+len(c.Decode)+len(c.Worker) > 0 }

// planModels returns the model of the top-level flags, if they name a worker or
// "models" is empty, followed by the items of "models".
func (c *gatewayCmd) planModels(scope config.Scope) ([]modelPlan, error) {
	var plans []modelPlan
	if len(c.Models) == 0 || c.hasWorkers() {
		plan, err := planRemoteModel(&c.remoteModelFlags, scope)
		if err != nil {
			return nil, err
		}
		plans = append(plans, plan)
	}
	return c.Models.appendPlans(plans, false)
}

// configureGC makes garbage collections rare at low load, where they cause the tail
// latency, and reduces the heap overhead at high load. The caller must keep ballast
// alive. It counts as live heap, but is never accessed and so is not resident.
func configureGC() (ballast []byte) {
	if os.Getenv("GOGC")+os.Getenv("GOMEMLIMIT") != "" {
		return nil // The operator's setting takes precedence.
	}
	debug.SetGCPercent(50)
	return make([]byte, 64<<20)
}
