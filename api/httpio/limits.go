package httpio

import "time"

// The transport limits of one request. docs/api.md lists them.
const (
	maxBodyBytes = 16 << 20
	maxJSONDepth = 64
	// maxJSONValues bounds a body's names and values, excluding numbers. The three bytes
	// "{}," decode to a whole struct, so maxBodyBytes alone does not bound memory tightly.
	maxJSONValues = 500_000

	bodyTimeout = time.Minute
	// writeTimeout is the time in which a client must read writeChunkBytes.
	writeTimeout      = 30 * time.Second
	writeChunkBytes   = 64 << 10
	keepAliveInterval = 15 * time.Second
)
