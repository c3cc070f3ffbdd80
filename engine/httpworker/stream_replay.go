package httpworker

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"strings"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"kvrelay/engine"
)

// errPromptMismatch is an [engine.ErrDiverged] that a forced prefix would hide, since it reproduces the tokens after any prompt.
var errPromptMismatch = fmt.Errorf("%w: %w", &engine.NoWorkerError{
	Reason: "two workers rendered different prompts for it, so their chat templates or tokenizers differ",
}, engine.ErrDiverged)

// A streamReplay removes the output of a [streamRecord] from a new stream of the same request. It has
// the choices that are still being compared, by index.
//
// The two streams need not have the same chunks: a server merges tokens when it is behind, and its parsers
// hold text back. So the tokens and each text field are compared as separate sequences.
type streamReplay map[int]*choiceReplay

// A choiceReplay holds the delivered output of one choice that the new stream has not yet reproduced.
type choiceReplay struct {
	tokens string               // JSON values, separated by commas
	texts  map[textField][]byte // has no empty value

	promptHash [sha256.Size]byte
	hasTokens  bool
	isFinished bool
	// startedCalls are the indices of the tool calls for which the client has an id. The new worker generates others.
	startedCalls map[int]bool
}

// A textField identifies a sequence of text fragments within a choice.
type textField struct {
	callIndex int    // of a tool call, or noCall
	name      string // of the member of the delta or of the call's function; "" for a completion's text
}

const noCall = -1

// valueSeparators are the characters between the elements of a JSON array.
const valueSeparators = ", \t\r\n"

func (r streamRecord) startReplay() streamReplay {
	replay := streamReplay{}
	for index, record := range r {
		choice := &choiceReplay{
			tokens: strings.TrimLeft(string(record.tokens), valueSeparators), texts: map[textField][]byte{},
			promptHash: record.promptHash, hasTokens: len(record.tokens) > 0, isFinished: record.isFinished, startedCalls: map[int]bool{},
		}
		for _, delta := range gjson.ParseBytes(buildJSONArray(record.deltas)).ForEach {
			for _, call := range delta.Get("tool_calls").ForEach {
				if delta.IsObject() && call.Get("id").Str != "" {
					choice.startedCalls[int(call.Get("index").Int())] = true
				}
			}
			rewriteDelta(delta, nil, func(field textField, text string) string {
				choice.texts[field] = append(choice.texts[field], text...)
				return ""
			})
		}
		replay[index] = choice
	}
	return replay
}

// removeDelivered returns the JSON of output, a chunk of one of r's choices, without what the client already
// has, or "" if nothing remains. The error is [engine.ErrDiverged] if the chunk contradicts the record.
func (r streamReplay) removeDelivered(output *StageOutput) (string, error) {
	chunk, choice := newChoiceChunk(output), r[output.ChoiceIndex]
	if chunk.prompt != "" && sha256.Sum256([]byte(chunk.prompt)) != choice.promptHash {
		return "", errPromptMismatch
	}
	tokens := gjson.Parse(chunk.tokens).Array()
	replayedCount := 0
	for ; replayedCount < len(tokens) && choice.tokens != ""; replayedCount++ {
		remainder, isPrefix := strings.CutPrefix(choice.tokens, tokens[replayedCount].Raw)
		choice.tokens = strings.TrimLeft(remainder, valueSeparators)
		if !isPrefix || remainder != "" && len(remainder) == len(choice.tokens) { // 16 is not a replay of 169.
			return "", engine.ErrDiverged
		}
	}

	// The delta may refer to the read buffer, and an assignment to choice.texts stores the key even if it exists.
	isDiverged, ownedDelta := false, strings.Clone(chunk.delta)
	delta, hasNewText := rewriteDelta(gjson.Parse(ownedDelta), choice.startedCalls, func(field textField, text string) string {
		deliveredText := choice.texts[field]
		replayedLen := min(len(text), len(deliveredText))
		isDiverged = isDiverged || !bytes.HasPrefix(deliveredText, []byte(text[:replayedLen]))
		if choice.texts[field] = deliveredText[replayedLen:]; replayedLen == len(deliveredText) {
			delete(choice.texts, field)
		}
		return text[replayedLen:]
	})
	hasNewOutput, isCaughtUp := hasNewText || replayedCount < len(tokens), choice.tokens == "" && len(choice.texts) == 0
	switch {
	// Without tokens, only the complete delivered text shows that new text continues it.
	case isDiverged, hasNewOutput && choice.isFinished, !isCaughtUp && (chunk.isFinished || hasNewOutput && !choice.hasTokens):
		return "", engine.ErrDiverged
	case isCaughtUp && !choice.isFinished && len(choice.startedCalls) == 0:
		delete(r, chunk.index)
	}
	if !hasNewOutput && (!chunk.isFinished || choice.isFinished) {
		return "", nil
	}
	return rebuildChunk(output, delta, replayedCount), nil
}

