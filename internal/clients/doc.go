// Package clients tests the built binary with OpenAI's Go, Python and Node SDKs.
//
// The model is tiny and has random weights. Where a grammar or a logit bias determines
// the output, the tests assert its value. Otherwise they compare a stream with the
// non-streamed response for the same seed.
package clients
