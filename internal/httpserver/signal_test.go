package httpserver

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"syscall"
	"testing"
	"time"

	"kvrelay/internal/testenv"
)

func TestFirstSignalCancelsAndSecondKills(t *testing.T) {
	const childVariable = "SLOW_TO_STOP"
	if os.Getenv(childVariable) != "" {
		ctx, stop := NewSignalContext()
		defer stop()
		fmt.Println("running")
		<-ctx.Done()
		fmt.Println("stopping")
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}

	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	cmd := exec.CommandContext(ctx, os.Args[0], "-test.run=^"+t.Name()+"$")
	cmd.Env = append(os.Environ(), childVariable+"=1")
	_, _ = cmd.StdinPipe() // The child blocks on reading it.
	stdout, _ := cmd.StdoutPipe()
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	scanner := bufio.NewScanner(stdout)
	for _, expected := range []string{"running", "stopping"} {
		if scanner.Scan(); scanner.Text() != expected {
			t.Errorf("actual %q, expected %q", scanner.Text(), expected)
		}
		_ = cmd.Process.Signal(syscall.SIGTERM)
	}
	// The handler is removed asynchronously after the cancellation, so the signal is repeated.
	go func() {
		for cmd.Process.Signal(syscall.SIGTERM) == nil {
			time.Sleep(10 * time.Millisecond)
		}
	}()
	testenv.AssertError(t, cmd.Wait(), "signal: terminated")
}
