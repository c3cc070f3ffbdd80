package httpserver

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// errTerminated is the cause of a context that SIGTERM has cancelled.
var errTerminated = fmt.Errorf("terminated: %w", context.Canceled)

// NewSignalContext returns a context that the first SIGINT or SIGTERM cancels. The
// handler is then removed, so a second signal kills the process.
func NewSignalContext() (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, os.Interrupt, syscall.SIGTERM)
	go func() {
		defer signal.Stop(signals)
		select {
		case <-ctx.Done():
		case received := <-signals:
			if received == syscall.SIGTERM {
				cancel(errTerminated)
			} else {
				cancel(nil)
			}
		}
	}()
	return ctx, func() { cancel(nil) }
}
