package remote

import (
	"bufio"
	"bytes"
	"encoding/hex"
	"errors"
	"math"
	"reflect"
	"runtime"
	"strings"
	"testing"

	"google.golang.org/protobuf/encoding/protowire"

	"kvrelay/engine"
)

// populateValue gives every field of value a distinct non-zero value, so that a
// round trip detects a field that the codec omits or swaps with another.
func populateValue(value reflect.Value, counter *int) {
	*counter++
	switch value.Kind() {
	case reflect.Struct:
		for _, field := range value.Fields() {
			populateValue(field, counter)
		}
	case reflect.Slice:
		value.Set(reflect.MakeSlice(value.Type(), 2, 2))
		fallthrough
	case reflect.Array:
		for i := range value.Len() {
			populateValue(value.Index(i), counter)
		}
	case reflect.Pointer: // Request.Pin is not encoded.
	case reflect.Map:
		value.Set(reflect.ValueOf(map[int32]float32{7: -100, 150_000: 0.1}))
	case reflect.String:
		value.SetString(string(rune('a' + *counter)))
	case reflect.Bool:
		value.SetBool(true)
	case reflect.Float32:
		value.SetFloat(-1 / float64(*counter))
	case reflect.Uint8, reflect.Uint64:
		value.SetUint(math.MaxUint64 - uint64(*counter))
	default:
		value.SetInt(int64(*counter) * 1000)
	}
}

func newPopulated[T any]() (message T) {
	populateValue(reflect.ValueOf(&message).Elem(), new(int))
	return message
}

func buildPopulatedRequest() engine.Request {
	req := newPopulated[engine.Request]()
	req.BadWordTexts = nil // It is not encoded.
	return req
}

func buildPopulatedReport() engine.Report {
	report := newPopulated[engine.Report]()
	report.Fingerprint.UnknownParts = "" // It is only decoded.
	// Only vLLM workers have these.
	report.Fingerprint.IsBatchInvariant, report.Fingerprint.CanForcePrefix = false, false
	return report
}

func buildPopulatedEvents() []engine.Event {
	populated := newPopulated[engine.Event]()
	return []engine.Event{
		{Kind: engine.EventToken, Token: populated.Token, FinishReason: engine.FinishStop},
		{Kind: engine.EventPromptLogprob, Token: populated.Token},
		{Kind: engine.EventFinished, FinishReason: engine.FinishLength},
		{Kind: engine.EventCounters, Counters: populated.Counters},
		{Kind: engine.EventBlockLookup, BlockRange: populated.BlockRange},
	}
}

// codeKnownEvent adapts codeEvent to the signature of the other messages.
func codeKnownEvent(c *codec, event *engine.Event) {
	if !c.codeEvent(event) {
		c.setError(engine.ErrUnsupported)
	}
}

func encodePayload[T any](codeMessage func(*codec, *T), message T) []byte {
	return encodeMessage(codeMessage, nil, &message)
}

func decodePayload[T any](codeMessage func(*codec, *T), payload []byte) (T, error) {
	var message T
	err := decodeMessage(codeMessage, payload, &message)
	return message, err
}

func appendVarintField(payload []byte, number protowire.Number, value uint64) []byte {
	return protowire.AppendVarint(protowire.AppendTag(bytes.Clone(payload), number, protowire.VarintType), value)
}

