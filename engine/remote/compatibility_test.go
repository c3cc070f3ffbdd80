package remote

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"slices"
	"strings"
	"testing"
	"testing/synctest"

	"google.golang.org/protobuf/encoding/protowire"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
)

// The tests in this file simulate a peer of a later release, which sends numbers that this release does not know.
const (
	unknownRequiredNumber = firstOptionalNumber - 1
	unknownOptionalNumber = 200
)

// A fakeNewerGateway adds the field fieldNumber to each request that it sends to a real [Server].
type fakeNewerGateway struct {
	*Client
	fieldNumber  protowire.Number
	requestCount int
}

func (g *fakeNewerGateway) GetReport() (pool.Session, engine.Report, error) {
	_, report, err := g.Client.GetReport()
	report.BlockSize, report.ContextLen = 16, 1024
	return g, report, err
}

func (g *fakeNewerGateway) Continue(ctx context.Context, req engine.Request) iter.Seq2[*engine.Event, error] {
	return func(yield func(*engine.Event, error) bool) {
		g.requestCount++
		payload := appendVarintField(encodePayload((*codec).codeRequest, req), g.fieldNumber, 1)
		if err := g.state.Load().session.streamEvents(ctx, payload, yield); err != nil && !errors.Is(err, io.EOF) {
			yield(new(engine.Event), err)
		}
	}
}

func TestUnknownRequiredRequestFieldFailsOnlyItsStream(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		worker := &fakeEngine{}
		client := startFakeNetwork(t, newTestServer(worker)).connectClient(t)
		otherStreamErr := startIdleStream(t.Context(), getEngine(t, client))

		_, err := countTokens(t.Context(), &fakeNewerGateway{Client: client, fieldNumber: unknownRequiredNumber}, engine.Request{MaxLen: 3})
		const expected = "request: unsupported protocol feature: required field 63 is unknown; upgrade the worker"
		if !errors.Is(err, engine.ErrUnsupported) || errors.Is(err, engine.ErrInvalid) || err.Error() != expected {
			t.Errorf("actual error %v, expected ErrUnsupported with message %q", err, expected)
		}
		if synctest.Wait(); worker.tokenCount.Load() != 0 || len(otherStreamErr) > 0 {
			t.Errorf("%d tokens generated and %d other streams ended, expected 0 and 0", worker.tokenCount.Load(), len(otherStreamErr))
		}
	})
}

func TestRelayRetriesUnsupportedRequestOnAnotherWorker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		workers := pool.New(pool.Config{})
		defer workers.Close()
		addWorker := func(role engine.Role, fieldNumber protowire.Number) *fakeNewerGateway {
			gateway := &fakeNewerGateway{Client: startFakeNetwork(t, newTestServer(&fakeEngine{})).connectClient(t), fieldNumber: fieldNumber}
			workers.AddWorker(role, gateway)
			return gateway
		}
		// The relay tries the decode worker first. The other worker accepts the field, by skipping it.
		rejectingWorker := addWorker(engine.Decode, unknownRequiredNumber)
		addWorker(engine.Prefill, unknownOptionalNumber)

		const requestCount = 10 // enough to open a circuit breaker
		backend := relay.NewNativeBackend(relay.Config{Pool: workers})
		for range requestCount {
			var actualIDs []int32
			for event, err := range backend.Engine.Continue(t.Context(), engine.Request{Prompt: []int32{0}, MaxLen: 100}) {
				if err != nil {
					t.Fatal(err)
				}
				if event.Kind == engine.EventToken {
					actualIDs = append(actualIDs, event.Token.ID)
				}
				if len(actualIDs) == 3 {
					break
				}
			}
			if expectedIDs := []int32{1, 2, 3}; !slices.Equal(actualIDs, expectedIDs) {
				t.Errorf("actual token ids %v, expected %v", actualIDs, expectedIDs)
			}
		}
		if health := workers.ListMembers()[0].Health; rejectingWorker.requestCount != requestCount || health != pool.Healthy {
			t.Errorf("rejecting worker received %d requests and is %s, expected %d and healthy", rejectingWorker.requestCount, health, requestCount)
		}
	})
}

