// Package kvrelay embeds the files in the repository root that the binary serves.
package kvrelay

import _ "embed" // for go:embed

// OpenAPI is openapi.yaml, the description of the HTTP API.
//
//go:embed openapi.yaml
var OpenAPI string
