package grammar

import (
	"fmt"
	"slices"
	"strings"
)

// getFormatPattern returns a regular expression for the common representations of the format name.
// pattern is empty for a format that every string satisfies.
func getFormatPattern(name string) (pattern string, isKnown bool) {
	const (
		hex           = `[0-9a-fA-F]`
		leapYear      = `(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)`
		year          = `([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])`
		monthAndDay   = `((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)`
		date          = `(` + year + `-` + monthAndDay + `|` + leapYear + `-02-29)`
		hourAndMinute = `([01]\d|2[0-3]):[0-5]\d`
		time          = hourAndMinute + `:[0-5]\d(\.\d{1,9})?(Z|[+-]` + hourAndMinute + `)`
		durationValue = `\d{1,6}`
		durationTime  = `T(` + durationValue + `H(` + durationValue + `M(` + durationValue + `S)?)?|` + durationValue + `M(` + durationValue + `S)?|` + durationValue + `S)`
		durationDate  = `(` + durationValue + `Y(` + durationValue + `M(` + durationValue + `D)?)?|` + durationValue + `M(` + durationValue + `D)?|` + durationValue + `D)`
		octet         = `(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)`
		label         = `[A-Za-z0-9](-?[A-Za-z0-9]){0,23}`
		atom          = `[A-Za-z0-9_+'-]{1,20}`
		path          = `([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%` + hex + `{2})*`
	)
	switch name {
	case "date":
		pattern = date
	case "time":
		pattern = time
	case "date-time":
		pattern = date + `T` + time
	case "duration":
		pattern = `P(` + durationDate + `(` + durationTime + `)?|` + durationTime + `|` + durationValue + `W)`
	case "email":
		pattern = atom + `(\.` + atom + `){0,2}@(` + label + `\.){1,3}[A-Za-z]{2,12}`
	case "hostname":
		pattern = label + `(\.` + label + `){0,4}`
	case "ipv4":
		pattern = octet + `(\.` + octet + `){3}`
	case "ipv6":
		pattern = buildIPv6Pattern(hex + `{1,4}`)
	case "uuid":
		pattern = hex + `{8}(-` + hex + `{4}){3}-` + hex + `{12}`
	case "uuid1", "uuid3", "uuid4", "uuid5", "uuid6", "uuid7", "uuid8": // pydantic extensions
		pattern = hex + `{8}-` + hex + `{4}-` + name[4:] + hex + `{3}-[89abAB]` + hex + `{3}-` + hex + `{12}`
	case "uri":
		pattern = `[a-z]{1,10}[0-9]?://[A-Za-z0-9]+([.-][A-Za-z0-9]+)*(:\d{1,4})?([/?]` + path + `)?(#` + path + `)?`
	case "byte":
		pattern = `([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}[A-Za-z0-9+/]=|[A-Za-z0-9+/]{2}==)?`
	case "binary", "password", "path":
		return "", true
	default:
		return "", false
	}
	return `^` + pattern + `$`, true
}

// buildIPv6Pattern returns a pattern for eight groups, or at most seven groups around "::".
func buildIPv6Pattern(group string) string {
	alternatives := []string{group + `(:` + group + `){7}`}
	for leadingGroupCount := range 8 {
		alternative := `::`
		if leadingGroupCount > 0 {
			alternative = fmt.Sprintf(`(%s:){%d}:`, group, leadingGroupCount)
		}
		if leadingGroupCount < 7 {
			alternative += fmt.Sprintf(`(%s(:%[1]s){0,%d})?`, group, 6-leadingGroupCount)
		}
		alternatives = append(alternatives, alternative)
	}
	return `(` + strings.Join(alternatives, `|`) + `)`
}

// isUnsupportedStandardFormat reports whether JSON Schema defines the format name but getFormatPattern
// does not support it. A non-standard format in a schema with a "pattern" keyword is treated as an
// annotation.
func isUnsupportedStandardFormat(name string) bool {
	return slices.Contains([]string{
		"idn-email", "idn-hostname", "iri", "iri-reference", "uri-reference", "uri-template",
		"json-pointer", "relative-json-pointer", "regex",
	}, name)
}
