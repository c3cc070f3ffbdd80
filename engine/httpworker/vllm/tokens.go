package vllm

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/engine/pool"
)

var errMalformedCompletion = errors.New("the server's completion has missing or malformed token_ids or logprobs")

// choiceLogprobs is the logprobs object of a choice. The entries of an echoed prompt precede those of the generated tokens.
type choiceLogprobs struct {
	Tokens        []string             `json:"tokens"`
	TokenLogprobs []float32            `json:"token_logprobs"`
	TopLogprobs   []map[string]float32 `json:"top_logprobs"` // keyed like "token_id:7"; includes the sampled token
}

// A tokenStage is one request to /v1/completions of one server.
type tokenStage struct {
	lease   *pool.Lease
	handOff *httpworker.HandOff
	req     *engine.Request
	seed    int64
	yield   func(*engine.Event, error) bool

	isPrefill bool    // another stage follows, so the server's finish at its token limit does not end the sequence
	isEchoing bool    // the token ids are only in the logprobs
	position  int     // of the server's next token; below req.Len(), the server is replaying req.Generated
	endLen    int     // tokens from this position on are discarded
	ids       []int32 // buffer for one chunk's tokens

	event              engine.Event // the one that is being yielded
	restrictionChecker restrictionChecker
}

func (s *tokenStage) emitEvent(ev engine.Event) error {
	if s.event = ev; !s.yield(&s.event, nil) {
		return errCallerStopped
	}
	return nil
}

// run emits the final event after the counters, which vLLM sends last.
func (s *tokenStage) run(role engine.Role, usesNIXL bool) error {
	if s.req.MaxLen == s.req.Len() && !s.req.NeedsPromptLogprobs() {
		return s.emitEvent(engine.Event{Kind: engine.EventFinished, FinishReason: engine.FinishLength})
	}
	if s.req.NeedsPromptRanks {
		return s.runPromptScoring()
	}
	outputs, err := s.prepareRequest(role, usesNIXL)
	if err != nil {
		return err
	}
	var finalEvent engine.Event
	var counters engine.Counters
	for output, err := range outputs {
		if err == nil && output.HasChoice && finalEvent.FinishReason == "" {
			finalEvent, err = s.emitChunk(output)
		}
		if err != nil && finalEvent.FinishReason == "" {
			return s.restrictionChecker.convertError(err)
		}
		counters.Add(output.Counters)
	}
	if finalEvent.FinishReason == "" && !s.isPrefill {
		return httpworker.ErrMissingFinishReason
	}
	if err := s.emitEvent(engine.Event{Kind: engine.EventCounters, Counters: counters}); err != nil || finalEvent.FinishReason == "" {
		return err
	}
	return s.emitEvent(finalEvent)
}

// prepareRequest selects how the stage continues the sequence, and returns the server's outputs.
// A prefill worker gets a decode request if the completion has only one token.
func (s *tokenStage) prepareRequest(role engine.Role, usesNIXL bool) (iter.Seq2[*httpworker.StageOutput, error], error) {
	req, prompt := s.req, s.req.Prompt
	canAppend, canForce := !req.DependsOnPromptBoundary(), s.lease.Fingerprint.CanForcePrefix
	if canAppend {
		prompt = append(slices.Clip(prompt), req.Generated...)
	}
	input, err := buildInput(req, prompt, s.seed)
	if err != nil {
		return nil, err
	}
	s.isPrefill, s.isEchoing = role == engine.Prefill && req.MaxLen > req.PauseAt, req.NeedsPromptLogprobs()
	s.restrictionChecker = newRestrictionChecker(req)
	s.position, s.endLen = len(prompt), req.MaxLen
	if s.isPrefill {
		s.endLen = req.Len()
		if input.StreamsFirstToken = !usesNIXL && (canAppend || canForce); input.StreamsFirstToken {
			s.endLen = req.PauseAt
		}
		return s.handOff.RunPrefill(s.lease, input), nil
	}
	if canForce && s.position < req.Len() {
		generatedIDs, _ := json.Marshal(req.Generated) // It cannot fail for integers.
		input.ForcedPrefixes = map[int][]byte{0: generatedIDs}
	}
	return s.handOff.RunDecode(s.lease, input), nil
}

// parseChunk sets s.ids to chunk's generated tokens. The result is nil if the request needs no logprobs.
func (s *tokenStage) parseChunk(chunk *httpworker.StageOutput, echoedCount int) (logprobs *choiceLogprobs, err error) {
	if s.req.Logprobs || s.isEchoing {
		logprobs = new(choiceLogprobs)
		if json.Unmarshal([]byte(cmp.Or(chunk.Logprobs, "null")), logprobs, jsontext.AllowInvalidUTF8(true)) != nil {
			return nil, errMalformedCompletion
		}
	}
	if !s.isEchoing {
		s.ids, err = appendTokenIDs(s.ids[:0], chunk.TokenIDs.Raw)
		return logprobs, err
	}
	if len(logprobs.Tokens) < echoedCount {
		return nil, errMalformedCompletion
	}
	s.ids = s.ids[:0]
	for _, tokenKey := range logprobs.Tokens[echoedCount:] {
		id, err := parseTokenKey(tokenKey)
		if err != nil {
			return nil, err
		}
		s.ids = append(s.ids, id)
	}
	return logprobs, nil
}

