package main

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/remote"
	"kvrelay/internal/chat"
	"kvrelay/internal/grammar"
	"kvrelay/internal/hub"
	"kvrelay/internal/tokenizer"
)

const (
	// outputText is the text of the only token that the fake engines generate.
	outputText = " the"

	contextLen, blockSize = 8192, 16
	pageCount             = 1 << 16
)

// fakeEngines are inference servers that run no model. They share one step timer.
type fakeEngines struct {
	model         string
	tokenizer     *tokenizer.Tokenizer
	outputTokenID int32

	hasStepInterval     bool
	nextStep            atomic.Pointer[chan struct{}] // closed when the next step starts
	generatedTokenCount atomic.Uint64

	cancel     context.CancelFunc
	goroutines sync.WaitGroup
}

func (o *options) startFakeEngines(ctx context.Context) (*fakeEngines, error) {
	modelDirectory, err := hub.Resolve(ctx, o.Model, hub.Options{NoWeights: true})
	if err != nil {
		return nil, err
	}
	processor, err := chat.Load(modelDirectory, "")
	if err != nil {
		return nil, err
	}
	tokenIDs := processor.Tokenizer.Encode(outputText, false)
	if len(tokenIDs) != 1 {
		return nil, fmt.Errorf("--model %s encodes %q as %d tokens, expected 1", o.Model, outputText, len(tokenIDs))
	}
	engines := &fakeEngines{model: o.Model, tokenizer: processor.Tokenizer, outputTokenID: tokenIDs[0], hasStepInterval: o.StepInterval > 0}
	ctx, engines.cancel = context.WithCancel(ctx)
	engines.nextStep.Store(new(make(chan struct{})))
	engines.goroutines.Go(func() { engines.runStepLoop(ctx, o.StepInterval) })
	for port := o.FirstPort; port < o.FirstPort+o.EngineCount; port++ {
		if err := engines.startServer(ctx, port); err != nil {
			engines.Close()
			return nil, err
		}
	}
	return engines, nil
}

func (f *fakeEngines) Close() {
	f.cancel()
	f.goroutines.Wait()
}

func (f *fakeEngines) startServer(ctx context.Context, port int) error {
	listener, err := net.Listen("tcp", fmt.Sprint("127.0.0.1:", port))
	if err != nil {
		return err
	}
	nativeServer, mux := remote.NewServer(zerolog.Nop()), f.newVLLMMux()
	nativeServer.SetEngine(f, func() engine.StoreState { return engine.StoreUp })
	mux.Handle(remote.Path, nativeServer)
	server := &http.Server{Handler: mux}
	f.goroutines.Go(func() { _ = server.Serve(listener) })
	context.AfterFunc(ctx, func() {
		nativeServer.Abort()
		_ = server.Close()
	})
	return nil
}

func (f *fakeEngines) runStepLoop(ctx context.Context, interval time.Duration) {
	for ticks := time.Tick(interval); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
			close(*f.nextStep.Swap(new(make(chan struct{}))))
		}
	}
}

// generateTokens yields 1 to tokenCount and waits for one step between tokens. It stops early if ctx is cancelled.
func (f *fakeEngines) generateTokens(ctx context.Context, tokenCount int) iter.Seq[int] {
	return func(yield func(int) bool) {
		for i := 1; i <= tokenCount && ctx.Err() == nil; i++ {
			nextStep := *f.nextStep.Load()
			if f.generatedTokenCount.Add(1); !yield(i) {
				return
			}
			if f.hasStepInterval && i < tokenCount {
				select {
				case <-nextStep:
				case <-ctx.Done():
				}
			}
		}
	}
}

// Continue implements [engine.Local].
func (f *fakeEngines) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		event := new(engine.Event)
		for i := range f.generateTokens(ctx, req.MaxLen-req.Len()) {
			*event = engine.Event{Kind: engine.EventToken, Token: engine.Token{Position: req.Len() + i - 1, ID: f.outputTokenID}}
			if req.Len()+i == req.MaxLen {
				event.FinishReason = engine.FinishLength
			}
			if !yield(event, nil) || event.FinishReason != "" || req.Len()+i == req.PauseAt {
				return
			}
		}
		yield(new(engine.Event), errors.Join(engine.ErrStopped, ctx.Err()))
	}
}

func (f *fakeEngines) GetInfo() engine.Info {
	return engine.Info{Fingerprint: engine.Fingerprint{Tokenizer: f.tokenizer.Digest(), Grammar: grammar.Version}, BlockSize: blockSize, ContextLen: contextLen}
}

func (f *fakeEngines) Status() engine.Status {
	return engine.Status{Pages: pageCount, Progress: f.generatedTokenCount.Load()}
}
