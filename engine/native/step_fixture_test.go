package native

import (
	"slices"
	"testing"

	"kvrelay/engine"
	"kvrelay/engine/native/paged"
	"kvrelay/engine/native/scheduler"
)

// A stepFixture is an engine without goroutines: the test runs each step and each transfer
// explicitly.
type stepFixture struct {
	*stepLoop
	t               *testing.T
	queuedTransfers []*scheduler.Transfer
}

// newNaNCache returns a cache filled with NaN, so that a read of an unwritten slot corrupts the
// logits.
func (f *modelFixture) newNaNCache(layout paged.Layout) *paged.Cache {
	return paged.New(paged.GetBlockShape(f.runner.Config, f.BlockSize), f.getPageCount(), layout, func(elementCount int) []uint16 { return slices.Repeat([]uint16{0x7fc0}, elementCount) })
}

func (f *modelFixture) newStepFixture() *stepFixture {
	stepper := &stepFixture{t: f.t}
	worker := newTransferWorker(f.Config, ComputeNamespace(f.runner.GetInfo(), f.BlockSize), f.newNaNCache(paged.NewPackedLayout(f.BlockSize)))
	stepper.stepLoop = newStepLoop(f.runner, worker, f.Config, func(transfer *scheduler.Transfer) {
		stepper.queuedTransfers = append(stepper.queuedTransfers, transfer)
	})
	f.t.Cleanup(func() {
		if status := stepper.scheduler.GetStatus(); status.Running+status.Waiting+status.PagesInUse+len(stepper.sequences) != 0 {
			f.t.Errorf("at the end of the test: status %+v and %d open streams, expected an idle scheduler", status, len(stepper.sequences))
		}
	})
	return stepper
}

// A testStream is a sequence of a stepFixture, with the output read from it so far.
type testStream struct {
	*sequence
	output stageOutput
}

func (f *stepFixture) startStream(req engine.Request) *testStream {
	stream := &testStream{sequence: newSequence(&req)}
	f.addSequence(stream.sequence)
	return stream
}

// readOutput consumes the queued events, and returns the accumulated output.
func (s *testStream) readOutput() stageOutput {
	for event, ok, _ := s.events.poll(); ok; event, ok, _ = s.events.poll() {
		s.output.addEvent(event)
	}
	return s.output
}

// stepUntilBlocked runs steps until no progress is possible without a transfer.
func (f *stepFixture) stepUntilBlocked() {
	for stepCount := 0; f.runStep(f.t.Context()); stepCount++ {
		if stepCount == 10_000 {
			f.t.Fatal("the step loop is still running after 10,000 steps")
		}
	}
}

// stepUntilTokenCount runs steps, but no transfer, until stream has emitted tokenCount tokens.
func (f *stepFixture) stepUntilTokenCount(stream *testStream, tokenCount int) {
	f.t.Helper()
	for len(stream.readOutput().tokens) < tokenCount {
		if !f.runStep(f.t.Context()) {
			f.t.Fatalf("the step loop is blocked after %d tokens", len(stream.readOutput().tokens))
		}
	}
}

// runNextTransfer runs the oldest queued transfer to completion.
func (f *stepFixture) runNextTransfer() {
	transfer := f.queuedTransfers[0]
	f.queuedTransfers = f.queuedTransfers[1:]
	if transfer.Kind == scheduler.Load {
		f.transferWorker.loadBlocks(f.t.Context(), &f.transferBuffers, transfer)
		f.handleLoadDone(transfer)
	} else {
		f.transferWorker.saveBlocks(f.t.Context(), &f.transferBuffers, transfer, func() { f.handleCopyDone(transfer) })
		f.handleSaveDone(transfer)
	}
}

// runWithLateTransfers completes all work, and runs a transfer only when the step loop is blocked.
func (f *stepFixture) runWithLateTransfers() {
	for f.stepUntilBlocked(); len(f.queuedTransfers) > 0; f.stepUntilBlocked() {
		f.runNextTransfer()
	}
}

// runWithEarlyTransfers completes all work, and runs all queued transfers after each step.
func (f *stepFixture) runWithEarlyTransfers() {
	for f.runStep(f.t.Context()) || len(f.queuedTransfers) > 0 {
		for len(f.queuedTransfers) > 0 {
			f.runNextTransfer()
		}
	}
}
