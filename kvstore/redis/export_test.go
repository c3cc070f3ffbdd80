package redis

// WithHostFraction returns opts with hostFraction set, so that a test reaches the memory
// threshold with a few megabytes.
func WithHostFraction(opts Options, hostFraction float64) Options {
	opts.hostFraction = hostFraction
	return opts
}
