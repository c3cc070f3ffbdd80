package rawjson

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
)

func generateString(rng *rand.Rand) string {
	fragments := []string{"a", "url", `\"`, `\\`, `\u0061`, `\n`, "é", "{", "]", ",", ":", " ", `\ud83d\ude00`}
	text := `"`
	for range rng.IntN(5) {
		text += fragments[rng.IntN(len(fragments))]
	}
	return text + `"`
}

func generateValue(rng *rand.Rand, kind, depth int) string {
	space := []string{"", "", " ", "\r\n\t"}[rng.IntN(4)]
	if kind > 1 || depth > 4 {
		return space + []string{generateString(rng), generateString(rng), "-1.5e+3", "0", "true", "null"}[rng.IntN(6)] + space
	}
	elements := make([]string, rng.IntN(5))
	for i := range elements {
		if elements[i] = generateValue(rng, rng.IntN(4), depth+1); kind == 0 {
			elements[i] = space + generateString(rng) + space + ":" + elements[i]
		}
	}
	return space + "{["[kind:kind+1] + strings.Join(elements, ",") + space + "}]"[kind:kind+1] + space
}

func newDecoder(json string) *jsontext.Decoder {
	return jsontext.NewDecoder(bytes.NewBufferString(json), jsontext.AllowDuplicateNames(true))
}

func decodeMembers(json string) (members []Member) {
	decoder := newDecoder(json)
	for _, _ = decoder.ReadToken(); decoder.PeekKind() == '"'; {
		rawName, _ := decoder.ReadValue()
		name, _ := jsontext.AppendUnquote(nil, rawName)
		member := Member{Name: string(name), RawName: string(rawName)}
		value, _ := decoder.ReadValue()
		member.RawValue = string(value)
		members = append(members, member)
	}
	return members
}

// decodePaths describes each member by its path and the kind of its value.
func decodePaths(json string, path []string) (descriptions []string) {
	switch jsontext.Value(json).Kind() {
	case '{':
		for _, member := range decodeMembers(json) {
			memberPath := append(slices.Clip(path), member.Name)
			descriptions = append(descriptions, fmt.Sprintf("%q %c", memberPath, member.RawValue[0]))
			descriptions = append(descriptions, decodePaths(member.RawValue, memberPath)...)
		}
	case '[':
		decoder := newDecoder(json)
		for _, _ = decoder.ReadToken(); decoder.PeekKind() != ']'; {
			element, _ := decoder.ReadValue()
			descriptions = append(descriptions, decodePaths(string(element), append(slices.Clip(path), ""))...)
		}
	default:
	}
	return descriptions
}

func TestResultsMatchTheStandardDecoder(t *testing.T) {
	rng := rand.New(rand.NewPCG(1, 2))
	for range 2000 {
		json := generateValue(rng, 0, 0)
		if actual, expected := ParseObject([]byte(json)), decodeMembers(json); !slices.Equal(actual, expected) {
			t.Fatalf("the members of %s are %q, expected %q", json, actual, expected)
		}
		var actual []string
		for path, token := range ScanMembers(json) {
			actual = append(actual, fmt.Sprintf("%q %c", path, token[0]))
		}
		if expected := decodePaths(json, nil); !slices.Equal(actual, expected) {
			t.Fatalf("the paths of %s are %q, expected %q", json, actual, expected)
		}
	}
}

func TestInvalidJSONYieldsOnlyPartsOfItself(t *testing.T) {
	rng := rand.New(rand.NewPCG(3, 4))
	for range 2000 {
		json := []byte(generateValue(rng, 0, 0))
		json[rng.IntN(len(json))] = `"\{}[],:x`[rng.IntN(9)]
		json = json[:rng.IntN(len(json)+1)]
		byteCount := 0
		for _, member := range ParseObject(json) {
			byteCount += len(member.RawName) + len(member.RawValue)
		}
		for _, token := range ScanMembers(string(json)) {
			if !bytes.Contains(json, []byte(token)) || byteCount > len(json) {
				t.Fatalf("%s has the token %q and members of %d bytes", json, token, byteCount)
			}
		}
	}
}

// The gateway forwards lone surrogates, so a guard must still read the rest of such a string.
func TestUnquoteReplacesOnlyLoneSurrogates(t *testing.T) {
	for token, expected := range map[string]string{
		`"http://a/\ud83d"`: "http://a/\uFFFD", `"\ude00http://a"`: "\uFFFDhttp://a", `"\ud83d\u003a"`: "\uFFFD:",
		`"\ud83d\\"`: "\uFFFD\\", `"\ud83d\ud83d\ude00"`: "\uFFFD\U0001F600", `"\ud83d\"a"`: "\uFFFD\"a",
	} {
		if actual := Unquote(token); actual != expected {
			t.Errorf("Unquote(%s) is %q, expected %q", token, actual, expected)
		}
	}
}
