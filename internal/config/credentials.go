package config

import (
	"encoding/json/v2"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v4"
)

// No error in this file quotes a value, since any part of one may be secret.

// minSeparatedKeyLength is the minimum length of each key of a comma-separated
// list. A shorter item may be a fragment of one key that contains a comma, and
// must not become a valid key.
const minSeparatedKeyLength = 16

var (
	errEmptyKey = errors.New("the key is empty; give a key, or remove the setting")
	errNullKey  = errors.New("the key is missing or empty; give a key, in quotes if it starts with #, or remove the setting")

	quotedPattern = regexp.MustCompile(`^["'‘“].*["'’”]$`)
	// placeholderPattern matches a variable reference that nothing expanded, and
	// what jq, JavaScript and Python print for a missing value. ${NAME} and $(NAME) also
	// match inside a key, as in sk-${SECRET}; the other forms may occur in a random key.
	placeholderPattern = regexp.MustCompile(`^(\$[A-Za-z_]\w*|\$\{.*\}|\$\(.*\)|\{\{.*\}\}|%[A-Za-z_]\w*%|null|undefined|None)$` +
		`|\$\{[A-Za-z_]\w*\}|\$\([A-Za-z_]\w*\)`)
)

// A Credential is a flag that holds one Bearer token. It is never split, and is
// empty only if the flag is not set.
type Credential string

// Decode implements [kong.MapperValue].
func (c *Credential) Decode(ctx *kong.DecodeContext) error {
	value, err := popSecretValue(ctx.Scan)
	if err != nil {
		return err
	}
	var key string
	switch value := value.(type) {
	case fileNode:
		key, err = readKey(value.Node)
	case string:
		key, err = parseKey(value)
	}
	*c = Credential(key)
	return err
}

// A KeyList is a repeatable flag that holds Bearer tokens. It is empty only if
// the flag is not set.
type KeyList []string

// Decode implements [kong.MapperValue].
func (l *KeyList) Decode(ctx *kong.DecodeContext) error {
	value, err := popSecretValue(ctx.Scan)
	if err != nil {
		return err
	}
	var keys KeyList
	switch value := value.(type) {
	case fileNode:
		keys, err = readKeyList(value.Node)
	case string:
		keys, err = parseKeyList(value)
	}
	*l = append(*l, keys...)
	return err
}

func isCredentialFlag(flag *kong.Flag) bool {
	switch flag.Target.Interface().(type) {
	case Credential, KeyList:
		return true
	}
	return false
}

// popSecretValue returns a flag's value. It reports the two errors for which
// kong's message would quote the argument.
func popSecretValue(scanner *kong.Scanner) (any, error) {
	token := scanner.Pop()
	if !token.IsValue() {
		return nil, errors.New(`expected a key; join one that starts with "-" to the flag with "="`)
	}
	if scanner.Peek().IsValue() {
		return nil, errors.New("expected one value but got several arguments")
	}
	return token.Value, nil
}

// parseKey returns text without the whitespace around it, if that can be sent in
// an Authorization header and is not the result of a quoting error.
func parseKey(text string) (string, error) {
	key := strings.TrimSpace(text)
	switch {
	case key == "":
		return "", errEmptyKey
	case strings.ContainsAny(key, "\r\n"):
		return "", errors.New("the key contains a line break, which an HTTP header cannot carry")
	case strings.ContainsFunc(key, unicode.IsSpace):
		return "", errors.New("the key contains whitespace, which a Bearer token cannot; give the key alone, with no prefix, comment or second key")
	case strings.ContainsFunc(key, func(r rune) bool { return r == utf8.RuneError || !unicode.IsGraphic(r) }):
		return "", errors.New("the key contains a control character, an invisible character or invalid UTF-8")
	case quotedPattern.MatchString(key):
		return "", errors.New("the key is enclosed in quotes, which an env file may have kept; remove them")
	case placeholderPattern.MatchString(key):
		return "", errors.New("the key is an unexpanded variable or a placeholder; only ${NAME}, with braces, in the --config file is expanded")
	}
	return key, nil
}

// parseKeyList reads the value of a flag or a variable: one key, keys separated
// by commas, or a JSON array of keys.
func parseKeyList(text string) (KeyList, error) {
	const hint = `write a JSON array, such as ["first","second"] for two keys or ["with,comma"] for one`
	text = strings.TrimSpace(text)
	if strings.HasPrefix(text, "[") && strings.HasSuffix(text, "]") {
		var items []string
		if json.Unmarshal([]byte(text), &items) != nil {
			return nil, errors.New("the value is in brackets but is not an array of strings; " + hint)
		}
		return collectKeys(items, parseKey)
	}
	if quotedPattern.MatchString(text) {
		return collectKeys([]string{text}, parseKey) // Splitting would separate the quotes.
	}
	keys, err := collectKeys(kong.SplitEscaped(text, ','), parseKey)
	hasSeparator := strings.Count(text, ",") > strings.Count(text, `\,`)
	if hasSeparator && slices.ContainsFunc(keys, func(key string) bool { return len(key) < minSeparatedKeyLength }) {
		return nil, fmt.Errorf("a comma separates keys only if each has at least %d characters; %s", minSeparatedKeyLength, hint)
	}
	return keys, err
}

// readKey reads a scalar of the config file as one key.
func readKey(node *yaml.Node) (string, error) {
	value, ok := readText(node, false)
	if !ok {
		return "", errors.New("expected one value but got a list")
	}
	if value == nil {
		return "", errNullKey
	}
	text, err := expandVariables(value.(string))
	if err != nil {
		return "", err
	}
	return parseKey(text)
}

// readKeyList reads a list or a scalar of the config file. A scalar is one key.
func readKeyList(node *yaml.Node) (KeyList, error) {
	if node = resolveAlias(node); node.Kind == yaml.SequenceNode {
		return collectKeys(node.Content, readKey)
	}
	isQuoted := node.Style&(yaml.SingleQuotedStyle|yaml.DoubleQuotedStyle) != 0
	if strings.Contains(node.Value, ",") && (!isQuoted || strings.Contains(node.Value, "${")) {
		return nil, errors.New(`the comma is ambiguous; write a list, such as ["first", "second"] for two keys or ["with,comma"] for one`)
	}
	return collectKeys([]*yaml.Node{node}, readKey)
}

// collectKeys applies readItem to each of items, of which there must be at least one.
func collectKeys[T any](items []T, readItem func(T) (string, error)) (KeyList, error) {
	if len(items) == 0 {
		return nil, errEmptyKey
	}
	keys := make(KeyList, len(items))
	for i, item := range items {
		var err error
		if keys[i], err = readItem(item); err != nil {
			if len(items) > 1 {
				err = fmt.Errorf("item %d: %w", i+1, err)
			}
			return nil, err
		}
	}
	return keys, nil
}
