package main

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"kvrelay/internal/bench"
)

// A target is a server under test.
type target struct {
	name   string
	client *bench.Client
}

// connectTarget parses arg as NAME=URL and selects the first model that the server lists.
func connectTarget(ctx context.Context, arg, extraBody string) (*target, error) {
	name, url, ok := strings.Cut(arg, "=")
	if !ok {
		return nil, errors.New("expected NAME=URL")
	}
	client, err := bench.Connect(ctx, bench.ClientConfig{URL: url, APIKey: os.Getenv("OPENAI_API_KEY"), ExtraBody: extraBody})
	return &target{name, client}, err
}

// A roundTiming is the timing of one round's concurrent requests.
type roundTiming struct {
	minTimeToFirstToken, maxTimeToFirstToken time.Duration // over all requests
	totalDuration                            time.Duration
	chunkIntervals                           []time.Duration // between consecutive chunks of a request
}

// backgroundOutputTokenCount is max_tokens of a background request, large enough that it reaches a decode pool.
const backgroundOutputTokenCount = 4

func (t *target) measureRound(ctx context.Context, prompts [][]int, outputTokenCount int, backgroundPrompts iter.Seq[[]int]) (roundTiming, error) {
	startTime, streams := time.Now(), make([]*bench.Stream, len(prompts))
	group, ctx := errgroup.WithContext(ctx)
	var firstTokens sync.WaitGroup
	var finishedCount atomic.Int64
	for i, prompt := range prompts {
		firstTokens.Add(1)
		markStarted := sync.OnceFunc(firstTokens.Done)
		group.Go(func() (err error) {
			defer finishedCount.Add(1)
			defer markStarted()
			streams[i], err = t.streamCompletion(ctx, prompt, outputTokenCount, markStarted)
			return err
		})
	}
	group.Go(func() error {
		firstTokens.Wait()
		for prompt := range backgroundPrompts {
			if _, err := t.streamCompletion(ctx, prompt, backgroundOutputTokenCount, nil); err != nil || finishedCount.Load() == int64(len(prompts)) {
				return err
			}
		}
		return nil
	})
	if err := group.Wait(); err != nil {
		return roundTiming{}, err
	}
	timing := roundTiming{minTimeToFirstToken: streams[0].ChunkTimes[0].Sub(startTime)}
	for _, stream := range streams {
		timeToFirstToken := stream.ChunkTimes[0].Sub(startTime)
		timing.minTimeToFirstToken, timing.maxTimeToFirstToken = min(timing.minTimeToFirstToken, timeToFirstToken), max(timing.maxTimeToFirstToken, timeToFirstToken)
		timing.totalDuration = max(timing.totalDuration, stream.FinishTime.Sub(startTime))
		timing.chunkIntervals = append(timing.chunkIntervals, stream.ListChunkGaps()...)
	}
	return timing, nil
}

// streamCompletion returns an error unless the reported usage equals len(prompt) and outputTokenCount. onOutput may be nil.
func (t *target) streamCompletion(ctx context.Context, prompt []int, outputTokenCount int, onOutput func()) (*bench.Stream, error) {
	fields := map[string]any{"prompt": prompt, "max_tokens": outputTokenCount, "ignore_eos": true, "temperature": 0}
	stream, err := t.client.StreamRequest(ctx, bench.PathCompletions, fields, onOutput)
	if err == nil && (stream.PromptTokenCount != len(prompt) || stream.OutputTokenCount != outputTokenCount) {
		err = fmt.Errorf("server reported %d prompt tokens and %d completion tokens in %d chunks, expected %d and %d tokens",
			stream.PromptTokenCount, stream.OutputTokenCount, len(stream.ChunkTimes), len(prompt), outputTokenCount)
	}
	return stream, err
}
