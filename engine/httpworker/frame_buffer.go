package httpworker

import (
	"strings"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// A frameBuffer converts one stage's outputs to the client's frames. It holds back the frames that open a
// stream, so that an error can still be an HTTP status, and those that may end it, which follow the counters.
type frameBuffer struct {
	job   *forwardJob
	lease *pool.Lease

	event  engine.Event
	frames []engine.Frame
	chunks []choiceChunk // for the job's record, which must have only output that was delivered
}

// add reports whether the caller must now emit the result of flush.
func (b *frameBuffer) add(output *StageOutput) (shouldFlush bool) {
	job := b.job
	if job.record == nil || output.ChoicesOffset == 0 {
		frame := output.Frame
		if frame.EventName == "" && !output.MayBeLast {
			frame.JSON = strings.Clone(frame.JSON) // It may refer to the read buffer.
		}
		b.frames = append(b.frames, b.renameModel(frame))
		return job.isStream && !output.MayBeLast && !output.IsPreamble
	}
	if output.HasChoice && !job.memory.isExhausted {
		b.chunks = append(b.chunks, newChoiceChunk(output)) // One that refers to the read buffer is flushed immediately.
	}
	if job.plan.HidesTokenIDs && output.Delta == "{}" && output.FinishReason == "" && !strings.HasPrefix(output.Logprobs, "{") {
		return false // The server sent this chunk only for its token ids.
	}
	if job.envelope == "" {
		const emptyChoices = "[]}"
		emptyChunk := b.renameModel(engine.Frame{JSON: output.JSON[:output.ChoicesOffset] + emptyChoices})
		job.envelope = strings.TrimSuffix(emptyChunk.JSON, emptyChoices)
	}
	b.frames = append(b.frames, engine.Frame{JSON: b.rewriteChunk(output)})
	return !output.MayBeLast && !output.IsPreamble
}

// flush records the buffered frames as delivered. The event is valid until the next call of add.
func (b *frameBuffer) flush() *engine.Event {
	for i := range b.chunks {
		b.job.memory.usedBytes += recordCopyCount * b.job.record.add(&b.chunks[i])
	}
	if b.job.route.MaxLen == 0 { // A replacement with a shorter context could end the answer earlier.
		b.job.route.MaxLen = b.lease.ContextLen
	}
	b.event = engine.Event{Kind: engine.EventFrames, Frames: b.frames}
	b.frames, b.chunks = b.frames[:0], b.chunks[:0]
	return &b.event
}

func (b *frameBuffer) renameModel(frame engine.Frame) engine.Frame {
	if model := b.job.req.Model; model != GetModelName(b.lease) && frame.GetResponse().Get("model").Exists() {
		frame.SetField("model", QuoteJSON(model))
	}
	return frame
}

// rewriteChunk returns output's JSON with the job's envelope, and with null for the token ids that
// the client did not request. It runs for every token, so it copies the chunk once and parses nothing.
func (b *frameBuffer) rewriteChunk(output *StageOutput) string {
	var chunk strings.Builder
	offset := output.ChoicesOffset
	chunk.Grow(len(b.job.envelope) + len(output.JSON) - offset + len("null"))
	chunk.WriteString(b.job.envelope)
	spans := [...]JSONSpan{output.PromptTokenIDs, output.TokenIDs}
	if spans[0].Offset > spans[1].Offset {
		spans[0], spans[1] = spans[1], spans[0]
	}
	for _, span := range spans {
		if b.job.plan.HidesTokenIDs && span.Offset > offset {
			chunk.WriteString(output.JSON[offset:span.Offset])
			chunk.WriteString("null")
			offset = span.Offset + len(span.Raw)
		}
	}
	chunk.WriteString(output.JSON[offset:])
	return chunk.String()
}
