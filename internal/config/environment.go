package config

import (
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"github.com/rs/zerolog"
)

const variablePrefix = "KVRELAY_"

// formatVariableName returns the environment variable of the flag with this name.
func formatVariableName(flagName string) string {
	return variablePrefix + strings.ToUpper(strings.ReplaceAll(flagName, "-", "_"))
}

// readVariable returns the trimmed value of a flag's environment variable. It
// replaces kong's env support, which treats an empty variable as a value and
// quotes an invalid value, even a secret, in its error.
func readVariable(flagName string) string {
	return strings.TrimSpace(os.Getenv(formatVariableName(flagName)))
}

// WarnUnknownVariables logs the name, and never the value, of each KVRELAY_
// variable that no command reads. The vLLM connector's variables are all flags too.
func WarnUnknownVariables(root *kong.Node, log zerolog.Logger) {
	knownNames := []string{formatVariableName("config")}
	for _, key := range ListKeys(root) {
		knownNames = append(knownNames, formatVariableName(key))
	}
	for _, entry := range slices.Sorted(slices.Values(os.Environ())) {
		name, _, _ := strings.Cut(entry, "=")
		upperName := strings.ToUpper(name)
		if !strings.HasPrefix(upperName, variablePrefix) || slices.Contains(knownNames, name) || isServiceLink(name) {
			continue
		}
		event := log.Warn().Str("variable", name)
		nearestName := slices.MinFunc(knownNames, func(a, b string) int {
			return computeEditDistance(upperName, a) - computeEditDistance(upperName, b)
		})
		if 2*computeEditDistance(upperName, nearestName) < len(upperName)-len(variablePrefix) {
			event.Str("suggestion", nearestName)
		}
		event.Msg("ignoring an unknown environment variable")
	}
}

var serviceLinkPattern = regexp.MustCompile(`^(\w+?)_(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT(_\d+_\w+)?)$`)

// isServiceLink reports whether Kubernetes defined the variable name for a
// Service such as kvrelay or kvrelay-gateway. KVRELAY_PORT alone is not such a variable.
func isServiceLink(name string) bool {
	match := serviceLinkPattern.FindStringSubmatch(name)
	return match != nil && os.Getenv(match[1]+"_SERVICE_HOST") != ""
}

// computeEditDistance returns the Levenshtein distance between the bytes of a and b.
func computeEditDistance(a, b string) int {
	row := make([]int, len(b)+1)
	for j := range row {
		row[j] = j
	}
	for i := range len(a) {
		diagonal := row[0]
		row[0]++
		for j := range len(b) {
			if a[i] != b[j] {
				diagonal++
			}
			diagonal, row[j+1] = row[j+1], min(diagonal, row[j]+1, row[j+1]+1)
		}
	}
	return row[len(b)]
}