// parseTokenKey parses a token in the format "token_id:7".
func parseTokenKey(tokenKey string) (int32, error) {
	digits, hasPrefix := strings.CutPrefix(tokenKey, "token_id:")
	id, err := strconv.ParseInt(digits, 10, 32)
	if !hasPrefix || err != nil {
		return 0, errMalformedCompletion
	}
	return int32(id), nil
}

// buildToken returns the token id at position, with the logprobs of entry i and at most topCount candidates.
func (c *choiceLogprobs) buildToken(i, position int, id int32, topCount int) (engine.Token, error) {
	if i >= len(c.TokenLogprobs) || i >= len(c.TopLogprobs) {
		return engine.Token{}, errMalformedCompletion
	}
	token := engine.Token{Position: position, ID: id, Logprob: c.TokenLogprobs[i]}
	for tokenKey, logprob := range c.TopLogprobs[i] {
		candidateID, err := parseTokenKey(tokenKey)
		if err != nil {
			return token, err
		}
		token.TopCandidates = append(token.TopCandidates, engine.Candidate{ID: candidateID, Logprob: logprob})
	}
	token.TopCandidates = selectTopCandidates(token.TopCandidates, topCount)
	return token, nil
}

// emitPromptLogprobs emits the prompt logprobs from req.PromptLogprobStart on, if any are pending.
func (s *tokenStage) emitPromptLogprobs(logprobs *choiceLogprobs) error {
	for s.req.NeedsPromptLogprobs() {
		position := s.req.PromptLogprobStart
		token, err := logprobs.buildToken(position, position, s.req.Prompt[position], s.req.TopLogprobs)
		if err != nil {
			return err
		}
		if err := s.emitEvent(engine.Event{Kind: engine.EventPromptLogprob, Token: token}); err != nil {
			return err
		}
		s.req.PromptLogprobStart++
	}
	return nil
}

// appendTokenIDs parses arrayJSON, which must be valid JSON, and appends its token ids to ids.
func appendTokenIDs(ids []int32, arrayJSON string) ([]int32, error) {
	if !strings.HasPrefix(arrayJSON, "[") {
		return nil, errMalformedCompletion
	}
	for element := range strings.FieldsFuncSeq(arrayJSON[1:len(arrayJSON)-1], func(r rune) bool { return r == ',' || r <= ' ' }) {
		id, err := strconv.ParseInt(element, 10, 32)
		if err != nil {
			return nil, errMalformedCompletion
		}
		ids = append(ids, int32(id))
	}
	return ids, nil
}

// emitChunk emits chunk's new tokens. It returns the event that finishes the sequence, if any, without emitting it.
func (s *tokenStage) emitChunk(chunk *httpworker.StageOutput) (finalEvent engine.Event, err error) {
	req, echoedCount, finishReason := s.req, 0, engine.FinishReason(chunk.FinishReason)
	if req.NeedsPromptLogprobs() {
		echoedCount = len(req.Prompt)
	}
	if finishReason != "" && finishReason != engine.FinishStop && finishReason != engine.FinishLength {
		return finalEvent, fmt.Errorf("the server sent finish_reason %.40q, expected \"stop\" or \"length\"", finishReason)
	}
	logprobs, err := s.parseChunk(chunk, echoedCount)
	if err != nil {
		return finalEvent, err
	}
	if err := s.emitPromptLogprobs(logprobs); err != nil {
		return finalEvent, err
	}
	for i, id := range s.ids[:min(len(s.ids), s.endLen-s.position)] {
		ev := engine.Event{Kind: engine.EventToken, Token: engine.Token{Position: s.position, ID: id}}
		if s.position++; s.position <= req.Len() {
			if id != req.Generated[ev.Token.Position-len(req.Prompt)] {
				return finalEvent, engine.ErrDiverged
			}
			continue
		}
		if !s.restrictionChecker.acceptToken(id) {
			return finalEvent, engine.ErrNoTokenAllowed
		}
		if req.Logprobs {
			if ev.Token, err = logprobs.buildToken(echoedCount+i, ev.Token.Position, id, req.TopLogprobs); err != nil {
				return finalEvent, err
			}
		}
		// The last token carries the finish reason, because a failover cannot continue a sequence that is already complete.
		switch {
		case slices.Contains(req.StopIDs, id):
			ev.FinishReason = engine.FinishStop
		case i == len(s.ids)-1 && finishReason != "":
			ev.FinishReason = finishReason
		case s.position == req.MaxLen:
			ev.FinishReason = engine.FinishLength
		}
		if ev.FinishReason != "" {
			return ev, nil
		}
		if err := s.emitEvent(ev); err != nil {
			return finalEvent, err
		}
	}
	switch {
	case s.isPrefill:
		finishReason = ""
	case s.position == req.MaxLen:
		finishReason = engine.FinishLength
	case s.position < req.Len() && finishReason != "":
		return finalEvent, engine.ErrDiverged
	}
	return engine.Event{Kind: engine.EventFinished, FinishReason: finishReason}, nil
}
