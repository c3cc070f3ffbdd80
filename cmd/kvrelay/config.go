package main

import (
	"fmt"
	"slices"

	"github.com/alecthomas/kong"
	"github.com/rs/zerolog"

	"kvrelay/internal/config"
)

// configFlags resolves every flag that is not on the command line from the environment or the config file.
type configFlags struct {
	Config string `name:"config" placeholder:"FILE" help:"YAML file whose keys are flag names."`

	file  config.File
	scope config.Scope
}

// BeforeResolve is kong's hook between parsing the arguments and resolving the remaining flags.
func (f *configFlags) BeforeResolve(command *kong.Context) (err error) {
	if f.file, err = config.Load(command); err != nil {
		return err
	}
	return f.checkUnusedSettings(command)
}

// AfterApply is kong's hook for when every flag has its value.
func (f *configFlags) AfterApply(command *kong.Context) error { //nolint:unparam // kong requires the result.
	f.scope = f.file.NewScope(command)
	return nil
}

// checkUnusedSettings rejects a setting of another command that the selected command cannot
// ignore, because clients would get a model that was not configured, or a limit would not apply.
func (f *configFlags) checkUnusedSettings(command *kong.Context) error {
	if origin := f.file.FindOrigin("lora"); origin != "" && command.Command() == "serve" {
		return fmt.Errorf(`%s: "lora" is set, but kvrelay serve cannot load a LoRA adapter; move the key to an item of "models" with vLLM workers, or run kvrelay gateway`, origin)
	}
	for _, name := range listBenchOnlyFlags(command) {
		if _, isInFile := f.file[name]; isInFile && f.file.FindOrigin(name) != "" {
			return fmt.Errorf("%s: %q is a key of kvrelay bench, and has no effect on kvrelay %s; remove it", f.file.FindOrigin(name), name, command.Command())
		}
	}
	return nil
}

// listBenchOnlyFlags returns nil unless command is a server's. The names, such as "concurrency"
// and "request-timeout", can be mistaken for a server's limits.
func listBenchOnlyFlags(command *kong.Context) []string {
	if new(cli).getServerCommand(command.Command()) == nil {
		return nil
	}
	return listFlagNames(&benchLoadFlags{})
}

// warnUnusedSettings logs the settings of other commands that an operator may
// expect the selected command to apply. They are valid in a shared file.
func (f *configFlags) warnUnusedSettings(command *kong.Context, log zerolog.Logger) {
	logWarning := func(message string, names ...string) {
		if names = slices.DeleteFunc(names, func(name string) bool { return f.file.FindOrigin(name) == "" }); len(names) > 0 {
			log.Warn().Strs("settings", names).Msg(message)
		}
	}
	commandName := command.Command()
	logWarning(commandName+" ignores these variables of kvrelay bench", listBenchOnlyFlags(command)...)
	if commandName == "serve" {
		logWarning(`serve ignores these settings outside "models"; for remote workers, put them in an item of that list`, "engine", "prefill", "decode", "worker")
	}
	if (commandName == "worker" || commandName == "drill") && !config.IsFlagSet(command, "model") {
		logWarning(commandName+" ignores these settings of kvrelay serve and gateway, and loads the default model; set --model", "models")
	}
	if commandName == "worker" && !config.IsFlagSet(command, "worker-secret") {
		logWarning("a worker ignores these settings, and accepts every caller; set --worker-secret", "api-key", "tenants", "admin-key")
	}
}
