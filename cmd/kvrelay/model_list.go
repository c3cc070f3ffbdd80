package main

import (
	"cmp"
	"errors"
	"fmt"
	"strings"

	"github.com/alecthomas/kong"

	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
)

// modelListFlags hold the config file's "models".
type modelListFlags struct {
	Models modelList `name:"models" hidden:"" help:"More models; only in the --config file."`
}

// modelItemFlags are the keys of an item of "models".
type modelItemFlags struct {
	remoteModelFlags
	localItemFlags
}

// localItemFlags are the keys that only an item without workers accepts.
type localItemFlags struct {
	quantizationFlags
	engineTuningFlags
	speculationFlags
}

type modelList []*config.ModelItem[modelItemFlags]

// Decode implements [kong.MapperValue].
func (l *modelList) Decode(ctx *kong.DecodeContext) (err error) {
	*l, err = config.DecodeModelList[modelItemFlags](ctx, nil, getModelVars(""))
	return err
}

// A modelPlan is a validated model that a command is to serve.
type modelPlan struct {
	cfg    gateway.ModelConfig
	scope  config.Scope
	isItem bool                // it is from "models", not from the top-level flags
	local  *localModelSettings // nil if the model has workers
	model  gateway.Model       // For a local model, it is set when its engines start.
}

func planRemoteModel(flags *remoteModelFlags, scope config.Scope) (plan modelPlan, err error) {
	cfg := flags.toRemoteModelConfig()
	plan = modelPlan{cfg: cfg.ModelConfig, scope: scope}
	plan.model, err = gateway.NewRemoteModel(cfg)
	return plan, plan.annotateError(err)
}

// annotateError adds the model's name, unless err has it, and the origins of the settings that err refers to.
func (p modelPlan) annotateError(err error) error {
	if prefix := fmt.Sprintf("model %q", p.cfg.Model); err != nil && !strings.HasPrefix(err.Error(), prefix) && (p.isItem || p.local == nil) {
		err = fmt.Errorf("%s: %w", prefix, err)
	}
	return p.scope.AnnotateError(err, "model")
}

// annotateModelError applies [modelPlan.annotateError] if err is a [gateway.ModelError] about one of plans.
func annotateModelError(plans []modelPlan, err error) error {
	if modelErr, ok := errors.AsType[*gateway.ModelError](err); ok {
		return plans[modelErr.Index].annotateError(err)
	}
	return err
}

func hasWorkerKeys(scope config.Scope) bool {
	return len(scope.ListSetFlags("prefill", "decode", "worker")) > 0
}

// appendPlans returns plans followed by the items of l, and rejects a name that two of them serve.
// If allowsLocal, an item without the key of a worker runs in this process.
func (l modelList) appendPlans(plans []modelPlan, allowsLocal bool) ([]modelPlan, error) {
	for _, item := range l {
		plan, err := planItem(item, allowsLocal)
		if err != nil {
			return nil, err
		}
		plans = append(plans, plan)
	}
	names := gateway.NameSet{}
	for _, plan := range plans {
		if err := names.AddModel(plan.cfg); err != nil {
			return nil, plan.annotateError(err)
		}
	}
	return plans, nil
}

func planItem(item *config.ModelItem[modelItemFlags], allowsLocal bool) (plan modelPlan, err error) {
	flags := &item.Flags
	if !allowsLocal || hasWorkerKeys(item.Scope) {
		plan, err = planRemoteModel(&flags.remoteModelFlags, item.Scope)
		if names := item.ListSetFlags(listFlagNames(&localItemFlags{})...); err == nil && len(names) > 0 {
			err = plan.annotateError(fmt.Errorf("it has workers, so give --%s to them and remove the key here", names[0]))
		}
		plan.isItem = true
		return plan, err
	}
	cfg := flags.toRemoteModelConfig()
	plan = modelPlan{cfg: cfg.ModelConfig, scope: item.Scope, isItem: true, local: &localModelSettings{
		flags.modelSourceFlags, flags.quantizationFlags, engineFlags{flags.MaxModelLen, flags.engineTuningFlags}, flags.speculationFlags,
	}}
	return plan, plan.annotateError(cmp.Or(gateway.ValidateLocalModel(cfg), plan.local.validateSettings()))
}

func listPlannedModels(plans []modelPlan) (models []gateway.Model) {
	for _, plan := range plans {
		models = append(models, plan.model)
	}
	return models
}

// describeModel returns the model's primary name and where it runs.
func (p modelPlan) describeModel() string {
	switch {
	case p.local == nil:
		return fmt.Sprintf("%s: on %s workers", p.cfg.GetName(), p.model.GetBackend())
	case p.local.Quantize != "none":
		return fmt.Sprintf("%s: in this process, %s", p.cfg.GetName(), p.local.Quantize)
	}
	return p.cfg.GetName() + ": in this process"
}
