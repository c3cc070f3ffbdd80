package engine

import (
	"crypto/sha256"
	"fmt"
	"strings"
	"sync/atomic"
)

// Info holds the properties of an engine that are fixed while it runs. Failover,
// hand-off and capacity depend on separate fields.
type Info struct {
	// Fingerprint determines failover: a sequence continues only on an equal one.
	Fingerprint Fingerprint
	// Namespace determines hand-off: an engine loads only blocks of its own namespace.
	// It depends on BlockSize.
	Namespace string
	BlockSize int // in tokens
	// ContextLen is the maximum sequence length, in tokens.
	ContextLen int
}

// A Fingerprint identifies everything that determines an engine's output. Engines with equal
// fingerprints continue each other's sequences identically; engines with different
// ones never share a request.
type Fingerprint struct {
	Weights      string // identifies the weights and the model configuration
	Quantization string
	Tokenizer    string // digest of the vocabulary, which grammars are matched against
	Arithmetic   int    // version
	Sampler      int    // version
	Grammar      int    // version; 0 if the engine accepts no grammar
	// Only vLLM workers set these. IsBatchInvariant means that logits do not depend on the batch,
	// and CanForcePrefix that a request can specify its first output tokens.
	IsBatchInvariant, CanForcePrefix bool
	// UnknownParts is the hex encoding of the parts that a worker of a later release reports
	// and this release does not know. Only the decoder of a worker's report sets it.
	UnknownParts string
}

type fingerprintPart struct {
	name  string
	value any
}

// requiredPartCount is the number of leading parts that are in every id. The others
// are in it only if they are set, so that a new part changes no existing id.
const requiredPartCount = 6

func (f Fingerprint) listParts() []fingerprintPart {
	return []fingerprintPart{
		{"weights", f.Weights},
		{"quantization", f.Quantization},
		{"tokenizer", f.Tokenizer},
		{"arithmetic version", f.Arithmetic},
		{"sampler version", f.Sampler},
		{"grammar version", f.Grammar},
		{"batch invariance", f.IsBatchInvariant},
		{"forced-prefix support", f.CanForcePrefix},
		{"parts unknown to this gateway", f.UnknownParts},
	}
}

// ComputeID returns the system_fingerprint that API responses report for f.
func (f Fingerprint) ComputeID() string {
	hash := sha256.New()
	zeroParts := Fingerprint{}.listParts()
	for index, part := range f.listParts() {
		if index < requiredPartCount {
			fmt.Fprintf(hash, "%#v\n", part.value)
		} else if part != zeroParts[index] {
			fmt.Fprintf(hash, "%s %#v\n", part.name, part.value)
		}
	}
	return fmt.Sprintf("fp_%x", hash.Sum(nil)[:6])
}

// ListDifferences returns the names of the parts in which any of otherFingerprints differs from f.
// The names contain no values, so clients may see them.
func (f Fingerprint) ListDifferences(otherFingerprints ...Fingerprint) (names []string) {
	for index, part := range f.listParts() {
		for _, otherFingerprint := range otherFingerprints {
			if otherFingerprint.listParts()[index] != part {
				names = append(names, part.name)
				break
			}
		}
	}
	return names
}

// FormatDifferences returns the parts in which f differs from other, with both values. It is for operators, never for clients.
func (f Fingerprint) FormatDifferences(other Fingerprint) string {
	var differences []string
	for index, otherPart := range other.listParts() {
		if part := f.listParts()[index]; part != otherPart {
			differences = append(differences, fmt.Sprintf("%s (%#v, not %#v)", part.name, part.value, otherPart.value))
		}
	}
	return strings.Join(differences, ", ")
}

// A FingerprintPin binds several sequences, such as the choices of one response, to the
// fingerprint of the first worker that produces output. It is safe for concurrent use.
type FingerprintPin struct {
	fingerprint atomic.Pointer[Fingerprint]
}

// Load returns the pinned fingerprint, or nil if there is none yet.
func (p *FingerprintPin) Load() *Fingerprint { return p.fingerprint.Load() }

// Allows reports whether p is unset or equals fingerprint.
func (p *FingerprintPin) Allows(fingerprint *Fingerprint) bool {
	return p.Load() == nil || *p.Load() == *fingerprint
}

// Claim sets p to fingerprint if it is unset, and reports whether it now equals fingerprint.
func (p *FingerprintPin) Claim(fingerprint *Fingerprint) bool {
	return p.fingerprint.CompareAndSwap(nil, fingerprint) || p.Allows(fingerprint)
}
