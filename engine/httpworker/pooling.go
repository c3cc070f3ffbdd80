package httpworker

import (
	"cmp"
	"context"
	"iter"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
)

// A poolingJob is the [relay.Job] of an embedding or rerank request. It has one stage and one
// frame, and no side effect, so another worker can always run it again.
type poolingJob struct {
	req     engine.ForwardRequest
	patch   JSONPatch
	route   relay.Route
	handOff *HandOff
}

func newPoolingJob(ctx context.Context, req engine.ForwardRequest, plan RequestPlan) *poolingJob {
	return &poolingJob{req: req, patch: plan.Patch, handOff: NewHandOff(ctx), route: relay.Route{
		PrefixHashes: pool.NewRoutingKeyHashes(req.RootHash, req.RoutingKey), Pin: cmp.Or(req.Pin, new(engine.FingerprintPin)), IsUnsplittable: true,
	}}
}

func (j *poolingJob) GetRoute() relay.Route { return j.route }
func (j *poolingJob) Advance(*engine.Event) {}
func (j *poolingJob) CanResume() bool       { return true }

// RunStage pins the fingerprint before there is output, so that a retry never changes the vectors.
func (j *poolingJob) RunStage(_ engine.Role, lease *pool.Lease) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		j.route.Pin.Claim(&lease.Fingerprint)
		input := StageInput{Path: j.req.Path, Body: j.req.Body, Patch: j.patch, RootHash: j.req.RootHash, Share: j.req.Share, ReserveMemory: j.req.ReserveMemory}
		for output, err := range j.handOff.RunDecode(lease, input) {
			if err != nil {
				yield(new(engine.Event), err)
			} else {
				yield(&engine.Event{Kind: engine.EventFrames, Frames: []engine.Frame{output.Frame}, FinishReason: engine.FinishStop}, nil)
			}
			return
		}
	}
}
