package engine

// A Backend is the API's interface to one model's workers, of any kind.
type Backend struct {
	// Engine continues token sequences. It is unused for a model in passthrough mode.
	Engine Engine
	// Forwarder is nil if the workers accept only token sequences.
	Forwarder Forwarder
	Capabilities
}

// Capabilities describe the differences between kinds of workers that other layers must handle.
type Capabilities struct {
	// PrefillEmitsToken means that every prefill stage samples the first token.
	// Otherwise it may only compute the prompt, so that the decode stage samples every token.
	PrefillEmitsToken bool
	// ReportsBlockLookups means that a stage sends [EventBlockLookup] and its counters
	// before its first token. Otherwise it sends only counters, with its last token.
	ReportsBlockLookups bool
	// HandOffCanBeSlow means that the workers may compute a prompt faster than they transfer its blocks.
	HandOffCanBeSlow bool
	// GrammarFormat is the encoding of [Request.Grammar].
	GrammarFormat GrammarFormat
}

// A GrammarFormat is an encoding of output constraints.
type GrammarFormat uint8

// The grammar formats.
const (
	GrammarCompiled          GrammarFormat = iota // the output of internal/grammar's Compile
	GrammarStructuredOutputs                      // the JSON of vLLM's structured_outputs field
)

// GetNativeCapabilities returns the capabilities of kvrelay's own engine.
func GetNativeCapabilities() Capabilities {
	return Capabilities{PrefillEmitsToken: true, ReportsBlockLookups: true, GrammarFormat: GrammarCompiled}
}
