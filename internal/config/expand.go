package config

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strings"

	"github.com/alecthomas/kong"
)

// referencePattern matches the escape "$${", a reference "${NAME}", or else a
// malformed reference. Any other "$" is literal text.
var referencePattern = regexp.MustCompile(`\$\$\{|\$\{([A-Za-z_]\w*\})?`)

// expandVariables replaces each ${NAME} in text by that environment variable,
// in one pass. An unset or empty variable is an error, because for a setting
// such as tls-cert an empty value would disable a security feature.
func expandVariables(text string) (string, error) {
	var firstErr error
	expanded := referencePattern.ReplaceAllStringFunc(text, func(match string) string {
		value, err := resolveReference(match)
		if firstErr == nil {
			firstErr = err
		}
		return value
	})
	return expanded, firstErr
}

// resolveReference returns the replacement for a match of [referencePattern].
func resolveReference(match string) (string, error) {
	switch match {
	case "$${":
		return "${", nil
	case "${":
		return "", errors.New(`"${" must start a reference of the form ${NAME}, with no default value; write "$${" for the literal text`)
	}
	name := strings.Trim(match, "${}")
	value, isSet := os.LookupEnv(name)
	if !isSet {
		return "", fmt.Errorf("the environment variable %s is not set", name)
	}
	if value = strings.TrimSpace(value); value == "" {
		return "", fmt.Errorf("the environment variable %s is empty", name)
	}
	return value, nil
}

// expandValue applies [expandVariables] to a result of [readText]. If isListFlag,
// a scalar is split at its commas first, so that a variable's value is never split.
func expandValue(value any, isListFlag bool) (any, error) {
	var items []any
	switch value := value.(type) {
	case nil:
		return nil, nil
	case []any:
		items = value
	case string:
		if !isListFlag || !strings.Contains(value, "${") {
			return expandVariables(value)
		}
		for _, item := range kong.SplitEscaped(value, ',') {
			items = append(items, strings.TrimSpace(item))
		}
	}
	expanded := make([]any, len(items))
	for i, item := range items {
		var err error
		if expanded[i], err = expandVariables(item.(string)); err != nil {
			return nil, err
		}
	}
	return expanded, nil
}