func TestWorkerSkipsOptionalFrameAndRejectsUnknownRequestFrame(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		remoteEngine := getEngine(t, startFakeNetwork(t, newTestServer(&fakeEngine{})).connectClient(t))
		workerSession, streamErr := remoteEngine.(*session), startIdleStream(t.Context(), remoteEngine)
		workerSession.conn.sendFrame(unknownOptionalNumber, workerSession.lastStreamID, []byte{0xff})
		workerSession.conn.sendFrame(framePing, 0, appendVarintField(nil, unknownOptionalNumber, 1))

		const streamID = 77
		stream := &clientStream{}
		stream.cond.L = &stream.mu
		workerSession.mu.Lock()
		workerSession.streams[streamID] = stream
		workerSession.mu.Unlock()
		workerSession.conn.sendFrame(unknownRequiredNumber, streamID, []byte{0xff})
		if _, err := stream.takeEvents(nil); !errors.Is(err, engine.ErrUnsupported) || !strings.Contains(err.Error(), "frame kind 63") {
			t.Errorf("actual error %v, expected ErrUnsupported for frame kind 63", err)
		}
		if synctest.Wait(); len(streamErr) > 0 {
			t.Fatalf("open stream failed: %v", <-streamErr)
		}

		workerSession.conn.sendFrame(unknownRequiredNumber, 1, nil)
		if err := <-streamErr; !errors.Is(err, engine.ErrLost) {
			t.Errorf("required frame on an open stream: actual error %v, expected ErrLost", err)
		}
	})
}

// connectFakeNewerWorker connects to a worker that sends reportPayload and answers each request with
// responseFrames. It blocks while the gateway's window is full, as a real worker does.
func connectFakeNewerWorker(t *testing.T, reportPayload []byte, responseFrames ...frame) *Client {
	return startFakeNetwork(t, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		conn, _, err := http.NewResponseController(w).Hijack()
		if err != nil {
			t.Error(err)
			return
		}
		defer conn.Close()
		fmt.Fprintf(conn, "HTTP/1.1 101 Switching Protocols\r\nUpgrade: %s\r\n\r\n", protocolName)
		framedConn, reader := newFrameConn(conn, conn), bufio.NewReader(conn)
		go func() { _ = framedConn.runWriteLoop(t.Context()) }()
		framedConn.sendFrame(frameReport, 0, reportPayload)

		var pendingFrames []frame
		var unreadBytes int
		for received, err := readFrame(reader); err == nil; received, err = readFrame(reader) {
			switch received.kind {
			case frameOpen:
				pendingFrames, unreadBytes = responseFrames, 0
			case frameCredit:
				consumedBytes, _ := decodePayload((*codec).codeCredit, received.payload)
				unreadBytes -= consumedBytes
			default:
				continue
			}
			for ; len(pendingFrames) > 0 && unreadBytes < windowBytes; pendingFrames = pendingFrames[1:] {
				framedConn.sendFrame(pendingFrames[0].kind, received.streamID, pendingFrames[0].payload)
				if pendingFrames[0].kind == frameEvent {
					unreadBytes += protowire.SizeBytes(len(pendingFrames[0].payload))
				}
			}
		}
	})).connectClient(t)
}

