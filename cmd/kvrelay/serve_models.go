package main

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/internal/gateway"
	"kvrelay/internal/telemetry"
)

// listLocalPlans returns pointers to the plans of the models that run in this process.
func listLocalPlans(plans []modelPlan) (localPlans []*modelPlan) {
	for i := range plans {
		if plans[i].local != nil {
			localPlans = append(localPlans, &plans[i])
		}
	}
	return localPlans
}

// startModels loads the local models of plans, starts two engines for each, and sets their [modelPlan.model].
func (e *localEngines) startModels(ctx context.Context, plans []modelPlan, registry prometheus.Registerer, log zerolog.Logger) error {
	localPlans := listLocalPlans(plans)
	for _, plan := range localPlans {
		if _, err := e.addModel(ctx, plan.local, log); err != nil {
			return plan.annotateError(err)
		}
	}
	e.configureModels()
	for i, plan := range localPlans {
		var err error
		if plan.model, err = e.startEnginePair(plan.cfg, e.models[i], registry, log); err != nil {
			return plan.annotateError(err)
		}
	}
	return nil
}

func (e *localEngines) startEnginePair(cfg gateway.ModelConfig, model *localModel, registry prometheus.Registerer, log zerolog.Logger) (gateway.Model, error) {
	workers := map[engine.Role]pool.Worker{}
	for _, role := range []engine.Role{engine.Prefill, engine.Decode} {
		workerName := string(role) + "-0" // the name that the pool assigns
		workerRegistry := prometheus.WrapRegistererWith(prometheus.Labels{"model": telemetry.SanitizeLabel(cfg.GetName()), "worker": workerName}, registry)
		nativeEngine, err := e.startEngine(model, workerRegistry, log.With().Str("model", cfg.GetName()).Str("worker", workerName).Logger())
		if err != nil {
			return gateway.Model{}, err
		}
		workers[role] = pool.NewLocalWorker(nativeEngine, e.getStoreState)
	}
	return gateway.NewLocalModel(cfg, gateway.LocalEngines{Metadata: model.metadata, Prefill: workers[engine.Prefill], Decode: workers[engine.Decode]}, log)
}

// reuseLocalModels gives each local model of newPlans its running engines. It returns an error if
// newPlans adds or removes a local model, or changes a local item. A change of the top-level
// flags is no error: like the other flags that need a restart, they keep their values.
func reuseLocalModels(runningPlans, newPlans []modelPlan) error {
	const remedy = "a model that runs in this process changes only with a restart"
	unmatchedPlans := listLocalPlans(runningPlans)
	for _, plan := range listLocalPlans(newPlans) {
		index := slices.IndexFunc(unmatchedPlans, func(running *modelPlan) bool {
			return running.isItem == plan.isItem && (!plan.isItem || running.cfg.GetName() == plan.cfg.GetName())
		})
		if index < 0 {
			return plan.scope.AnnotateError(fmt.Errorf("the new settings add the local model %q; %s", plan.cfg.GetName(), remedy))
		}
		running := unmatchedPlans[index]
		if changedFlags := running.scope.ListChangedFlags(plan.scope); plan.isItem && len(changedFlags) > 0 {
			return plan.scope.AnnotateError(fmt.Errorf("the new settings change --%s of %q; %s", strings.Join(changedFlags, ", --"), plan.cfg.GetName(), remedy))
		}
		plan.model, unmatchedPlans = running.model, slices.Delete(unmatchedPlans, index, index+1)
	}
	if len(unmatchedPlans) > 0 {
		return fmt.Errorf("the new settings remove the local model %q; %s", unmatchedPlans[0].cfg.GetName(), remedy)
	}
	return nil
}

// listBannerRows describes the store and the models of plans, which must be started.
func (e *localEngines) listBannerRows(plans []modelPlan) []gateway.BannerRow {
	var rows []gateway.BannerRow
	if len(e.models) > 0 {
		rows = append(rows, gateway.BannerRow{Label: "store", Value: e.store.String()})
	}
	if len(plans) == 1 && len(e.models) == 1 {
		return append(rows, gateway.BannerRow{Label: "context", Value: fmt.Sprintf("%d tokens", e.models[0].cfg.ContextLen)})
	}
	label, localModels := "models", e.models
	for _, plan := range plans {
		description := plan.describeModel()
		if plan.local != nil {
			description += fmt.Sprintf(", context of %d tokens", localModels[0].cfg.ContextLen)
			localModels = localModels[1:]
		}
		rows, label = append(rows, gateway.BannerRow{Label: label, Value: description}), ""
	}
	return rows
}
