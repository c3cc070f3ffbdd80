// Command gateway compares the CPU, latency and memory overhead of gateways on Linux.
// It runs both the clients and fake engines, which run no model. Start each
// gateway first, with the engines' ports as its workers.
//
//	kvrelay gateway --engine vllm --worker 9100 --worker 9101 &
//	go run ./internal/bench/gateway cpu kvrelay=http://127.0.0.1:8000,$! peer=http://127.0.0.1:8080,$PEER_PID
package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"slices"
	"text/tabwriter"
	"time"

	"github.com/alecthomas/kong"

	"kvrelay/internal/bench/stats"
	"kvrelay/internal/hub"
)

// roundTimeout ends a round in which the gateway stalls some streams indefinitely.
const roundTimeout = 2 * time.Minute

type options struct {
	BenchmarkName string        `arg:"" name:"measure" enum:"cpu,latency,memory" help:"cpu per streamed token, added latency per request, or memory per open stream."`
	Gateways      []string      `arg:"" help:"NAME=URL,PID of each gateway."`
	Endpoint      string        `default:"chat" enum:"chat,responses,background" help:"Endpoint of the streams: chat, responses, or responses in the background."`
	Model         string        `default:"${model}" help:"Hub id or directory of the model that the fake engines report."`
	FirstPort     int           `name:"port" default:"9100" help:"Loopback port of the first engine. Each engine serves both vLLM's HTTP API and the native worker protocol."`
	EngineCount   int           `name:"engines" default:"2" help:"Number of engines, on consecutive ports."`
	StepInterval  time.Duration `name:"step" default:"15ms" help:"Interval between engine steps; each step generates one token per stream. 0 disables the delay."`
	StreamCount   int           `name:"streams" default:"256" help:"Number of concurrent streams."`
	TokenCount    int           `name:"tokens" default:"256" help:"Number of tokens per stream. For memory, the number that each stream receives before the measurement."`
	RequestCount  int           `name:"requests" default:"2000" help:"Number of sequential requests per latency round."`
	RequestBytes  int           `name:"request-bytes" default:"1024" help:"Size of each request body."`
	RoundCount    int           `name:"rounds" default:"5" help:"Number of measured rounds, after one warm-up round."`
}

func main() {
	var opts options
	command := kong.Parse(&opts, kong.Vars{"model": hub.DefaultModel})
	command.FatalIfErrorf(opts.runBenchmark(context.Background(), os.Stdout))
}

// A benchmark measures one gateway. measureRound returns one value per element of measurementNames.
type benchmark struct {
	measurementNames []string
	measureRound     func(context.Context, *target) ([]float64, error)
}

func (o *options) runBenchmark(ctx context.Context, output io.Writer) error {
	if min(o.EngineCount, o.StreamCount, o.TokenCount, o.RequestCount, o.RoundCount) < 1 {
		return fmt.Errorf("--engines (%d), --streams (%d), --tokens (%d), --requests (%d) and --rounds (%d) must be at least 1",
			o.EngineCount, o.StreamCount, o.TokenCount, o.RequestCount, o.RoundCount)
	}
	engines, err := o.startFakeEngines(ctx)
	if err != nil {
		return err
	}
	defer engines.Close()
	generator := newLoadGenerator(o, engines)
	targets := make([]*target, len(o.Gateways))
	for i, arg := range o.Gateways {
		if targets[i], err = generator.connectTarget(ctx, arg); err != nil {
			return fmt.Errorf("%s: %w", arg, err)
		}
	}
	selected := map[string]benchmark{
		"cpu":     {[]string{"CPU for a token, µs"}, generator.measureCPU},
		"latency": {[]string{"added at p50, µs", "added at p99, µs"}, generator.measureLatency},
		"memory":  {[]string{"resident for a stream, KB"}, generator.measureMemory},
	}[o.BenchmarkName]

	results := make([][][]float64, len(targets))
	for range 1 + o.RoundCount {
		for i, gateway := range targets {
			ctx, cancel := context.WithTimeout(ctx, roundTimeout)
			measurements, err := selected.measureRound(ctx, gateway)
			cancel()
			if err != nil {
				return fmt.Errorf("%s: %w", gateway.name, err)
			}
			results[i] = append(results[i], measurements)
		}
	}
	table := tabwriter.NewWriter(output, 0, 0, 3, ' ', 0)
	for measurementIndex, measurementName := range selected.measurementNames {
		for i, gateway := range targets {
			var values []float64
			for _, measurements := range results[i][1:] {
				values = append(values, measurements[measurementIndex])
			}
			fmt.Fprintf(table, "%s\t%s\t%.2f\t(%.2f to %.2f)\n", measurementName, gateway.name, stats.ComputeQuantile(values, 0.5), slices.Min(values), slices.Max(values))
		}
	}
	return table.Flush()
}