// assertRoundTrip also checks that a truncated payload is malformed unless it ends at a
// field boundary, that unknown optional fields are skipped, and that unknown required ones are not.
func assertRoundTrip[T any](t *testing.T, codeMessage func(*codec, *T), expected T) {
	t.Helper()
	payload := encodePayload(codeMessage, expected)
	extended := appendVarintField(payload, unknownOptionalNumber, 1)
	extended = protowire.AppendFixed32(protowire.AppendTag(extended, unknownOptionalNumber+1, protowire.Fixed32Type), 2)
	extended = protowire.AppendFixed64(protowire.AppendTag(extended, unknownOptionalNumber+2, protowire.Fixed64Type), 3)
	extended = protowire.AppendString(protowire.AppendTag(extended, unknownOptionalNumber+1000, protowire.BytesType), "\x08\x01")
	for _, input := range [][]byte{bytes.Clone(payload), extended} {
		actual, err := decodePayload(codeMessage, input)
		clear(input) // A frame's buffer is reused.
		if err != nil || !reflect.DeepEqual(actual, expected) {
			t.Errorf("actual %+v and error %v, expected %+v", actual, err, expected)
		}
	}
	if _, err := decodePayload(codeMessage, appendVarintField(payload, firstOptionalNumber-1, 1)); !errors.Is(err, engine.ErrUnsupported) {
		t.Errorf("%T with an unknown required field: actual error %v, expected ErrUnsupported", expected, err)
	}
	for fieldStart := 0; fieldStart < len(payload); {
		_, _, fieldBytes := protowire.ConsumeField(payload[fieldStart:])
		if fieldBytes < 0 {
			t.Fatalf("%T is not in the protobuf wire format: %x", expected, payload)
		}
		for length := fieldStart + 1; length < fieldStart+fieldBytes; length++ {
			if _, err := decodePayload(codeMessage, payload[:length]); !errors.Is(err, errMalformed) {
				t.Errorf("%T truncated to %d of %d bytes: actual error %v, expected errMalformed", expected, length, len(payload), err)
			}
		}
		fieldStart += fieldBytes
	}
}

func TestEveryFieldSurvivesRoundTrip(t *testing.T) {
	assertRoundTrip(t, (*codec).codeRequest, buildPopulatedRequest())
	assertRoundTrip(t, (*codec).codeRequest, engine.Request{})
	assertRoundTrip(t, (*codec).codeRequest, engine.Request{Prompt: []int32{math.MinInt32, 0, math.MaxInt32}, Generated: make([]int32, 200), MinLen: -1})
	assertRoundTrip(t, (*codec).codeReport, buildPopulatedReport())
	assertRoundTrip(t, (*codec).codeCredit, windowBytes)
	assertRoundTrip(t, (*codec).codeEndFrame, newEndFrame(engine.ErrBusy))
	for _, event := range buildPopulatedEvents() {
		assertRoundTrip(t, codeKnownEvent, event)
	}
}

// assertEncoding compares both directions with goldenHex, in which each word is one field.
func assertEncoding[T any](t *testing.T, codeMessage func(*codec, *T), message T, goldenHex string) {
	t.Helper()
	expected, err := hex.DecodeString(strings.Join(strings.Fields(goldenHex), ""))
	if err != nil {
		t.Fatal(err)
	}
	if actual := encodePayload(codeMessage, message); !bytes.Equal(actual, expected) {
		t.Errorf("%+v: actual encoding %x, expected %x", message, actual, expected)
	}
	if actual, err := decodePayload(codeMessage, expected); err != nil || !reflect.DeepEqual(actual, message) {
		t.Errorf("%x: actual %+v and error %v, expected %+v", expected, actual, err, message)
	}
}

