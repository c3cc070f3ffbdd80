package bench

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"
)

// Config describes a load.
type Config struct {
	Path                               string // [PathChat] or [PathCompletions]
	RequestCount, Concurrency          int
	PromptTokenCount, OutputTokenCount int
	RequestTimeout                     time.Duration
}

// Validate returns an error that names the first flag whose value is out of range.
func (c Config) Validate() error {
	for _, limit := range []struct {
		flagName        string
		value, maxValue int
	}{
		{"--concurrency", c.Concurrency, 1 << 16},
		{"--requests", c.RequestCount, 1 << 24},
		{"--prompt-tokens", c.PromptTokenCount, 1 << 22},
		{"--output-tokens", c.OutputTokenCount, 1 << 22},
	} {
		if limit.value < 1 || limit.value > limit.maxValue {
			return fmt.Errorf("%s is %d, expected 1 to %d", limit.flagName, limit.value, limit.maxValue)
		}
	}
	if c.RequestTimeout <= 0 {
		return fmt.Errorf("--request-timeout is %v, expected a positive duration such as 5m", c.RequestTimeout)
	}
	return nil
}

// Run sends two warm-up requests, and then cfg.RequestCount requests in a closed loop: each of cfg.Concurrency
// clients sends its next request when its last one ends. cfg must be valid. If ctx is cancelled after the
// warm-up, the report covers the requests that had ended. onRequestEnd is called concurrently.
func Run(ctx context.Context, client *Client, cfg Config, onRequestEnd func()) (*Report, error) {
	wordCount, err := client.calibratePrompt(ctx, cfg)
	if ctx.Err() != nil {
		return nil, ctx.Err()
	} else if err != nil {
		return nil, fmt.Errorf("a warm-up request to %s%s failed: %w", client.baseURL, cfg.Path, err)
	}
	cfg.Concurrency = min(cfg.Concurrency, cfg.RequestCount)
	var results resultSet
	var startedCount atomic.Int64
	var clients sync.WaitGroup
	startTime := time.Now()
	for range cfg.Concurrency {
		clients.Go(func() {
			for ctx.Err() == nil && startedCount.Add(1) <= int64(cfg.RequestCount) {
				stream, err := client.streamPrompt(ctx, cfg, wordCount, cfg.OutputTokenCount)
				if requestErr, ok := errors.AsType[*RequestError](err); ok && ctx.Err() == nil {
					results.addError(requestErr)
				} else if err == nil {
					results.addStream(stream)
				}
				onRequestEnd()
			}
		})
	}
	clients.Wait()
	report := results.buildReport(cfg, time.Since(startTime))
	report.URL, report.Model = client.baseURL+cfg.Path, client.model
	return report, nil
}
