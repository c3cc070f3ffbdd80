package main

import (
	"io"
	"time"

	"github.com/schollz/progressbar/v3"
)

// A progressLine shows a running count if its writer is a terminal.
// It is safe for concurrent use.
type progressLine struct{ bar *progressbar.ProgressBar }

func newProgressLine(w io.Writer, description string) progressLine {
	if !isTerminal(w) {
		w = io.Discard
	}
	return progressLine{progressbar.NewOptions(-1,
		progressbar.OptionSetWriter(w),
		progressbar.OptionSetDescription(description),
		progressbar.OptionShowCount(),
		progressbar.OptionSetSpinnerChangeInterval(0), // 0 starts no spinner goroutine.
		progressbar.OptionThrottle(100*time.Millisecond),
	)}
}

func (p progressLine) addCount(count int) { _ = p.bar.Add(count) }

// clearLine erases the progress line until the next call of addCount.
func (p progressLine) clearLine() { _ = p.bar.Clear() }
