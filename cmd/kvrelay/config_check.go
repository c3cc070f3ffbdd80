package main

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/rs/zerolog"

	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
	"kvrelay/internal/hub"
)

type configCmd struct {
	Check configCheckCmd `cmd:"" name:"check" help:"Check the settings of serve, gateway or worker, offline; exit 1 if it would not start."`
}

type configCheckCmd struct {
	CommandLine []string `arg:"" optional:"" passthrough:"partial" name:"command" help:"serve, gateway or worker, and any of its flags. Default: the commands that the file's keys imply."`
}

// A serverCommand is a command whose settings can be checked without running it.
type serverCommand interface {
	// validateCommand is the first step of Run. It returns the models to serve, or an error for any
	// invalid setting that it can find without the network, a listener or a model's files.
	validateCommand(config.Scope, zerolog.Logger) ([]modelPlan, error)
}

// getServerCommand returns nil unless name is "serve", "gateway" or "worker".
func (root *cli) getServerCommand(name string) serverCommand {
	return map[string]serverCommand{"serve": &root.Serve, "gateway": &root.Gateway, "worker": &root.Worker}[name]
}

func (c *configCheckCmd) Run(ctx context.Context, command *kong.Context, root *cli, log zerolog.Logger) error {
	var flags []string
	if root.Config != "" {
		flags = []string{"--config=" + root.Config}
	}
	var commandNames []string
	switch {
	case len(c.CommandLine) == 0 && root.Config == "":
		return errors.New("give --config FILE, or the command to check: serve, gateway or worker")
	case len(c.CommandLine) == 0 && len(root.file) == 0:
		return fmt.Errorf("%s has no settings; to check the defaults, name the command: serve, gateway or worker", root.Config)
	case len(c.CommandLine) == 0:
		commandNames = inferCommands(root.file, flags)
	case root.getServerCommand(c.CommandLine[0]) == nil:
		return fmt.Errorf("the command to check is %q, expected serve, gateway or worker; a file goes after --config", c.CommandLine[0])
	default:
		commandNames, flags = c.CommandLine[:1], append(flags, c.CommandLine[1:]...)
	}
	for _, name := range commandNames {
		modelLines, err := checkCommand(ctx, name, flags, log)
		if err != nil {
			return fmt.Errorf("the settings are invalid for %s: %w", name, err)
		}
		fmt.Fprintf(command.Stdout, "The settings are valid for kvrelay %s.\n  %s\n", name, strings.Join(modelLines, "\n  "))
	}
	return nil
}

// inferCommands returns the commands that file is for. flags name that file.
func inferCommands(file config.File, flags []string) (names []string) {
	isSet := func(keys ...string) bool {
		return slices.ContainsFunc(keys, func(key string) bool { return file.FindOrigin(key) != "" })
	}
	switch {
	case isSet("models"):
		var root cli
		_, _ = parseArgs(&root, append([]string{"gateway"}, flags...)) // The check of the command reports an error.
		names = []string{"gateway"}
		if slices.ContainsFunc(root.Gateway.Models, func(item *config.ModelItem[modelItemFlags]) bool { return !hasWorkerKeys(item.Scope) }) {
			names = []string{"serve"}
		}
	case isSet("prefill", "decode", "worker", "engine"):
		names = []string{"gateway"}
	case !isSet("role") && (!isSet("worker-secret") || isSet("api-key", "tenants")):
		return []string{"serve"}
	}
	if names == nil || isSet("role") {
		names = append(names, "worker")
	}
	return names
}

// checkCommand runs the offline steps of the start of the command name, and describes each of its models.
func checkCommand(ctx context.Context, name string, flags []string, log zerolog.Logger) (modelLines []string, _ error) {
	var root cli
	command, err := parseArgs(&root, append([]string{name}, flags...))
	if err != nil {
		return nil, err
	}
	root.warnUnusedSettings(command, log)
	plans, err := root.getServerCommand(name).validateCommand(root.scope, log)
	if err != nil {
		return nil, err
	}
	for _, plan := range plans {
		line, err := plan.describeModel(), plan.checkFiles(ctx)
		if errors.Is(err, hub.ErrUnreachable) {
			line, err = line+" (not downloaded, so its files are not checked)", plan.cfg.ValidateTemplateFile()
		}
		if err != nil {
			return nil, plan.annotateError(err)
		}
		modelLines = append(modelLines, line)
	}
	return modelLines, nil
}

// checkFiles loads all of the model but its weights, from a directory or the cache.
func (p modelPlan) checkFiles(ctx context.Context) error {
	if p.local == nil {
		return p.model.CheckFiles(ctx)
	}
	metadata, _, err := p.local.loadMetadata(ctx, hub.Options{IsOffline: true})
	if err == nil {
		_, err = gateway.NewLocalModel(p.cfg, gateway.LocalEngines{Metadata: metadata}, zerolog.Nop())
	}
	return err
}
