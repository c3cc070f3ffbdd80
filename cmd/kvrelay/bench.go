package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/alecthomas/kong"

	"kvrelay/internal/bench"
	"kvrelay/internal/config"
)

// benchCmd has its own names for the key and the model, so that the gateway's KVRELAY_API_KEY is never sent
// to another server, and KVRELAY_MODEL does not replace a served name. Aliases apply only to the command line.
type benchCmd struct {
	URL    string            `arg:"" name:"url" optional:"" default:"http://${listen}" help:"Base URL of an OpenAI-compatible server. Default: ${default}."`
	APIKey config.Credential `name:"bench-api-key" aliases:"api-key" placeholder:"KEY" help:"Key to send as a Bearer token. On the command line, also --api-key."`
	Model  string            `name:"bench-model" aliases:"model" placeholder:"NAME" help:"Model to request. On the command line, also --model. Default: the first in /v1/models."`
	benchLoadFlags
	reportFlags
}

// benchLoadFlags describe the requests of a benchmark.
type benchLoadFlags struct {
	Endpoint       config.Keyword `name:"endpoint" enum:"chat,completions" default:"chat" help:"Endpoint to measure: chat or completions."`
	Concurrency    int            `name:"concurrency" default:"1" help:"Requests in progress at a time."`
	Requests       int            `name:"requests" placeholder:"N" help:"Requests to measure. Default: 10 times --concurrency."`
	PromptTokens   int            `name:"prompt-tokens" default:"256" help:"Tokens in each prompt, including the chat template."`
	OutputTokens   int            `name:"output-tokens" default:"64" help:"Tokens to generate for each request."`
	Body           string         `name:"body" placeholder:"JSON" help:"Object whose fields are added to each request. A null removes a field."`
	RequestTimeout time.Duration  `name:"request-timeout" default:"5m" help:"Timeout of each request."`
}

// reportFlags select the format of a command's report.
type reportFlags struct {
	JSON bool `name:"json" help:"Print the report as JSON."`
}

type reportWriter interface {
	WriteText(io.Writer) error
	WriteJSON(io.Writer) error
}

func (f reportFlags) writeReport(w io.Writer, report reportWriter) error {
	if f.JSON {
		return report.WriteJSON(w)
	}
	return report.WriteText(w)
}

// Run prints the report even if requests fail or the run is interrupted, and then returns an error.
func (c *benchCmd) Run(ctx context.Context, command *kong.Context) error {
	const defaultRequestsPerClient = 10
	cfg := bench.Config{
		Path: bench.PathChat, Concurrency: c.Concurrency, RequestCount: cmp.Or(c.Requests, defaultRequestsPerClient*c.Concurrency),
		PromptTokenCount: c.PromptTokens, OutputTokenCount: c.OutputTokens, RequestTimeout: c.RequestTimeout,
	}
	if c.Endpoint == "completions" {
		cfg.Path = bench.PathCompletions
	}
	if err := cfg.Validate(); err != nil {
		return err
	}
	connectCtx, cancel := context.WithTimeout(ctx, c.RequestTimeout)
	defer cancel()
	client, err := bench.Connect(connectCtx, bench.ClientConfig{URL: c.URL, APIKey: string(c.APIKey), Model: strings.TrimSpace(c.Model), ExtraBody: c.Body})
	if err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	defer client.Close()
	progress := newProgressLine(command.Stderr, fmt.Sprintf("sending %d requests", cfg.RequestCount))
	report, err := bench.Run(ctx, client, cfg, func() { progress.addCount(1) })
	if progress.clearLine(); err != nil {
		return err
	}
	if err := cmp.Or(c.writeReport(command.Stdout, report), ctx.Err()); err != nil || report.FailureCount == 0 {
		return err
	}
	return fmt.Errorf("%d of %d requests failed", report.FailureCount, cfg.RequestCount)
}