// The golden bytes follow from the protobuf encoding rules. Changing any of them requires a new protocolName.
func TestEncodingMatchesGoldenBytes(t *testing.T) {
	assertEncoding(t, (*codec).codeRequest, engine.Request{
		Prompt: []int32{1, 300}, Generated: []int32{0}, Seed: math.MaxUint64, Choice: 2, MinLen: 3, MaxLen: 150,
		StopIDs: []int32{4}, Grammar: []byte("g"), RootHash: [32]byte{0: 0xaa, 31: 0xbb},
		Logprobs: true, TopLogprobs: 5, PromptLogprobStart: 6, PauseAt: 7,
		IgnoredEOSIDs: []int32{2}, AllowedIDs: []int32{5, 6}, BadWords: []engine.BadWord{{7, 8}}, NeedsPromptRanks: true,
		Share: engine.Share{TenantID: 300, Weight: 3, Priority: engine.PriorityBatch}, Prediction: []int32{9, 300}, RequestID: "id",
		Sampling: engine.Sampling{
			LogitBias: map[int32]float32{9: -2, 8: 1}, RepetitionPenalty: 1.5, FrequencyPenalty: 2, PresencePenalty: -1,
			Temperature: 0.5, MinP: 0.25, TopK: 40, TopP: 0.75,
		},
	}, `0a0301ac02 120100 18ffffffffffffffffff01 2002 2803 309601 3a0104 420167 4a20aa`+strings.Repeat("00", 30)+`bb
		5001 5805 6006 6807 720a080000803f09000000c0 7d0000c03f 850100000040 8d01000080bf 95010000003f 9d010000803e a00128 ad010000403f
		b2010102 ba01020506 c2010c0708ffffffffffffffffff01 c80101
		8004ac02 880403 900401 9a040309ac02 a204026964`)

	assertEncoding(t, (*codec).codeReport, engine.Report{
		Instance:    1,
		Fingerprint: engine.Fingerprint{Weights: "w", Quantization: "q", Tokenizer: "t", Arithmetic: 1, Sampler: 2, Grammar: 3},
		Namespace:   "n", BlockSize: 16, ContextLen: 4096,
		Status:            engine.Status{Running: 2, Waiting: 3, MaxRunning: 4, Pages: 5, PagesInUse: 6, Progress: 7, IsSaveFailing: true},
		PeerSequenceCount: 8, PeerGatewayCount: 9, Store: engine.StoreUp, IsDraining: true,
	}, "0801 120f0a01771201711a0174200128023003 1a016e 2010 288020 3002 3803 4004 4805 5006 5807 6008 6809 72027570 7801 800401")

	for goldenHex, event := range map[string]engine.Event{
		"0805 10e807 18f09309": {Kind: engine.EventToken, Token: engine.Token{Position: 1000, ID: 150_000}},
		"0805 1001 1802 25000080bf 2a0503000000bf 320473746f70": {
			Kind: engine.EventToken, FinishReason: engine.FinishStop,
			Token: engine.Token{Position: 1, ID: 2, Logprob: -1, TopCandidates: []engine.Candidate{{ID: 3, Logprob: -0.5}}},
		},
		"0804 1001 1802 25000000c0": {Kind: engine.EventPromptLogprob, Token: engine.Token{Position: 1, ID: 2, Logprob: -2}},
		"0804 1001 3803":            {Kind: engine.EventPromptLogprob, Token: engine.Token{Position: 1, Rank: 3}},
		"0806 32066c656e677468":     {Kind: engine.EventFinished, FinishReason: engine.FinishLength},
		"0802 1001 1802 2003 2804 3005 3806": {
			Kind:     engine.EventCounters,
			Counters: engine.Counters{CachedTokens: 1, BlocksLoaded: 2, BlocksBad: 3, TokensRecomputed: 4, Preemptions: 5, Failovers: 6},
		},
		"0802 800407 880408":  {Kind: engine.EventCounters, Counters: engine.Counters{AcceptedProposals: 7, RejectedProposals: 8}},
		"0803":                {Kind: engine.EventBlockLookup, BlockRange: engine.BlockRange{Result: engine.LookupMissing}},
		"0803 2001":           {Kind: engine.EventBlockLookup, BlockRange: engine.BlockRange{Result: engine.LookupCached}},
		"0803 2002":           {Kind: engine.EventBlockLookup, BlockRange: engine.BlockRange{Result: engine.LookupLoaded}},
		"0803 1004 1805 2003": {Kind: engine.EventBlockLookup, BlockRange: engine.BlockRange{FirstIndex: 4, BlockCount: 5, Result: engine.LookupBad}},
	} {
		assertEncoding(t, codeKnownEvent, event, goldenHex)
	}

	for goldenHex, err := range map[string]error{
		"0801": errors.New("other"), "0802": engine.ErrInvalid, "0803": engine.ErrBusy, "0804": engine.ErrStopped, "0805": engine.ErrUnsupported,
		"0806": engine.ErrNoTokenAllowed,
	} {
		assertEncoding(t, (*codec).codeEndFrame, endFrame{newEndFrame(err).code, "m"}, goldenHex+" 12016d")
	}
	assertEncoding(t, (*codec).codeCredit, 8192, "088040")

	// Zero values take no bytes.
	assertEncoding(t, (*codec).codeRequest, engine.Request{}, "")
	assertEncoding(t, (*codec).codeReport, engine.Report{}, "")
	assertEncoding(t, (*codec).codeEndFrame, newEndFrame(nil), "")
}

