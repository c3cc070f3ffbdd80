// Command compare compares the latency and throughput of OpenAI-compatible servers. All servers
// receive the same seeded prompts of random token ids, and each round measures them sequentially.
//
//	go run ./internal/bench/compare --prompt 1024 kvrelay=http://127.0.0.1:8000 peer=http://127.0.0.1:8080
package main

import (
	"context"
	"fmt"
	"io"
	"iter"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/alecthomas/kong"

	"kvrelay/internal/bench/stats"
)

type options struct {
	Servers              []string      `arg:"" help:"NAME=URL of each server. Ratios compare the first with the others."`
	PromptTokenCount     int           `name:"prompt" default:"1024" help:"Number of tokens per prompt."`
	OutputTokenCount     int           `name:"generate" default:"1" help:"Number of tokens to generate per request."`
	StreamCount          int           `name:"streams" default:"1" help:"Number of concurrent requests."`
	BackgroundTokenCount int           `name:"beside" help:"Number of tokens per background prompt. These are sent sequentially while the streams run; 0 sends none."`
	ReusePrompts         bool          `name:"warm" help:"Send the same prompts in every round, so that they are cached."`
	RoundCount           int           `name:"rounds" default:"5" help:"Number of measured rounds, after one warm-up round."`
	Pause                time.Duration `default:"200ms" help:"Delay before each measurement, so that the previous server finishes its background work."`
	VocabSize            int           `name:"vocab" default:"32000" help:"Exclusive upper bound of the token ids."`
	Seed                 uint64        `default:"${now}" help:"Seed of the prompts. Servers cache prompts, so the default is the current time."`
	IsChat               bool          `name:"chat" help:"Measure one stream on chat prompts of several kinds, greedy and at temperature 0.7, in place of random token ids."`
	ChatKind             string        `name:"kind" help:"With --chat, only the kinds of prompt whose name contains this text."`
	ExtraBody            string        `name:"body" default:"{}" help:"JSON object with additional fields for each request."`
}

func main() {
	var opts options
	command := kong.Parse(&opts, kong.Vars{"now": strconv.FormatInt(time.Now().Unix(), 10)})
	command.FatalIfErrorf(opts.runBenchmark(context.Background(), os.Stdout))
}

func (o *options) runBenchmark(ctx context.Context, output io.Writer) error {
	if min(o.PromptTokenCount, o.OutputTokenCount, o.StreamCount, o.RoundCount, o.VocabSize-reservedTokenCount) < 1 {
		return fmt.Errorf("--prompt (%d), --generate (%d), --streams (%d) and --rounds (%d) must be at least 1, and --vocab (%d) greater than %d",
			o.PromptTokenCount, o.OutputTokenCount, o.StreamCount, o.RoundCount, o.VocabSize, reservedTokenCount)
	}
	servers := make([]*target, len(o.Servers))
	for i, arg := range o.Servers {
		var err error
		if servers[i], err = connectTarget(ctx, arg, o.ExtraBody); err != nil {
			return fmt.Errorf("%s: %w", arg, err)
		}
	}
	if o.IsChat {
		return o.runChatBenchmark(ctx, output, servers)
	}
	rng, timings := rand.New(rand.NewPCG(o.Seed, 0)), make([][]roundTiming, len(servers))
	var prompts [][]int
	for roundIndex := range 1 + o.RoundCount {
		if roundIndex == 0 || !o.ReusePrompts {
			prompts = o.generatePrompts(rng)
		}
		for i, server := range servers {
			time.Sleep(o.Pause)
			timing, err := server.measureRound(ctx, prompts, o.OutputTokenCount, o.generateBackgroundPrompts(roundIndex))
			if err != nil {
				return fmt.Errorf("%s: %w", server.name, err)
			}
			if roundIndex > 0 {
				timings[i] = append(timings[i], timing)
			}
		}
	}
	return o.printReport(output, servers, timings)
}

// reservedTokenCount is the lowest token id in a prompt, because some vocabularies start with special tokens.
const reservedTokenCount = 256

