package drill

import (
	"fmt"
	"slices"
	"strings"

	"kvrelay/engine"
)

func isSameToken(a, b engine.Token) bool {
	return a.Position == b.Position && a.ID == b.ID && a.Logprob == b.Logprob && slices.Equal(a.TopCandidates, b.TopCandidates)
}

// formatDiff formats the first tokens at which actual (+) differs from expected (-).
func (r *scenarioRun) formatDiff(expected, actual []engine.Token) string {
	const maxDifferenceCount = 3
	var lines []string
	for i := 0; i < max(len(expected), len(actual)) && len(lines) < 2*maxDifferenceCount; i++ {
		if i >= min(len(expected), len(actual)) || !isSameToken(expected[i], actual[i]) {
			lines = append(lines, "- "+r.formatToken(expected, i), "+ "+r.formatToken(actual, i))
		}
	}
	return strings.Join(lines, "\n")
}

func (r *scenarioRun) formatToken(tokens []engine.Token, i int) string {
	if i >= len(tokens) {
		return "no token"
	}
	token := tokens[i]
	return fmt.Sprintf("position %d: %q, logprob %v, top logprobs %v", token.Position, r.Tokenizer.Bytes(token.ID), token.Logprob, token.TopCandidates)
}
