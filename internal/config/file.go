package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
	"go.yaml.in/yaml/v4"
)

// A File maps the keys of a config file, which are flag names, to their settings.
type File map[string]setting

// A setting holds a value as text, so that a key such as 0123 or 1e5 is not parsed
// as a number. Its variable references are expanded only when a flag reads it, so
// a command does not need the variables that only another command's keys refer to.
type setting struct {
	value  any    // a string from the environment, a [fileNode], or nil if unset
	origin string // the variable name, or the path and line, for error messages
}

// A fileNode is the value of a key in the config file at path.
type fileNode struct {
	path string
	*yaml.Node
}

// readFile parses every YAML document at path, and rejects a key that is not in keys.
func readFile(path string, keys []string) (File, error) {
	data, err := os.ReadFile(kong.ExpandPath(path))
	if err != nil {
		return nil, err
	}
	var documents []yaml.Node
	if err := yaml.Load(data, &documents, yaml.WithAllDocuments()); err != nil {
		if syntaxErr, ok := errors.AsType[*yaml.LoadError](err); ok && syntaxErr.Mark.Line > 0 {
			// The parser's message may quote a secret.
			line := cmp.Or(syntaxErr.ContextMark.Line, syntaxErr.Mark.Line)
			return nil, fmt.Errorf("%s is not valid YAML from line %d; indent with spaces, and put quotes around a value with punctuation, such as ${NAME} inside [ ] or { }", path, line)
		}
		return nil, fmt.Errorf("%s is not valid YAML: %w", path, err)
	}
	file := File{}
	for _, document := range documents {
		for _, mapping := range document.Content {
			if err := file.addMapping(path, mapping, keys, "the flags that --help lists, without the leading dashes"); err != nil {
				return nil, err
			}
		}
	}
	return file, nil
}

// addMapping adds the entries of mapping to f. The error for a key that is not
// in keys lists the valid keys as keysDescription.
func (f File) addMapping(path string, mapping *yaml.Node, keys []string, keysDescription string) error {
	if mapping.Kind != yaml.MappingNode && mapping.ShortTag() != "!!null" {
		return fmt.Errorf(`%s line %d: write one "flag: value" a line, with a space after the colon`, path, mapping.Line)
	}
	for i := 0; i < len(mapping.Content); i += 2 {
		key, node := mapping.Content[i], resolveAlias(mapping.Content[i+1])
		name := strings.ReplaceAll(key.Value, "_", "-")
		origin := fmt.Sprintf("%s line %d", path, key.Line)
		if !slices.Contains(keys, name) {
			if mapping.Style&yaml.FlowStyle != 0 && node.ShortTag() == "!!null" {
				// It may be the part of a secret that follows a comma.
				return fmt.Errorf("%s: an unknown key has no value; put quotes around a value that contains a comma", origin)
			}
			return fmt.Errorf("%s: unknown key %q; the keys are %s", origin, key.Value, keysDescription)
		}
		if _, isDuplicate := f[name]; isDuplicate {
			return fmt.Errorf("%s: %s is set twice; keep one, or give several values as a list", origin, name)
		}
		if _, ok := readText(node, true); !ok && name != "models" && name != "tenants" {
			return fmt.Errorf("%s: %s takes a value or a list of values, with no keys below it; put quotes around a value with punctuation", origin, name)
		}
		f[name] = setting{fileNode{path, node}, origin}
	}
	return nil
}

// resolveAlias returns the node that node refers to, or node if it is not an alias.
func resolveAlias(node *yaml.Node) *yaml.Node { return cmp.Or(node.Alias, node) }

// readText returns node as a string, as a []any of strings if allowList is set, or as nil for a null.
func readText(node *yaml.Node, allowList bool) (value any, ok bool) {
	node = resolveAlias(node)
	switch {
	case node.Style&yaml.TaggedStyle != 0:
		return nil, false // A key such as !abc parses as a tag on an empty value.
	case node.ShortTag() == "!!null":
		return nil, node.Anchor == "" // A key such as &abc parses as an anchor.
	case node.Kind == yaml.ScalarNode:
		return strings.TrimSpace(node.Value), true
	case node.Kind == yaml.SequenceNode && allowList:
		items := []any{}
		for _, item := range node.Content {
			if value, ok = readText(item, false); !ok {
				return nil, false
			}
			if value != nil {
				items = append(items, value)
			}
		}
		return items, true
	}
	return nil, false
}
