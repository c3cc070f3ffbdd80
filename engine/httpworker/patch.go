package httpworker

import (
	"encoding/json/jsontext"
	"maps"
	"slices"

	"kvrelay/internal/rawjson"

	"github.com/tidwall/gjson"
)

// A JSONPatch maps member names of a JSON object to new values. A nil value removes the member.
type JSONPatch map[string][]byte

// Apply returns a patched copy of a valid JSON object. The other members keep their
// order and their bytes, which a chat template may print.
func (p JSONPatch) Apply(object []byte) []byte {
	patched := append(make([]byte, 0, len(object)+384), '{')
	appendMember := func(quotedName, value string) {
		if len(patched) > 1 {
			patched = append(patched, ',')
		}
		patched = append(append(append(patched, quotedName...), ':'), value...)
	}
	for _, member := range rawjson.ParseObject(object) {
		if _, isPatched := p[member.Name]; !isPatched {
			appendMember(member.RawName, member.RawValue)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(p)) {
		if p[name] != nil {
			appendMember(`"`+name+`"`, string(p[name]))
		}
	}
	return append(patched, '}')
}

// QuoteJSON returns text as a JSON string. It replaces invalid UTF-8.
func QuoteJSON(text string) []byte {
	quoted, _ := jsontext.AppendQuote(nil, text)
	return quoted
}

// ReadCount returns a JSON number as an int that is not negative.
func ReadCount(number gjson.Result) int { return max(0, int(number.Int())) }
