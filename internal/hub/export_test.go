package hub

import "time"

// WithShortRetryDelay returns opts with an initial retry delay of one millisecond.
func WithShortRetryDelay(opts Options) Options {
	opts.initialRetryDelay = time.Millisecond
	return opts
}