func TestFrameHeadersMatchGoldenBytes(t *testing.T) {
	for goldenKind, kind := range map[byte]frameKind{1: frameOpen, 2: frameCancel, 3: frameCredit, 4: framePing, 5: frameEvent, 6: frameEnd, 7: frameReport} {
		conn := newFrameConn(nil, nil)
		conn.sendFrame(kind, 0x0102, []byte{0xaa})
		if expected := []byte{1, 0, 0, 0, goldenKind, 2, 1, 0, 0, 0xaa}; !bytes.Equal(conn.pendingOutput, expected) {
			t.Errorf("actual frame %x, expected %x", conn.pendingOutput, expected)
		}
	}
}

func TestFloatsKeepAllBits(t *testing.T) {
	for _, expected := range []uint32{0, 0x8000_0000, 1, 0x7f7f_ffff, 0xff80_0000, 0x7fc0_1234, 0xbdcc_cccd} {
		logprob := math.Float32frombits(expected)
		event := engine.Event{Kind: engine.EventToken, Token: engine.Token{Logprob: logprob, TopCandidates: []engine.Candidate{{Logprob: logprob}}}}
		decoded, err := decodePayload(codeKnownEvent, encodePayload(codeKnownEvent, event))
		if err != nil {
			t.Fatal(err)
		}
		for _, actual := range []float32{decoded.Token.Logprob, decoded.Token.TopCandidates[0].Logprob} {
			if math.Float32bits(actual) != expected {
				t.Errorf("actual bits %08x, expected %08x", math.Float32bits(actual), expected)
			}
		}
	}
}

func TestTokenEventAllocatesNothing(t *testing.T) {
	buf, event := make([]byte, 0, 64), engine.Event{Kind: engine.EventToken, Token: engine.Token{Position: 1000, ID: 150_000, Logprob: -1}}
	allocationCount := testing.AllocsPerRun(100, func() {
		encoder, decoded := codec{buf: buf}, engine.Event{}
		encoder.codeEvent(&event)
		decoder := newDecoder(encoder.buf)
		if decoder.codeEvent(&decoded); decoder.finishMessage() != nil || decoded.Token.ID != event.Token.ID {
			t.Fatalf("actual token id %d and error %v, expected %d", decoded.Token.ID, decoder.err, event.Token.ID)
		}
	})
	if allocationCount != 0 {
		t.Errorf("actual %v allocations, expected 0", allocationCount)
	}
}

