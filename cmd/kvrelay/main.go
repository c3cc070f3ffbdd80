// Command kvrelay is an OpenAI-compatible inference gateway whose answers do not
// change when its KV cache fails.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"

	"kvrelay/engine/pool"
	"kvrelay/internal/config"
	"kvrelay/internal/httpserver"
	"kvrelay/internal/hub"
	"kvrelay/internal/telemetry"
	"kvrelay/kvstore/redis"
)

// cli defines the command line. kong calls the Run method of the selected command,
// and binds its parameters by type.
type cli struct {
	configFlags
	logFlags

	Serve     serveCmd   `cmd:"" name:"serve" help:"Run the gateway, a prefill and a decode engine, and the store, in one process."`
	Gateway   gatewayCmd `cmd:"" name:"gateway" set:"drain_pause=5s" help:"Run the gateway alone, in front of workers."`
	Worker    workerCmd  `cmd:"" name:"worker" help:"Run one engine, for gateways to use."`
	ConfigCmd configCmd  `cmd:"" name:"config" help:"Check a configuration."`
	Pull      pullCmd    `cmd:"" name:"pull" help:"Download models to the cache, so that a later start needs no network."`
	Doctor    doctorCmd  `cmd:"" name:"doctor" set:"drain_pause=5s" help:"Check a running deployment, given its gateway's settings, and print what to change."`
	Drill     drillCmd   `cmd:"" name:"drill" help:"Inject faults into a store, and check that no answer changes."`
	Bench     benchCmd   `cmd:"" name:"bench" help:"Measure the latency and throughput of any OpenAI-compatible server."`
	KV        kvCmd      `cmd:"" name:"kv" help:"Inspect, verify or delete the blocks in a Redis store."`
	Health    healthCmd  `cmd:"" name:"health" help:"Probe a local kvrelay, for container health checks."`
	Version   versionCmd `cmd:"" name:"version" help:"Print the version, and the kernels chosen on this CPU."`
}

const helpDescription = `An OpenAI-compatible inference gateway. A fault in its KV cache costs time and never changes the answer.

Every flag is also an environment variable (--log-level is KVRELAY_LOG_LEVEL) and a key in the --config file. A flag overrides the environment, which overrides the file.`

func main() {
	ctx, stop := httpserver.NewSignalContext()
	exitStatus := runCommand(ctx, os.Args[1:], os.Stdout, os.Stderr)
	stop()
	os.Exit(exitStatus)
}

// runCommand executes a command line and returns the exit status.
func runCommand(ctx context.Context, args []string, stdout, stderr io.Writer) int {
	// --version is not a kong flag, because KVRELAY_VERSION would then set it.
	switch {
	case len(args) == 0:
		args = []string{"--help"}
	case args[0] == "help":
		args = slices.Concat(args[1:], []string{"--help"})
	case args[0] == "--version":
		args = []string{"version"}
	}
	logWriter := telemetry.NewLogWriter(stderr)
	defer logWriter.Flush(logFlushTimeout)
	var root cli
	command, err := parseArgs(&root, args, kong.Writers(stdout, stderr), kong.BindTo(ctx, (*context.Context)(nil)))
	if err == nil {
		log := root.newLogger(logWriter, isTerminal(stderr))
		if command.Command() != "health" { // A health check would repeat the warnings of the server that it probes.
			config.WarnUnknownVariables(command.Model.Node, log)
			root.warnUnusedSettings(command, log)
		}
		err = command.Run(log, newRegistry(logWriter))
	}
	if err == nil {
		return 0
	}
	if ctx.Err() != nil && errors.Is(err, context.Canceled) {
		err = errors.New("interrupted")
	}
	fmt.Fprintln(logWriter, "kvrelay:", strings.ReplaceAll(strings.TrimSpace(err.Error()), "\n", "; "))
	return 1
}

// parseArgs fills root from the arguments, the environment and the config file.
// --help lists the flags tagged group:"tuning" in a separate section.
func parseArgs(root any, args []string, options ...kong.Option) (*kong.Context, error) {
	parser, err := kong.New(root, append(options,
		kong.Name("kvrelay"),
		config.WithDecimalInts(),
		kong.Description(helpDescription),
		kong.ConfigureHelp(kong.HelpOptions{Compact: true, FlagsLast: true, WrapUpperBound: 120}),
		kong.Groups{"tuning": "Tuning flags:"},
		getModelVars(hub.DefaultModel),
		kong.Vars{
			"listen": httpserver.DefaultAddress, "store_ttl": redis.DefaultTTL.String(),
			"drain_pause": "0s", "stall_timeout": pool.DefaultStallTimeout.String(),
		},
	)...)
	if err != nil {
		return nil, err
	}
	command, err := parser.Parse(args)
	if parseErr, ok := errors.AsType[*kong.ParseError](err); ok && parseErr.Context.Error != nil { // a syntax error in args
		node := cmp.Or(parseErr.Context.Selected(), parser.Model.Node)
		err = fmt.Errorf("%w (see %s --help)", err, node.FullPath())
	}
	return command, err
}
