package config

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// A Scope records where the flags of a command, or the keys of a [ModelItem], are set.
type Scope struct {
	command    *kong.Context
	origins    map[string]string // a variable, or a path and line, by flag name
	itemOrigin string            // the path and line of an item; empty for a command
}

// NewScope returns the scope of command, which was parsed with f.
func (f File) NewScope(command *kong.Context) Scope {
	scope := Scope{command: command, origins: map[string]string{}}
	for _, element := range command.Path {
		if element.Flag != nil && element.Resolved {
			if origin := f.FindOrigin(element.Flag.Name); origin != "" {
				scope.origins[element.Flag.Name] = origin
			}
		}
	}
	return scope
}

// ListSetFlags returns those of names that are set in s. A key of an item counts even if it has no value.
func (s Scope) ListSetFlags(names ...string) []string {
	return slices.DeleteFunc(slices.Clone(names), func(name string) bool { return s.origins[name] == "" && !IsFlagSet(s.command, name) })
}

// ListChangedFlags returns the names of the flags whose values differ in current.
func (s Scope) ListChangedFlags(current Scope) []string {
	return ListChangedFlags(s.command, current.command, nil)
}

// An annotatedError already names the origin of the setting at fault.
type annotatedError struct{ error }

func (e annotatedError) Unwrap() error { return e.error }

var flagReferencePattern = regexp.MustCompile(`--([a-z]+(?:-[a-z]+)*)`)

// AnnotateError appends the origin of each flag that err refers to as --NAME, or else that of the
// item or of the flags in defaultNames. It returns nil, and an error that is already annotated, unchanged.
func (s Scope) AnnotateError(err error, defaultNames ...string) error {
	if _, isAnnotated := errors.AsType[annotatedError](err); err == nil || isAnnotated {
		return err
	}
	var names []string
	for _, match := range flagReferencePattern.FindAllStringSubmatch(err.Error(), -1) {
		names = append(names, match[1])
	}
	notes := s.describeOrigins(names)
	switch {
	case notes == nil && s.itemOrigin != "":
		notes = []string{"the item is at " + s.itemOrigin}
	case notes == nil:
		notes = s.describeOrigins(defaultNames)
	}
	if notes != nil {
		err = fmt.Errorf("%w (%s)", err, strings.Join(notes, ", "))
	}
	return annotatedError{err}
}

func (s Scope) describeOrigins(names []string) (notes []string) {
	for _, name := range names {
		if note := name + " is from " + s.origins[name]; s.origins[name] != "" && !slices.Contains(notes, note) {
			notes = append(notes, note)
		}
	}
	return notes
}
