package engine

// An Event is one element of a sequence's output stream. Kind determines which
// other fields are set. It is passed by pointer, because it passes through about ten
// iterators, whose stack frames last as long as the stream.
type Event struct {
	Kind EventKind
	// HasSuccessor is a hint that the next event has already arrived, so that both can share a write.
	HasSuccessor bool
	Stage        Stage
	Counters     Counters
	BlockRange   BlockRange
	Token        Token
	Frames       []Frame // valid until the next event
	FinishReason FinishReason
}

// An EventKind identifies the type of an [Event]. The values are part of the worker protocol.
type EventKind uint8

// The event kinds.
const (
	// EventStageStarted announces Stage. Only the relay sends it.
	EventStageStarted EventKind = iota + 1
	// EventCounters adds Counters to the request's totals. Increments are sent
	// immediately, so none is lost if the worker crashes.
	EventCounters
	// EventBlockLookup reports the cache lookup result for BlockRange. Blocks
	// that no such event covers were computed.
	EventBlockLookup
	// EventPromptLogprob reports the log-probability of Token, which is part of the prompt.
	EventPromptLogprob
	// EventToken appends Token. FinishReason is set if that ends the sequence.
	EventToken
	// EventFinished carries the FinishReason of a sequence that ends without sampling a token.
	EventFinished
	// EventFrames carries the next Frames of a forwarded response. The last one has a FinishReason.
	EventFrames
)

// A FinishReason is an OpenAI finish_reason value. It is empty until the sequence ends.
type FinishReason string

// The finish reasons.
const (
	FinishStop   FinishReason = "stop"
	FinishLength FinishReason = "length"
)

// A Token is one position of a sequence. Log-probabilities are computed from the raw
// logits, before bias, penalties and temperature, and are always finite.
type Token struct {
	Position      int // from the start of the prompt
	ID            int32
	Logprob       float32
	TopCandidates []Candidate // by descending Logprob, then by ID
	// Rank is the number of tokens that are at least as probable. It is set only for [Request.NeedsPromptRanks].
	Rank int
}

// A Candidate is one of the most probable tokens at a position.
type Candidate struct {
	ID      int32
	Logprob float32
}

// A BlockRange is a range of consecutive full blocks with the same lookup result.
type BlockRange struct {
	FirstIndex, BlockCount int // the first block of a sequence is 0
	Result                 LookupResult
}

// A LookupResult is the result of a cache lookup for a block. The values are part of the worker protocol.
type LookupResult uint8

// The lookup results.
const (
	LookupMissing LookupResult = iota
	LookupCached               // in the engine's own pages
	LookupLoaded               // read from the store, verified and copied to its page
	LookupBad                  // listed by the store, but failed to load or verify
)

// A Stage is the part of a request that one worker runs.
type Stage struct {
	Role   Role
	Worker string // a name, never an address
	// FingerprintID is the worker's [Fingerprint.ComputeID].
	FingerprintID string
}

// A Role is a worker's function in a request.
type Role string

// The roles.
const (
	Prefill Role = "prefill"
	Decode  Role = "decode"
)

// Counters are a request's cache, failover and speculation statistics. They never affect its output.
type Counters struct {
	// CachedTokens are prompt tokens that earlier requests had computed. Only a
	// request's first stage reports them, because a hand-off is not a cache hit.
	CachedTokens int
	// BlocksLoaded were verified and copied to the sequence's pages.
	BlocksLoaded int
	// BlocksBad were listed by the store, but failed to load or verify.
	BlocksBad int
	// TokensRecomputed were computed again because their block was bad or lost.
	TokensRecomputed int
	Preemptions      int
	Failovers        int
	// AcceptedProposals and RejectedProposals count the tokens that speculative decoding verified.
	AcceptedProposals, RejectedProposals int
}

// Add adds delta to c.
func (c *Counters) Add(delta Counters) {
	c.CachedTokens += delta.CachedTokens
	c.BlocksLoaded += delta.BlocksLoaded
	c.BlocksBad += delta.BlocksBad
	c.TokensRecomputed += delta.TokensRecomputed
	c.Preemptions += delta.Preemptions
	c.Failovers += delta.Failovers
	c.AcceptedProposals += delta.AcceptedProposals
	c.RejectedProposals += delta.RejectedProposals
}
