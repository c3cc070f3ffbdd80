package vllm

import (
	"context"
	"errors"
	"iter"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/engine/pool"
)

// errCallerStopped ends a stage whose caller has stopped iterating.
var errCallerStopped = errors.New("the caller has stopped iterating")

// A tokenEngine is the [engine.Engine] of a model in tokens mode.
type tokenEngine struct {
	model    *httpworker.Model
	usesNIXL bool
}

func (e tokenEngine) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		if err := validateTokenRequest(&req); err != nil {
			yield(new(engine.Event), err)
			return
		}
		handOff, seed := httpworker.NewHandOff(ctx), chooseSeed(&req)
		job := e.model.Relay.NewTokenJob(req, func(role engine.Role, lease *pool.Lease, stageReq engine.Request) iter.Seq2[*engine.Event, error] {
			return func(yield func(*engine.Event, error) bool) {
				stage := tokenStage{lease: lease, handOff: handOff, req: &stageReq, seed: seed, yield: yield}
				if err := stage.run(role, e.usesNIXL); err != nil && !errors.Is(err, errCallerStopped) {
					yield(new(engine.Event), err)
				}
			}
		})
		e.model.Run(ctx, job, handOff)(yield)
	}
}
