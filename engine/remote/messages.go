package remote

import (
	"encoding/hex"
	"errors"
	"fmt"
	"maps"
	"slices"

	"google.golang.org/protobuf/encoding/protowire"

	"kvrelay/engine"
)

// The numbers in this file are wire data. docs/worker-protocol.md has the rules for adding one.

func (c *codec) codeRequest(req *engine.Request) {
	c.codeTokenIDs(1, &req.Prompt)
	c.codeTokenIDs(2, &req.Generated)
	codeInt(c, 3, &req.Seed)
	codeInt(c, 4, &req.Choice)
	codeInt(c, 5, &req.MinLen)
	codeInt(c, 6, &req.MaxLen)
	c.codeTokenIDs(7, &req.StopIDs)
	codeBytes(c, 8, &req.Grammar)
	c.codeHash(9, &req.RootHash)
	c.codeBool(10, &req.Logprobs)
	codeInt(c, 11, &req.TopLogprobs)
	codeInt(c, 12, &req.PromptLogprobStart)
	codeInt(c, 13, &req.PauseAt)
	c.codeLogitBias(14, &req.Sampling.LogitBias)
	c.codeFloat(15, &req.Sampling.RepetitionPenalty)
	c.codeFloat(16, &req.Sampling.FrequencyPenalty)
	c.codeFloat(17, &req.Sampling.PresencePenalty)
	c.codeFloat(18, &req.Sampling.Temperature)
	c.codeFloat(19, &req.Sampling.MinP)
	codeInt(c, 20, &req.Sampling.TopK)
	c.codeFloat(21, &req.Sampling.TopP)
	c.codeTokenIDs(22, &req.IgnoredEOSIDs)
	c.codeTokenIDs(23, &req.AllowedIDs)
	c.codeBadWords(24, &req.BadWords)
	c.codeBool(25, &req.NeedsPromptRanks)
	codeInt(c, 64, &req.Share.TenantID)
	codeInt(c, 65, &req.Share.Weight)
	codeInt(c, 66, &req.Share.Priority)
	c.codeTokenIDs(67, &req.Prediction)
	codeBytes(c, 68, &req.RequestID)
}

// codeEvent codes the fields that event's kind has, and reports whether the protocol knows
// that kind. It consumes an event of an unknown optional kind without an error.
func (c *codec) codeEvent(event *engine.Event) (isKnown bool) {
	switch codeInt(c, 1, &event.Kind); event.Kind {
	case engine.EventPromptLogprob, engine.EventToken, engine.EventFinished:
		codeInt(c, 2, &event.Token.Position)
		codeInt(c, 3, &event.Token.ID)
		c.codeFloat(4, &event.Token.Logprob)
		c.codeCandidates(5, &event.Token.TopCandidates)
		codeBytes(c, 6, &event.FinishReason)
		codeInt(c, 7, &event.Token.Rank)
	case engine.EventCounters:
		codeInt(c, 2, &event.Counters.CachedTokens)
		codeInt(c, 3, &event.Counters.BlocksLoaded)
		codeInt(c, 4, &event.Counters.BlocksBad)
		codeInt(c, 5, &event.Counters.TokensRecomputed)
		codeInt(c, 6, &event.Counters.Preemptions)
		codeInt(c, 7, &event.Counters.Failovers)
		codeInt(c, 64, &event.Counters.AcceptedProposals)
		codeInt(c, 65, &event.Counters.RejectedProposals)
	case engine.EventBlockLookup:
		codeInt(c, 2, &event.BlockRange.FirstIndex)
		codeInt(c, 3, &event.BlockRange.BlockCount)
		codeInt(c, 4, &event.BlockRange.Result)
	default:
		if c.buf = nil; !c.isDecoding || event.Kind < firstOptionalNumber {
			c.setError(newUnsupportedError("event kind", int(event.Kind)))
		}
		return false
	}
	return true
}

func (c *codec) codeReport(report *engine.Report) {
	codeInt(c, 1, &report.Instance)
	c.codeNested(2, report.Fingerprint == engine.Fingerprint{}, func() { c.codeFingerprint(&report.Fingerprint) })
	codeBytes(c, 3, &report.Namespace)
	codeInt(c, 4, &report.BlockSize)
	codeInt(c, 5, &report.ContextLen)
	codeInt(c, 6, &report.Status.Running)
	codeInt(c, 7, &report.Status.Waiting)
	codeInt(c, 8, &report.Status.MaxRunning)
	codeInt(c, 9, &report.Status.Pages)
	codeInt(c, 10, &report.Status.PagesInUse)
	codeInt(c, 11, &report.Status.Progress)
	codeInt(c, 12, &report.PeerSequenceCount)
	codeInt(c, 13, &report.PeerGatewayCount)
	codeBytes(c, 14, &report.Store)
	c.codeBool(15, &report.IsDraining)
	c.codeBool(64, &report.Status.IsSaveFailing)
}

