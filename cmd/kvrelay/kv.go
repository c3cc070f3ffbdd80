package main

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"text/tabwriter"

	"github.com/alecthomas/kong"
	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"
	"github.com/rs/zerolog"

	"kvrelay/kvstore"
	"kvrelay/kvstore/redis"
)

type kvCmd struct {
	storeFlags

	Stats  kvStatsCmd  `cmd:"" name:"stats" help:"Count the blocks in a Redis store, by namespace."`
	Verify kvVerifyCmd `cmd:"" name:"verify" help:"Check every block in a Redis store; exit 1 if bad ones remain."`
	Purge  kvPurgeCmd  `cmd:"" name:"purge" help:"Delete every block in a Redis store, and no other key."`
}

// runWithRedis opens the store, which must be a reachable Redis, and passes it to action.
func (c *kvCmd) runWithRedis(ctx context.Context, action func(*redis.Store) error) error {
	store, err := c.openStore(ctx, zerolog.Nop())
	if err != nil {
		return err
	}
	defer store.Close()
	if store.redis == nil {
		return errors.New("a memory store is private to its process: give --store a Redis URL, such as redis://127.0.0.1:6379")
	}
	if err := store.requireUp(); err != nil {
		return err
	}
	return action(store.redis)
}

type kvStatsCmd struct{}

func (kvStatsCmd) Run(ctx context.Context, kv *kvCmd, command *kong.Context) error {
	return kv.runWithRedis(ctx, func(store *redis.Store) error {
		progress := newProgressLine(command.Stderr, "counting")
		stats, err := store.CollectStats(ctx, progress.addCount)
		progress.clearLine()
		if err != nil {
			return fmt.Errorf("counting the blocks in %s: %w", store, err)
		}
		servers, err := store.FetchServers(ctx)
		if err != nil {
			return fmt.Errorf("reading the memory usage of %s: %w", store, err)
		}
		return printStats(command.Stdout, stats, servers)
	})
}

func printStats(w io.Writer, stats redis.Stats, servers []redis.ServerInfo) error {
	table := tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)
	printRow := func(name any, usage redis.Usage) {
		fmt.Fprintf(table, "%v\t%d\t%v\n", name, usage.BlockCount, humanize.IBytes(uint64(usage.ByteCount)))
	}
	fmt.Fprintln(table, "NAMESPACE\tBLOCKS\tSIZE")
	compareBySizeDescending := func(a, b kvstore.Namespace) int {
		return cmp.Or(cmp.Compare(stats.Namespaces[b].ByteCount, stats.Namespaces[a].ByteCount), slices.Compare(a[:], b[:]))
	}
	for _, namespace := range slices.SortedFunc(maps.Keys(stats.Namespaces), compareBySizeDescending) {
		printRow(namespace, stats.Namespaces[namespace])
	}
	if stats.Other.BlockCount > 0 {
		printRow("other", stats.Other)
	}
	printRow("total", stats.Total)

	if len(servers) > 0 {
		fmt.Fprintln(table, "\nSERVER\tUSED\tMAXMEMORY\tPOLICY")
	}
	canEvict := true
	for _, server := range servers {
		maxMemory := "none"
		if server.MaxBytes > 0 {
			maxMemory = humanize.IBytes(uint64(server.MaxBytes))
		}
		fmt.Fprintf(table, "%s\t%s\t%s\t%s\n", server.Addr, humanize.IBytes(uint64(server.UsedBytes)), maxMemory, server.Policy)
		canEvict = canEvict && server.MaxBytes > 0 && server.HasEvictionPolicy()
	}
	if !canEvict {
		fmt.Fprintln(table, "\nRedis will not evict old blocks when it fills: set maxmemory, and maxmemory-policy volatile-lru.")
	}
	return table.Flush()
}

type kvVerifyCmd struct {
	DeleteBad bool `name:"delete-bad" help:"Delete the bad blocks; workers recompute them when needed."`
}

func (c *kvVerifyCmd) Run(ctx context.Context, kv *kvCmd, command *kong.Context) error {
	return kv.runWithRedis(ctx, func(store *redis.Store) error {
		progress := newProgressLine(command.Stderr, "verifying")
		result, err := store.Verify(ctx, redis.VerifyOptions{
			DeleteBad: c.DeleteBad,
			OnBad: func(name string, cause error) {
				progress.clearLine()
				fmt.Fprintf(command.Stdout, "bad %q: %v\n", name, cause)
			},
		}, progress.addCount)
		progress.clearLine()
		summary := fmt.Sprintf("%d good, %d bad, %d deleted", result.GoodCount, result.BadCount, result.DeletedCount)
		if err != nil {
			return fmt.Errorf("verifying %s stopped at %s: %w", store, summary, err)
		}
		fmt.Fprintln(command.Stdout, summary)
		if result.BadCount > result.DeletedCount {
			return fmt.Errorf("%s holds %s: remove with --delete-bad", store, english.Plural(result.BadCount, "bad block", ""))
		}
		return nil
	})
}

type kvPurgeCmd struct {
	Yes bool `name:"yes" short:"y" help:"Skip the confirmation prompt."`
}

func (c *kvPurgeCmd) Run(ctx context.Context, kv *kvCmd, command *kong.Context) error {
	return kv.runWithRedis(ctx, func(store *redis.Store) error {
		if !c.Yes {
			fmt.Fprintf(command.Stderr, "Delete every %s* key in %s, for all models and tenants? [y/N] ", kvstore.KeyPrefix, store)
			if err := readConfirmation(ctx, os.Stdin, command.Stderr); err != nil {
				return err
			}
		}
		progress := newProgressLine(command.Stderr, "deleting")
		deletedCount, err := store.Purge(ctx, progress.addCount)
		progress.clearLine()
		deletedText := english.Plural(deletedCount, "block", "")
		if err != nil {
			return fmt.Errorf("purging %s stopped after %s: %w", store, deletedText, err)
		}
		fmt.Fprintln(command.Stdout, "deleted", deletedText)
		return nil
	})
}

// readConfirmation returns nil if the first line of input is "y" or "yes". If ctx is
// cancelled first, the reading goroutine stays blocked until the process exits.
func readConfirmation(ctx context.Context, input io.Reader, promptWriter io.Writer) error {
	replies := make(chan string, 1)
	go func() {
		scanner := bufio.NewScanner(input)
		if !scanner.Scan() {
			fmt.Fprintln(promptWriter)
		}
		replies <- strings.ToLower(strings.TrimSpace(scanner.Text()))
	}()
	select {
	case <-ctx.Done():
		return ctx.Err()
	case reply := <-replies:
		if reply != "y" && reply != "yes" {
			return errors.New("nothing was deleted: answer y, or pass --yes")
		}
		return nil
	}
}