func TestGatewaySkipsOptionalNumbersAndFailsOnRequiredOnes(t *testing.T) {
	buildTokenPayload := func(position int) []byte {
		return encodePayload(codeKnownEvent, engine.Event{Kind: engine.EventToken, Token: engine.Token{Position: position, ID: int32(position)}})
	}
	buildEventFrame := func(kind uint64) frame {
		return frame{kind: frameEvent, payload: appendVarintField(appendVarintField(nil, 1, kind), 2, 1)}
	}
	secondToken, end := frame{kind: frameEvent, payload: buildTokenPayload(1)}, frame{kind: frameEnd}
	for name, testCase := range map[string]struct {
		frames             []frame // sent after the first token
		expectedTokenCount int
		expectedErr        error
	}{
		"optional event field":                 {[]frame{{kind: frameEvent, payload: appendVarintField(secondToken.payload, unknownOptionalNumber, 1)}, end}, 2, nil},
		"optional event kind":                  {[]frame{buildEventFrame(unknownOptionalNumber), secondToken, end}, 2, nil},
		"optional events exceeding the window": {append(slices.Repeat([]frame{buildEventFrame(unknownOptionalNumber)}, windowBytes), secondToken, end), 2, nil},
		"optional frame kind":                  {[]frame{{kind: unknownOptionalNumber, payload: []byte{0xff}}, secondToken, end}, 2, nil},
		"required event field":                 {[]frame{{kind: frameEvent, payload: appendVarintField(secondToken.payload, unknownRequiredNumber, 1)}, end}, 1, engine.ErrUnsupported},
		"required event kind":                  {[]frame{buildEventFrame(unknownRequiredNumber), secondToken, end}, 1, engine.ErrUnsupported},
		"required end field":                   {[]frame{{kind: frameEnd, payload: appendVarintField(nil, unknownRequiredNumber, 1)}}, 1, engine.ErrUnsupported},
		"required frame kind":                  {[]frame{{kind: unknownRequiredNumber}, secondToken, end}, 1, engine.ErrLost},
	} {
		synctest.Test(t, func(t *testing.T) {
			client := connectFakeNewerWorker(t, nil, append([]frame{{kind: frameEvent, payload: buildTokenPayload(0)}}, testCase.frames...)...)
			tokenCount, err := countTokens(t.Context(), getEngine(t, client), engine.Request{})
			if tokenCount != testCase.expectedTokenCount || !errors.Is(err, testCase.expectedErr) {
				t.Errorf("%s: actual %d tokens and error %v, expected %d and %v", name, tokenCount, err, testCase.expectedTokenCount, testCase.expectedErr)
			}
		})
	}
}

func TestUnknownRequiredReportFieldRefusesWorker(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		if _, _, err := connectFakeNewerWorker(t, appendVarintField(nil, unknownOptionalNumber, 1)).GetReport(); err != nil {
			t.Errorf("optional field: %v", err)
		}
		_, _, err := connectFakeNewerWorker(t, appendVarintField(nil, unknownRequiredNumber, 1)).GetReport()
		if expected := "required field 63 is unknown; upgrade the gateway"; !errors.Is(err, engine.ErrMisconfigured) || !strings.Contains(err.Error(), expected) {
			t.Errorf("actual error %v, expected ErrMisconfigured containing %q", err, expected)
		}
	})
}

func TestUnknownFingerprintPartMakesFingerprintsDiffer(t *testing.T) {
	knownParts := encodePayload((*codec).codeFingerprint, engine.Fingerprint{Weights: "w"})
	decodeFingerprint := func(parts []byte) engine.Fingerprint {
		report, err := decodePayload((*codec).codeReport, protowire.AppendBytes(protowire.AppendTag(nil, 2, protowire.BytesType), parts))
		if err != nil || report.Fingerprint.Weights != "w" {
			t.Fatalf("actual report %+v and error %v, expected weights w", report, err)
		}
		return report.Fingerprint
	}
	variants := [][]byte{knownParts, appendVarintField(knownParts, 7, 1), appendVarintField(knownParts, 7, 2), appendVarintField(knownParts, unknownOptionalNumber, 1)}
	for i := range variants {
		for j := range variants {
			left, right := decodeFingerprint(variants[i]), decodeFingerprint(variants[j])
			if expected := i == j; (left == right) != expected || (left.ComputeID() == right.ComputeID()) != expected {
				t.Errorf("%+v and %+v: expected equality of the values and of their ids to be %t", left, right, expected)
			}
		}
	}
}
