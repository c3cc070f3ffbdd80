package main

import (
	"context"
	"fmt"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize/english"
	"github.com/rs/zerolog"

	"kvrelay/internal/drill"
)

type drillCmd struct {
	localModelFlags
	storeFlags
}

func (c *drillCmd) Run(ctx context.Context, command *kong.Context, log zerolog.Logger) error {
	quantization, err := c.parseQuantization()
	if err != nil {
		return err
	}
	store, err := c.openStore(ctx, zerolog.Nop())
	if err != nil {
		return err
	}
	defer store.Close()
	if err := store.requireUp(); err != nil {
		return err
	}
	cpuRuntime, err := c.startRuntime()
	if err != nil {
		return err
	}
	defer cpuRuntime.Close()
	metadata, err := loadNativeMetadata(ctx, c.toModelSource(), getDownloadOptions(log))
	if err != nil {
		return err
	}
	runner, err := cpuRuntime.loadWeights(ctx, c.Model, metadata.Directory, quantization, log)
	if err != nil {
		return err
	}
	cfg := drill.Config{Executor: runner, Tokenizer: metadata.Processor.Tokenizer, Store: store.Store.(drill.Store)}
	if store.redis != nil {
		cfg.WriteWrongType = store.redis.ReplaceWithSet
	}

	// Columns have fixed widths, so that each row can be printed when its scenario finishes.
	const rowFormat = "%-30s %7v %5v %11v %7v  %s\n"
	stdout := command.Stdout
	fmt.Fprintf(stdout, "Drilling %s on %s\n\n", c.Model, store)
	fmt.Fprintf(stdout, rowFormat, "SCENARIO", "LOADED", "BAD", "RECOMPUTED", "TIME", "VERDICT")
	failureCount := 0
	for result := range drill.Run(ctx, cfg) {
		status := "identical"
		if result.Err != nil {
			failureCount++
			status = strings.ReplaceAll("FAILED\n"+result.Err.Error(), "\n", "\n    ")
		}
		fmt.Fprintf(stdout, rowFormat, result.Name, result.Counters.BlocksLoaded, result.Counters.BlocksBad, result.Counters.TokensRecomputed, fmt.Sprintf("%.1fs", result.Elapsed.Seconds()), status)
	}
	switch {
	case ctx.Err() != nil:
		return ctx.Err()
	case failureCount > 0:
		return fmt.Errorf("%s failed", english.Plural(failureCount, "scenario", ""))
	}
	fmt.Fprintln(stdout, "\nEvery fault fired, and no token or log-probability changed.")
	return nil
}
