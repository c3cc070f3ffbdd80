package main

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"
	"text/tabwriter"
	"time"

	"kvrelay/internal/bench"
)

// runChatBenchmark prints the decode rate of one stream for each kind of prompt and each
// temperature. Unlike random token ids, real text shows what speculative decoding gains.
func (o *options) runChatBenchmark(ctx context.Context, output io.Writer, servers []*target) error {
	prompts := slices.DeleteFunc(listChatPrompts(), func(prompt chatPrompt) bool { return !strings.Contains(prompt.kind, o.ChatKind) })
	if len(prompts) == 0 || o.OutputTokenCount < 2 {
		return fmt.Errorf("--kind %q must match a kind of prompt, and --generate (%d) must be at least 2", o.ChatKind, o.OutputTokenCount)
	}
	for _, server := range servers {
		if _, err := server.measureChatRate(ctx, "Count from one to twenty.", min(o.OutputTokenCount, 16), 0, o.Seed); err != nil {
			return fmt.Errorf("%s: warm-up: %w", server.name, err)
		}
	}
	table := tabwriter.NewWriter(output, 0, 0, 3, ' ', 0)
	for _, prompt := range prompts {
		for _, temperature := range []float64{0, 0.7} {
			rates := make([][]float64, len(servers))
			for roundIndex := range o.RoundCount {
				for i, server := range servers {
					time.Sleep(o.Pause)
					rate, err := server.measureChatRate(ctx, prompt.text, o.OutputTokenCount, temperature, o.Seed+uint64(roundIndex))
					if err != nil {
						return fmt.Errorf("%s: %s: %w", server.name, prompt.kind, err)
					}
					rates[i] = append(rates[i], rate)
				}
			}
			printRow(table, fmt.Sprintf("%s, temperature %v, tokens/s", prompt.kind, temperature), true, servers, rates)
		}
	}
	return table.Flush()
}

// measureChatRate returns the tokens per second of an answer, after its first token.
func (t *target) measureChatRate(ctx context.Context, message string, maxTokenCount int, temperature float64, seed uint64) (float64, error) {
	stream, err := t.client.StreamRequest(ctx, bench.PathChat, map[string]any{
		"messages": []map[string]string{{"role": "user", "content": message}}, "max_tokens": maxTokenCount, "temperature": temperature, "seed": seed,
	}, nil)
	if err != nil {
		return 0, err
	}
	latency, ok := stream.GetInterTokenLatency()
	if !ok || !stream.HasUsage {
		return 0, fmt.Errorf("the server sent %d chunks of text, expected at least 2 and their usage", len(stream.ChunkTimes))
	}
	return 1 / latency.Seconds(), nil
}
