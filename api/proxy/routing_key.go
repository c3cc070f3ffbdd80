package proxy

import (
	"encoding/binary"
	"strconv"
	"strings"

	"kvrelay/api/httpio"
	"kvrelay/engine"
	"kvrelay/internal/rawjson"
)

// buildRoutingKey returns the [engine.ForwardRequest.RoutingKey] of body, for at most maxTokens tokens.
func buildRoutingKey(body rawjson.Object, maxTokens int) []byte {
	maxKeyBytes := maxTokens * engine.RoutingKeyBytesPerToken
	var key []byte
	for _, name := range [...]string{"instructions", "system", "tools", "messages", "input", "prompt"} {
		for token := range rawjson.ScanTokens(body.GetRaw(name)) {
			if len(key) >= maxKeyBytes {
				break
			}
			if token[0] == '"' {
				text := sampleText(rawjson.Unquote(token))
				key = append(key, text[:min(len(text), maxKeyBytes-len(key))]...)
			} else if token[0] <= '9' { // a number
				id, _ := strconv.Atoi(token)
				key = binary.LittleEndian.AppendUint32(key, uint32(id))
			}
		}
	}
	return key[:min(len(key), maxKeyBytes)]
}

// sampleText returns the part of a string that represents it in a routing key.
func sampleText(text string) string {
	const mediaSampleBytes = 1024
	if strings.HasPrefix(text, httpio.BillingHeaderPrefix) {
		return "" // Workers remove it from the prompt.
	}
	if prefix := text[:min(len(text), 2*mediaSampleBytes)]; len(text) > len(prefix) && !strings.ContainsAny(prefix, " \n") && isASCII(prefix) {
		return text[len(text)/2:][:mediaSampleBytes] // The length of base64 media is unrelated to its token count.
	}
	return text
}

func isASCII(text string) bool {
	return !strings.ContainsFunc(text, func(r rune) bool { return r > '~' })
}