// codeFingerprint retains all unknown fields, whatever their numbers, so that
// workers that differ only in a part added by a later release share no request.
func (c *codec) codeFingerprint(fingerprint *engine.Fingerprint) {
	codeBytes(c, 1, &fingerprint.Weights)
	codeBytes(c, 2, &fingerprint.Quantization)
	codeBytes(c, 3, &fingerprint.Tokenizer)
	codeInt(c, 4, &fingerprint.Arithmetic)
	codeInt(c, 5, &fingerprint.Sampler)
	codeInt(c, 6, &fingerprint.Grammar)
	if c.isDecoding {
		fingerprint.UnknownParts, c.buf = hex.EncodeToString(c.buf), nil
	}
}

func (c *codec) codeCredit(consumedBytes *int) { codeInt(c, 1, consumedBytes) }

func (c *codec) codeEndFrame(end *endFrame) {
	codeInt(c, 1, &end.code)
	codeBytes(c, 2, &end.message)
}

func (c *codec) codeTokenIDs(number protowire.Number, ids *[]int32) {
	codeList(c, number, ids, 2, func(index int) { codeUntaggedInt(c, &(*ids)[index]) })
}

// codeBadWords codes words as one list of token ids, in which badWordTerminator follows each word.
func (c *codec) codeBadWords(number protowire.Number, words *[]engine.BadWord) {
	const badWordTerminator = -1
	var ids []int32
	for _, word := range *words {
		ids = append(append(ids, word...), badWordTerminator)
	}
	for c.codeTokenIDs(number, &ids); c.isDecoding && len(ids) > 0; {
		wordLen := slices.Index(ids, badWordTerminator)
		if wordLen < 0 {
			c.setError(fmt.Errorf("%w: field %d ends inside a bad word", errMalformed, number))
			return
		}
		*words, ids = append(*words, ids[:wordLen:wordLen]), ids[wordLen+1:]
	}
}

// codeCandidates packs each candidate as a varint and a 32-bit float.
func (c *codec) codeCandidates(number protowire.Number, candidates *[]engine.Candidate) {
	codeList(c, number, candidates, 5, func(index int) {
		codeUntaggedInt(c, &(*candidates)[index].ID)
		c.codeUntaggedFloat(&(*candidates)[index].Logprob)
	})
}

// codeLogitBias codes biasByID as candidates, in ascending order of token id.
func (c *codec) codeLogitBias(number protowire.Number, biasByID *map[int32]float32) {
	var biases []engine.Candidate
	if len(*biasByID) > 0 {
		for _, id := range slices.Sorted(maps.Keys(*biasByID)) {
			biases = append(biases, engine.Candidate{ID: id, Logprob: (*biasByID)[id]})
		}
	}
	if c.codeCandidates(number, &biases); c.isDecoding && len(biases) > 0 {
		*biasByID = make(map[int32]float32, len(biases))
		for _, bias := range biases {
			(*biasByID)[bias.ID] = bias.Logprob
		}
	}
}

// An endFrame is the payload of a frameEnd. Unless its code is endCodeSuccess, it is the stream's error.
type endFrame struct {
	code    uint64
	message string
}

// The codes of an endFrame. An unknown code is treated as endCodeOther.
const (
	endCodeSuccess = iota
	endCodeOther
	endCodeInvalid
	endCodeBusy
	endCodeStopped
	endCodeUnsupported
	endCodeNoTokenAllowed
)

const maxErrorMessageBytes = 1024

// listErrorsByEndCode returns the errors that [errors.Is] still matches on the gateway.
func listErrorsByEndCode() []error {
	return []error{
		endCodeInvalid: engine.ErrInvalid, endCodeBusy: engine.ErrBusy,
		endCodeStopped: engine.ErrStopped, endCodeUnsupported: engine.ErrUnsupported,
		endCodeNoTokenAllowed: engine.ErrNoTokenAllowed,
	}
}

func newEndFrame(err error) endFrame {
	if err == nil {
		return endFrame{}
	}
	code := endCodeOther
	for kindCode, kind := range listErrorsByEndCode() {
		if errors.Is(err, kind) { // The last match is the most specific.
			code = kindCode
		}
	}
	message := err.Error()
	return endFrame{uint64(code), message[:min(len(message), maxErrorMessageBytes)]}
}

func (e endFrame) Error() string { return e.message }

func (e endFrame) Unwrap() error {
	if kinds := listErrorsByEndCode(); e.code < uint64(len(kinds)) {
		return kinds[e.code]
	}
	return nil
}
