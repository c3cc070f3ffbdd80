package httpworker

import (
	"context"
	"iter"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// handOffGracePeriod is how long a request for held blocks outlives its client if the
// server has produced no output. One that is cancelled sooner may never reach the server's connector.
const handOffGracePeriod = 2 * time.Second

// A StageInput is one request to one server, before the dialect's changes.
type StageInput struct {
	Role     engine.Role
	Path     string
	Body     []byte    // a JSON object
	Patch    JSONPatch // changes to Body, which the dialect applies together with its own; may be nil
	RootHash [32]byte
	Share    engine.Share
	// StreamsFirstToken makes a prefill stage a stream, whose first token is that of the whole request.
	StreamsFirstToken bool
	// ForcedPrefixes are the first output tokens of a decode stage: JSON arrays of ids, by choice index.
	ForcedPrefixes map[int][]byte
	// ReserveMemory is [engine.ForwardRequest.ReserveMemory].
	ReserveMemory func(byteCount int) error

	// [HandOff] sets these.
	Model         string // the server's name for the model
	HandOffParams []byte // from the prefill stage's output, or nil
}

// A Response is a response body, or one event of a stream.
type Response struct {
	engine.Frame
	Status  int // HTTP
	IsEvent bool
}

// A JSONSpan is an array within a frame's JSON. It is the zero value if the frame has none.
type JSONSpan struct {
	Raw    string
	Offset int
}

// A StageOutput is a parsed [Response]. The strings of an unnamed event that has a delta, and is neither
// IsPreamble nor MayBeLast, may refer to the read buffer. They are valid only until the next output.
type StageOutput struct {
	engine.Frame // without the fields that clients must not see

	// IsPreamble means that the frame only opens a stream, which a server may do before its engine has the request.
	IsPreamble bool
	// MayBeLast means that no generated output has to follow the frame.
	MayBeLast           bool
	FinishedChoiceCount int

	// ChoicesOffset is the offset of the choices array in JSON. The members before it are the same in a whole stream.
	ChoicesOffset  int
	PromptTokenIDs JSONSpan

	// These describe its last choice. An event has at most one.
	HasChoice    bool
	ChoiceIndex  int
	FinishReason string
	Delta        string // JSON: a chat chunk's delta object, or a completion's text
	Logprobs     string // JSON
	TokenIDs     JSONSpan

	// These are set only with MayBeLast. HandOffParams are opaque, and let a decode stage find
	// the prompt's blocks. HoldsBlocks means that the server keeps those until one decode stage has the parameters.
	Counters      engine.Counters
	HandOffParams []byte
	HoldsBlocks   bool
	// Warning is for the server's operator. Only the first one of a session is logged.
	Warning string
}

// EndsNamedStream reports whether o is the last event of a stream that has no [DONE].
func (o *StageOutput) EndsNamedStream() bool {
	return o.EventName == "response.completed" || o.EventName == "response.incomplete" || o.EventName == engine.MessageDeltaEvent
}

// A HandOff is the state that the stages of one job share. The stages run sequentially.
type HandOff struct {
	requestID    string // the X-Request-Id of every stage
	params       []byte
	sourceWorker *Worker
	holdsBlocks  bool // sourceWorker keeps blocks until params have been sent
}

// NewHandOff returns the state for a new job of the request that ctx belongs to.
func NewHandOff(ctx context.Context) *HandOff { return &HandOff{requestID: newUpstreamRequestID(ctx)} }

// GetModelName returns the name by which lease's server knows the model.
func GetModelName(lease *pool.Lease) string { return getSession(lease).model }

func getSession(lease *pool.Lease) *session { return lease.Session.(*session) }

func (h *HandOff) buildRequest(workerSession *session, input StageInput) *upstreamRequest {
	return &upstreamRequest{path: input.Path, requestID: h.requestID, body: workerSession.dialect.BuildRequest(input), reserveMemory: input.ReserveMemory}
}

// RunPrefill makes lease's server compute the prompt of input.
func (h *HandOff) RunPrefill(lease *pool.Lease, input StageInput) iter.Seq2[*StageOutput, error] {
	workerSession := getSession(lease)
	input.Role, input.Model = engine.Prefill, workerSession.model
	return func(yield func(*StageOutput, error) bool) {
		for output, err := range workerSession.sendRequest(lease.Context(), h.buildRequest(workerSession, input)) {
			if err == nil && output.HandOffParams != nil {
				h.params, h.sourceWorker, h.holdsBlocks = output.HandOffParams, workerSession.Worker, output.HoldsBlocks
			}
			if !yield(output, err) {
				return
			}
		}
	}
}

// RunDecode sends input to lease's server, with the hand-off parameters if there are any. Those of
// held blocks are sent only once: afterwards the blocks may have been freed and reused for another prompt.
func (h *HandOff) RunDecode(lease *pool.Lease, input StageInput) iter.Seq2[*StageOutput, error] {
	ctx, workerSession := lease.Context(), getSession(lease)
	input.Role, input.Model = engine.Decode, workerSession.model
	if h.sourceWorker != workerSession.Worker {
		input.HandOffParams = h.params
	}
	if input.HandOffParams == nil || !h.holdsBlocks {
		return workerSession.sendRequest(ctx, h.buildRequest(workerSession, input))
	}
	h.params, h.holdsBlocks = nil, false
	return func(yield func(*StageOutput, error) bool) {
		detachedCtx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		attachToLease := func() { context.AfterFunc(ctx, cancel) } // The lease's context always ends.
		graceTimer := time.AfterFunc(handOffGracePeriod, attachToLease)
		defer graceTimer.Stop()
		for output, err := range workerSession.sendRequest(detachedCtx, h.buildRequest(workerSession, input)) {
			if !output.IsPreamble && graceTimer.Stop() {
				attachToLease()
			}
			if !yield(output, err) {
				return
			}
		}
	}
}