func (o *options) generatePrompts(rng *rand.Rand) [][]int {
	prompts := make([][]int, o.StreamCount)
	for i := range prompts {
		prompts[i] = o.generatePrompt(rng, o.PromptTokenCount)
	}
	return prompts
}

func (o *options) generatePrompt(rng *rand.Rand, tokenCount int) []int {
	prompt := make([]int, tokenCount)
	for i := range prompt {
		prompt[i] = reservedTokenCount + rng.IntN(o.VocabSize-reservedTokenCount)
	}
	return prompt
}

// generateBackgroundPrompts returns an infinite sequence of prompts, or an empty one if BackgroundTokenCount is 0.
func (o *options) generateBackgroundPrompts(roundIndex int) iter.Seq[[]int] {
	return func(yield func([]int) bool) {
		rng := rand.New(rand.NewPCG(o.Seed, uint64(1+roundIndex)))
		for shouldContinue := o.BackgroundTokenCount > 0; shouldContinue; {
			shouldContinue = yield(o.generatePrompt(rng, o.BackgroundTokenCount))
		}
	}
}

// A measurement is one line of the report.
type measurement struct {
	name         string
	isRate       bool // higher values are better
	computeValue func(roundTiming) float64
}

func (o *options) listMeasurements() []measurement {
	toMilliseconds := func(duration time.Duration) float64 { return duration.Seconds() * 1000 }
	computeRate := func(tokenCount int, duration time.Duration) float64 {
		return float64(o.StreamCount*tokenCount) / duration.Seconds()
	}
	measurements := []measurement{
		{"first token, ms", false, func(timing roundTiming) float64 { return toMilliseconds(timing.maxTimeToFirstToken) }},
		{"prefill, tokens/s", true, func(timing roundTiming) float64 { return computeRate(o.PromptTokenCount, timing.maxTimeToFirstToken) }},
	}
	if o.OutputTokenCount == 1 {
		return measurements
	}
	return append(measurements,
		measurement{"decode, tokens/s", true, func(timing roundTiming) float64 {
			return computeRate(o.OutputTokenCount-1, timing.totalDuration-timing.minTimeToFirstToken)
		}},
		measurement{"p99 gap, ms", false, func(timing roundTiming) float64 {
			return toMilliseconds(stats.ComputeQuantile(timing.chunkIntervals, 0.99))
		}},
		measurement{"whole, ms", false, func(timing roundTiming) float64 { return toMilliseconds(timing.totalDuration) }},
	)
}

// printReport prints a row for each measurement.
func (o *options) printReport(output io.Writer, servers []*target, timings [][]roundTiming) error {
	table := tabwriter.NewWriter(output, 0, 0, 3, ' ', 0)
	for _, selectedMeasurement := range o.listMeasurements() {
		values := make([][]float64, len(servers))
		for i := range servers {
			for _, timing := range timings[i] {
				values[i] = append(values[i], selectedMeasurement.computeValue(timing))
			}
		}
		printRow(table, selectedMeasurement.name, selectedMeasurement.isRate, servers, values)
	}
	return table.Flush()
}

// printRow prints the median and range of each server's values, and the first server's speedup over each other server.
func printRow(table io.Writer, name string, isRate bool, servers []*target, values [][]float64) {
	cells, firstMedian := []string{name}, 0.0
	for i, server := range servers {
		median := stats.ComputeQuantile(values[i], 0.5)
		cells = append(cells, fmt.Sprintf("%s %.1f (%.1f-%.1f)", server.name, median, slices.Min(values[i]), slices.Max(values[i])))
		switch {
		case i == 0:
			firstMedian = median
		case isRate:
			cells = append(cells, fmt.Sprintf("%.2fx", firstMedian/median))
		default:
			cells = append(cells, fmt.Sprintf("%.2fx", median/firstMedian))
		}
	}
	fmt.Fprintln(table, strings.Join(cells, "\t"))
}
