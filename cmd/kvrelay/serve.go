package main

import (
	"cmp"
	"context"
	"slices"

	"github.com/alecthomas/kong"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/internal/config"
	"kvrelay/internal/redisclient"
)

type serveCmd struct {
	localEngineFlags
	servingFlags
	apiServerFlags
}

// Run starts a prefill and a decode engine for each local model, as the two workers of its pool.
func (c *serveCmd) Run(ctx context.Context, command *kong.Context, root *cli, log zerolog.Logger, registry *prometheus.Registry) error {
	plans, err := c.validateCommand(root.scope, log)
	if err != nil {
		return err
	}
	server, err := c.openServer(ctx, c.getDefaultResponseStore(), log, registry)
	if err != nil {
		return err
	}
	defer server.Close()
	engines, err := c.openLocalEngines(ctx, registry, log)
	if err != nil {
		return err
	}
	defer engines.Close()
	registerStoreUpGauge(registry, func() bool { return engines.store.isUp() && server.IsStoreUp() })

	if err := engines.startModels(ctx, plans, registry, log); err != nil {
		return err
	}
	server.SetMemoryLimit(applyMemoryLimit(engines.countMappedBytes(), engines.store.capacityInBytes+server.responseHeapBytes))
	if err := server.SetModels(ctx, listPlannedModels(plans)); err != nil {
		return annotateModelError(plans, err)
	}
	server.PrintBanner(command.Stdout, engines.listBannerRows(plans)...)
	return server.Run(ctx, newReloadFunc(command, log, slices.Concat(listAccessFlags(), []string{"models"}), func(root *cli) error {
		newPlans, err := root.Serve.planModels(root.scope)
		if err == nil {
			err = reuseLocalModels(plans, newPlans)
		}
		if err != nil {
			return err
		}
		return annotateModelError(newPlans, server.Reload(ctx, root.Serve.toAccessConfig(), listPlannedModels(newPlans)))
	}))
}

func (*serveCmd) getDefaultResponseStore() redisclient.Options {
	return redisclient.Options{URL: "memory"}
}

func (c *serveCmd) validateCommand(scope config.Scope, log zerolog.Logger) ([]modelPlan, error) {
	c.warnAboutUnusedModelFlags(scope, log)
	plans, err := c.planModels(scope)
	return plans, scope.AnnotateError(cmp.Or(err, c.validateServer(c.getDefaultResponseStore()), c.validateStore(), c.validateRuntime()))
}

// planModels returns the model of the top-level flags, if --model is set or "models"
// is empty, followed by the items of "models".
func (c *serveCmd) planModels(scope config.Scope) ([]modelPlan, error) {
	var plans []modelPlan
	if c.Models.servesTopLevelModel(scope) {
		plan := modelPlan{cfg: c.toModelConfig(c.toModelSource()), scope: scope, local: &c.localModelSettings}
		if err := plan.annotateError(c.validateSettings()); err != nil {
			return nil, err
		}
		plans = append(plans, plan)
	}
	return c.Models.appendPlans(plans, true)
}

func (l modelList) servesTopLevelModel(scope config.Scope) bool {
	return len(l) == 0 || len(scope.ListSetFlags("model")) > 0
}

// warnAboutUnusedModelFlags logs the top-level settings of a model if there is no
// such model. They are no error, because workers may share the file.
func (c *serveCmd) warnAboutUnusedModelFlags(scope config.Scope, log zerolog.Logger) {
	names := scope.ListSetFlags(slices.Concat(listFlagNames(&localModelSettings{}), listFlagNames(&servingFlags{}))...)
	if len(names) > 0 && !c.Models.servesTopLevelModel(scope) {
		log.Warn().Strs("settings", names).Msg(`these settings apply only to --model, which is not set; the items of "models" do not inherit them`)
	}
}
