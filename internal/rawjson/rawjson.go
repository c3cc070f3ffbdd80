// Package rawjson finds values in JSON that has already been validated, and copies none of it.
//
// A forwarded request is mostly text that the gateway does not read. This package skips a string with
// [strings.IndexByte], several times faster than a parser, which inspects each byte. For invalid
// JSON its results are unspecified, but it terminates and does not panic.
package rawjson

import (
	"encoding/json/jsontext"
	"iter"
	"slices"
	"strings"
	"unsafe"

	"github.com/tidwall/gjson"
)

// findToken returns the offsets of the first token of json at or after offset. Commas and colons are not tokens.
func findToken(json string, offset int) (start, end int) {
	for start = offset; start < len(json) && isSeparator(json[start]); {
		start++
	}
	if start == len(json) {
		return start, start
	}
	switch json[start] {
	case '{', '[', '}', ']':
		return start, start + 1
	case '"':
		return start, findStringEnd(json, start+1)
	}
	for end = start + 1; end < len(json) && !isSeparator(json[end]) && json[end] != ']' && json[end] != '}'; {
		end++
	}
	return start, end
}

func isSeparator(char byte) bool { return char <= ' ' || char == ',' || char == ':' }

// findStringEnd returns the offset after the closing quote of the string whose content starts at offset.
func findStringEnd(json string, offset int) int {
	for {
		length := strings.IndexByte(json[offset:], '"')
		if length < 0 {
			return len(json)
		}
		backslashCount := 0
		for backslashCount < length && json[offset+length-1-backslashCount] == '\\' {
			backslashCount++
		}
		if offset += length + 1; backslashCount%2 == 0 {
			return offset
		}
	}
}

// ScanTokens yields the text of each bracket, brace, member name and scalar of json. Strings keep their quotes.
func ScanTokens(json string) iter.Seq[string] {
	return func(yield func(string) bool) {
		for start, end := findToken(json, 0); start < end && yield(json[start:end]); {
			start, end = findToken(json, end)
		}
	}
}

// Unquote returns the value of a string token.
func Unquote(token string) string {
	if len(token) >= len(`""`) && strings.IndexByte(token, '\\') < 0 {
		return token[1 : len(token)-1]
	}
	text, _ := jsontext.AppendUnquote(make([]byte, 0, len(token)), token) // It replaces a lone surrogate.
	return unsafe.String(unsafe.SliceData(text), len(text))
}

// ScanMembers yields the first token of each member's value, at any depth of json. path has the name of
// the current member in each enclosing object, and "" for each enclosing array. It is reused.
func ScanMembers(json string) iter.Seq2[[]string, string] {
	return func(yield func(path []string, token string) bool) {
		path, isObject, hasName := make([]string, 0, 8), make([]bool, 0, 8), false
		for token := range ScanTokens(json) {
			depth := len(path)
			switch {
			case token == "}" || token == "]":
				path, isObject, hasName = path[:max(0, depth-1)], isObject[:max(0, depth-1)], false
				continue
			case hasName:
				if hasName = false; !yield(path, token) {
					return
				}
			case depth > 0 && isObject[depth-1]:
				path[depth-1], hasName = Unquote(token), true
				continue
			}
			if token == "{" || token == "[" {
				path, isObject = append(path, ""), append(isObject, token == "{")
			}
		}
	}
}

// A Member is a member of an object.
type Member struct {
	Name              string
	RawName, RawValue string // JSON
}

// An Object is the members of an object, in order.
type Object []Member

// ParseObject returns the members of json, or none if it is not an object. They refer to json, which must not change afterwards.
func ParseObject(json []byte) Object { return slices.AppendSeq(make(Object, 0, 8), scanObject(json)) }

// GetMember returns one member's value, as [Object.Get] does. Its memory does not grow with the number of members.
func GetMember(json []byte, name string) gjson.Result {
	for member := range scanObject(json) {
		if member.Name == name {
			return gjson.Parse(member.RawValue)
		}
	}
	return gjson.Result{}
}

func scanObject(json []byte) iter.Seq[Member] {
	return func(yield func(Member) bool) {
		text := unsafe.String(unsafe.SliceData(json), len(json))
		start, end := findToken(text, 0)
		if text[start:end] != "{" {
			return
		}
		for start, end = findToken(text, end); start < end && text[start] == '"'; start, end = findToken(text, end) {
			rawName := text[start:end]
			if start, end = findValue(text, end); !yield(Member{Name: Unquote(rawName), RawName: rawName, RawValue: text[start:end]}) {
				return
			}
		}
	}
}

// findValue is findToken for a whole value.
func findValue(json string, offset int) (start, end int) {
	start, end = findToken(json, offset)
	for depth, tokenStart := 0, start; tokenStart < end; tokenStart, end = findToken(json, end) {
		switch json[tokenStart] {
		case '{', '[':
			depth++
		case '}', ']':
			depth--
		}
		if depth <= 0 {
			break
		}
	}
	return start, end
}

// GetRaw returns the JSON of the member name, or "" if there is none.
func (o Object) GetRaw(name string) string {
	for i := range o {
		if o[i].Name == name {
			return o[i].RawValue
		}
	}
	return ""
}

// Get returns the value of the member name.
func (o Object) Get(name string) gjson.Result { return gjson.Parse(o.GetRaw(name)) }
