package main

import (
	"github.com/alecthomas/kong"
	"github.com/rs/zerolog"

	"kvrelay/internal/config"
)

// listAccessFlags returns the names of the flags that [gateway.AccessConfig] holds.
func listAccessFlags() []string {
	return []string{"api-key", "tenants", "admin-key", "no-auth", "requests-per-minute", "tokens-per-minute", "max-concurrent-requests"}
}

// newReloadFunc returns the SIGHUP handler of command. It parses the arguments and
// the config file again and passes the result to applySettings. It then logs the
// flags that have changed since the start and are not in reloadableFlags.
func newReloadFunc(command *kong.Context, log zerolog.Logger, reloadableFlags []string, applySettings func(*cli) error) func() error {
	return func() error {
		var root cli
		reloadedCommand, err := parseArgs(&root, command.Args)
		if err != nil {
			return err
		}
		if err := applySettings(&root); err != nil {
			return err
		}
		root.warnUnusedSettings(reloadedCommand, log)
		if changedFlags := config.ListChangedFlags(command, reloadedCommand, reloadableFlags); len(changedFlags) > 0 {
			log.Warn().Strs("settings", changedFlags).Msg("these settings have changed, and keep their old values until a restart")
		}
		return nil
	}
}