func TestMalformedInputIsRejectedWithoutLargeAllocation(t *testing.T) {
	var statsBefore, statsAfter runtime.MemStats
	runtime.ReadMemStats(&statsBefore)
	for _, input := range []string{"\xff\xff\xff\xff\x01\x00\x00\x00\x00", "\x00\x00\x00\x02\x01\x00\x00\x00\x00abc"} {
		if _, err := readFrame(bufio.NewReader(bytes.NewBufferString(input))); err == nil {
			t.Errorf("readFrame(%q) succeeded, expected an error", input)
		}
	}
	for name, payload := range map[string]string{
		"prompt length exceeds the payload":         "\x0a\xfe\xff\xff\x7f",
		"grammar length exceeds the payload":        "\x42\xfe\xff\xff\x7f",
		"optional field length exceeds the payload": "\x82\x04\xfe\xff\xff\x7f",
		"token id extends past its list":            "\x0a\x01\x80\x18\x01",
		"token id overflows int32":                  "\x0a\x05\x80\x80\x80\x80\x08",
		"logit bias has no value":                   "\x72\x01\x01",
		"root hash is too short":                    "\x4a\x01\x00",
		"seed has the wrong wire type":              "\x1a\x00",
		"field number is 0":                         "\x00\x00",
	} {
		if _, err := decodePayload((*codec).codeRequest, []byte(payload)); !errors.Is(err, errMalformed) {
			t.Errorf("%s: actual error %v, expected errMalformed", name, err)
		}
	}
	if runtime.ReadMemStats(&statsAfter); statsAfter.TotalAlloc-statsBefore.TotalAlloc > 1<<20 {
		t.Errorf("allocated %d bytes, expected at most 1 MiB", statsAfter.TotalAlloc-statsBefore.TotalAlloc)
	}
}

func TestRepeatedOrReorderedFieldIsNotIgnored(t *testing.T) {
	for _, payload := range []string{"\x18\x01\x18\x02", "\x20\x01\x18\x02", "\x80\x04\x01\x18\x02"} {
		if req, err := decodePayload((*codec).codeRequest, []byte(payload)); err == nil {
			t.Errorf("%q decoded as %+v, expected an error", payload, req)
		}
	}
}

func TestUnknownEndCodeIsGenericError(t *testing.T) {
	end, err := decodePayload((*codec).codeEndFrame, []byte("\x08\xff\x7f\x12\x01m"))
	if err != nil || end.code == endCodeSuccess || end.Unwrap() != nil || end.Error() != "m" {
		t.Errorf("actual %#v and error %v, expected a failure with message m and no kind", end, err)
	}
}

// assertStableEncoding checks that a payload that decodes keeps its value when it is encoded and decoded again.
func assertStableEncoding[T any](t *testing.T, codeMessage func(*codec, *T), payload []byte) {
	expected, err := decodePayload(codeMessage, payload)
	if err != nil {
		return
	}
	if report, ok := any(&expected).(*engine.Report); ok {
		report.Fingerprint.UnknownParts = "" // It is only decoded.
	}
	reencoded := encodePayload(codeMessage, expected)
	if actual, err := decodePayload(codeMessage, reencoded); err != nil || !bytes.Equal(encodePayload(codeMessage, actual), reencoded) {
		t.Errorf("actual %+v and error %v, expected %+v", actual, err, expected)
	}
}

func FuzzFrames(f *testing.F) {
	conn := newFrameConn(nil, nil)
	conn.sendFrame(frameOpen, 1, encodePayload((*codec).codeRequest, buildPopulatedRequest()))
	conn.sendFrame(frameReport, 0, encodePayload((*codec).codeReport, buildPopulatedReport()))
	conn.sendFrame(frameEnd, 1, encodePayload((*codec).codeEndFrame, newEndFrame(engine.ErrBusy)))
	conn.sendFrame(frameCredit, 1, appendVarintField(encodePayload((*codec).codeCredit, windowBytes), firstOptionalNumber, 1))
	f.Add(conn.pendingOutput)
	for _, event := range buildPopulatedEvents() {
		conn.pendingOutput = nil
		conn.sendFrame(frameEvent, 1, encodePayload(codeKnownEvent, event))
		f.Add(conn.pendingOutput)
	}
	f.Fuzz(func(t *testing.T, input []byte) {
		reader := bufio.NewReaderSize(bytes.NewReader(input), 64)
		for received, err := readFrame(reader); err == nil; received, err = readFrame(reader) {
			assertStableEncoding(t, (*codec).codeRequest, received.payload)
			assertStableEncoding(t, codeKnownEvent, received.payload)
			assertStableEncoding(t, (*codec).codeReport, received.payload)
			assertStableEncoding(t, (*codec).codeEndFrame, received.payload)
			assertStableEncoding(t, (*codec).codeCredit, received.payload)
		}
	})
}