// rebuildChunk returns output's JSON with delta, without the prompt and the first skipCount tokens.
func rebuildChunk(output *StageOutput, delta []byte, skipCount int) string {
	choice, patch := gjson.Get(output.JSON, "choices.0"), JSONPatch{}
	for name, value := range choice.ForEach {
		switch {
		case name.Str == "delta", name.Str == "text":
			patch[name.Str] = delta
		case name.Str == "prompt_token_ids":
			patch[name.Str] = []byte("null")
		case name.Str == "token_ids" && value.IsArray():
			patch[name.Str] = skipElements(value, skipCount)
		case name.Str == "logprobs" && value.IsObject():
			arrays := JSONPatch{}
			for arrayName, array := range value.ForEach {
				if array.IsArray() {
					arrays[arrayName.Str] = skipElements(array, skipCount)
				}
			}
			patch[name.Str] = arrays.Apply([]byte(value.Raw))
		}
	}
	chunk, _ := sjson.SetRaw(output.JSON, "choices.0", string(patch.Apply([]byte(choice.Raw)))) // It fails only for a malformed path.
	return chunk
}

func skipElements(array gjson.Result, skipCount int) []byte {
	var values []byte
	elements := array.Array()
	for _, element := range elements[min(skipCount, len(elements)):] {
		values = append(append(values, ','), element.Raw...)
	}
	return buildJSONArray(values)
}

// rewriteDelta returns delta, a chat delta or a completion's text, with each non-empty text replaced by the
// result of rewriteText. It omits the role, and the id and type of startedCalls. hasOutput is false if nothing is left.
func rewriteDelta(delta gjson.Result, startedCalls map[int]bool, rewriteText func(textField, string) string) (rewritten []byte, hasOutput bool) {
	// rewriteMembers removes the texts that become empty, and reports whether any is left.
	rewriteMembers := func(object gjson.Result, callIndex int) (patch JSONPatch, hasText bool) {
		patch = JSONPatch{}
		for name, value := range object.ForEach {
			if value.Str == "" || name.Str == "role" {
				continue
			}
			patch[name.Str] = nil
			if text := rewriteText(textField{callIndex, name.Str}, value.Str); text != "" {
				patch[name.Str], hasText = QuoteJSON(text), true
			}
		}
		return patch, hasText
	}
	if !delta.IsObject() {
		text := delta.Str
		if text != "" {
			text = rewriteText(textField{noCall, ""}, text)
		}
		return QuoteJSON(text), text != ""
	}

	patch, hasText := rewriteMembers(delta, noCall)
	var calls []string
	for _, call := range delta.Get("tool_calls").ForEach {
		callIndex, function := int(call.Get("index").Int()), call.Get("function")
		functionPatch, hasFunctionText := rewriteMembers(function, callIndex)
		callPatch := JSONPatch{}
		if function.IsObject() {
			callPatch["function"] = functionPatch.Apply([]byte(function.Raw))
		}
		if startedCalls[callIndex] {
			callPatch["id"], callPatch["type"] = nil, nil
		}
		if hasFunctionText || !startedCalls[callIndex] && call.Get("id").Str != "" {
			calls = append(calls, string(callPatch.Apply([]byte(call.Raw))))
		}
	}
	if patch["role"], patch["tool_calls"] = nil, nil; len(calls) > 0 {
		patch["tool_calls"] = []byte("[" + strings.Join(calls, ",") + "]")
	}
	return patch.Apply([]byte(delta.Raw)), hasText || len(calls) > 0
}
