package httpworker

import (
	"context"
	"errors"
	"iter"
	"maps"
	"net/http"
	"strings"

	"github.com/tidwall/sjson"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
	"kvrelay/internal/rawjson"
)

// ErrMissingFinishReason is the error of a stream that a server ended without a finish reason.
var ErrMissingFinishReason = errors.New("server ended the stream without a finish reason")

// Forward implements [engine.Forwarder].
func (m *Model) Forward(ctx context.Context, req engine.ForwardRequest) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		plan, err := m.Dialect.PlanRequest(&req)
		if err != nil {
			yield(new(engine.Event), err)
			return
		}
		if engine.IsPoolingPath(req.Path) {
			m.Relay.Run(ctx, newPoolingJob(ctx, req, plan))(yield)
			return
		}
		body := rawjson.ParseObject(req.Body)
		job := &forwardJob{req: req, body: body, plan: plan, dialect: m.Dialect, handOff: NewHandOff(ctx), isStream: body.Get("stream").Bool(), route: relay.Route{
			PrefixHashes: pool.NewRoutingKeyHashes(req.RootHash, req.RoutingKey), Pin: new(engine.FingerprintPin), TenantID: req.Share.TenantID,
			PromptLen: req.EstimatePromptTokens(), Len: req.EstimatePromptTokens(), IsUnsplittable: !plan.CanSplit || !req.IsGeneration(),
		}}
		job.memory.reserve = req.ReserveMemory
		if job.isStream && req.IsGeneration() && !req.HasNamedEvents() {
			job.record = streamRecord{}
		}
		m.Run(ctx, job, job.handOff)(yield)
	}
}

// A forwardJob is the [relay.Job] of a client's request in passthrough mode.
type forwardJob struct {
	req      engine.ForwardRequest
	body     rawjson.Object // of req
	plan     RequestPlan
	dialect  Dialect
	isStream bool
	route    relay.Route
	handOff  *HandOff

	// record is nil unless the response is a stream of chunks, which another worker can continue.
	record streamRecord
	memory recordMemory
	// envelope is the JSON before the choices array in every chunk that the client receives. It has
	// the id and the creation time of the first worker's chunks.
	envelope string
}

func (j *forwardJob) GetRoute() relay.Route { return j.route }

// Advance estimates one token for each event with frames.
func (j *forwardJob) Advance(ev *engine.Event) {
	if ev.Kind == engine.EventFrames {
		j.route.Len++
	}
}

func (j *forwardJob) CanResume() bool {
	return j.record != nil && !j.plan.ForbidsReplay && !j.memory.isExhausted || j.route.Len == j.route.PromptLen
}

func (j *forwardJob) RunStage(role engine.Role, lease *pool.Lease) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		run := j.runDecode
		if role == engine.Prefill {
			run = j.runPrefill
		}
		if err := run(lease, yield); err != nil {
			yield(new(engine.Event), err)
		}
	}
}

// buildInput sets include_usage on a stream, because rate limits and metrics need the usage even if the client does not.
func (j *forwardJob) buildInput() StageInput {
	input := StageInput{Path: j.req.Path, Body: j.req.Body, RootHash: j.req.RootHash, Share: j.req.Share, Patch: JSONPatch{}}
	maps.Copy(input.Patch, j.plan.Patch)
	if j.record != nil {
		options := []byte("{}")
		if clientOptions := j.body.Get("stream_options"); clientOptions.IsObject() {
			options = []byte(clientOptions.Raw)
		}
		input.Patch["stream_options"], _ = sjson.SetBytes(options, "include_usage", true)
	}
	return input
}

// runPrefill emits the first token if the decode stage can be forced to start with it, and will not be rejected.
func (j *forwardJob) runPrefill(lease *pool.Lease, yield func(*engine.Event, error) bool) error {
	input, buffer := j.buildInput(), frameBuffer{job: j, lease: lease}
	input.StreamsFirstToken = j.plan.CanStreamPrefill && lease.Fingerprint.CanForcePrefix
	var counters engine.Counters
	shouldEmit := false
	for output, err := range j.handOff.RunPrefill(lease, input) {
		if errors.Is(err, engine.ErrInvalid) {
			return nil // Only the prefill stage's changes may be invalid. Otherwise the decode stage reports the error.
		} else if err != nil {
			return err
		}
		counters.Add(output.Counters)
		if promptIDs := output.PromptTokenIDs.Raw; promptIDs != "" && input.StreamsFirstToken {
			shouldEmit = j.plan.ReservedTokenCount <= lease.ContextLen-(strings.Count(promptIDs, ",")+1)
		}
		// A final chunk has text that the server would otherwise still hold back.
		shouldEmit = shouldEmit && !output.MayBeLast && (output.IsPreamble || output.TokenIDs.Raw != "")
		if shouldEmit && buffer.add(output) && !yield(buffer.flush(), nil) {
			return nil
		}
	}
	yield(&engine.Event{Kind: engine.EventCounters, Counters: counters}, nil)
	return nil
}

// runDecode sends the whole request, and emits the output that earlier stages have not.
func (j *forwardJob) runDecode(lease *pool.Lease, yield func(*engine.Event, error) bool) error {
	input, buffer, replay := j.buildInput(), frameBuffer{job: j, lease: lease}, j.record.startReplay()
	input.ReserveMemory = j.memory.reserveFrame
	if j.plan.CanForcePrefix && lease.Fingerprint.CanForcePrefix {
		input.ForcedPrefixes = j.record.getTokenArrays()
	}
	var counters engine.Counters
	finishedChoiceCount := 0
	for output, err := range j.handOff.RunDecode(lease, input) {
		// A shorter context than the first worker's must neither truncate the answer nor make the request invalid.
		isContextFull := j.plan.HasNoTokenLimit && output.FinishReason == string(engine.FinishLength)
		if lease.ContextLen < j.route.MaxLen && (isContextFull || errors.Is(err, engine.ErrInvalid)) {
			return relay.ErrContextFull
		} else if err != nil {
			return err
		}
		finishedChoiceCount += output.FinishedChoiceCount
		counters.Add(output.Counters)
		if output.HasChoice && replay[output.ChoiceIndex] != nil {
			if output.JSON, err = replay.removeDelivered(output); err != nil {
				return err
			} else if output.JSON == "" {
				continue
			}
			if *output, err = j.dialect.ParseResponse(Response{Frame: output.Frame, Status: http.StatusOK, IsEvent: true}); err != nil {
				return err
			}
		}
		if buffer.add(output) && !yield(buffer.flush(), nil) {
			return nil
		}
		if !j.memory.grow() {
			clear(j.record)
			buffer.chunks = nil
		}
	}
	if j.record != nil && finishedChoiceCount < j.countChoices() {
		return ErrAborted
	}
	if len(buffer.frames) == 0 {
		return ErrMissingFinishReason
	}
	if yield(&engine.Event{Kind: engine.EventCounters, Counters: counters}, nil) {
		yield(&engine.Event{Kind: engine.EventFrames, Frames: buffer.frames, FinishReason: engine.FinishStop}, nil)
	}
	return nil
}

// countChoices returns the number of choices that a complete response has.
func (j *forwardJob) countChoices() int {
	promptCount := 1
	if j.req.Path == engine.PathCompletions {
		promptCount = engine.CountPrompts(j.body.GetRaw("prompt"))
	}
	return promptCount * max(1, ReadCount(j.body.Get("n")))
}
