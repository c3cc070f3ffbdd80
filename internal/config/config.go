// Package config resolves kong flags from environment variables and a YAML file,
// and defines the value types of flags.
//
// The command line takes precedence over the environment, and the environment
// over the file. A flag's name is its key in the file, and determines its variable.
package config

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"reflect"
	"slices"
	"strings"

	"github.com/alecthomas/kong"
)

// Load reads the file that --config or KVRELAY_CONFIG names, if any, and makes
// command resolve its unset flags from the environment and that file. Call it
// from kong's BeforeResolve hook.
func Load(command *kong.Context) (File, error) {
	path := readVariable("config")
	for _, flag := range command.Flags() {
		if flag.Name == "config" {
			path = cmp.Or(command.FlagValue(flag).(string), path)
		}
	}
	var file File
	if path != "" {
		var err error
		if file, err = readFile(path, ListKeys(command.Model.Node)); err != nil {
			return nil, fmt.Errorf("--config: %w", err)
		}
	}
	command.AddResolver(kong.ResolverFunc(file.resolveFlag))
	return file, nil
}

// IsFlagSet reports whether the arguments, the environment or the file set the flag of command with this name.
func IsFlagSet(command *kong.Context, name string) bool {
	return slices.ContainsFunc(command.Path, func(element *kong.Path) bool { return element.Flag != nil && element.Flag.Name == name })
}

// ListKeys returns the sorted flag names of all commands under root, since several commands may share one file.
func ListKeys(root *kong.Node) (keys []string) {
	_ = kong.Visit(root, func(node kong.Visitable, next kong.Next) error { // Visit returns only the visitor's errors.
		if flag, ok := node.(*kong.Flag); ok && flag.Name != "help" && flag.Name != "config" {
			keys = append(keys, flag.Name)
		}
		return next(nil)
	})
	slices.Sort(keys)
	return keys
}

// ListChangedFlags returns the names of the flags whose values differ between
// two parses of the same arguments, except for those in ignoredNames.
func ListChangedFlags(previous, current *kong.Context, ignoredNames []string) (names []string) {
	currentFlags := current.Flags()
	for i, flag := range previous.Flags() {
		if !slices.Contains(ignoredNames, flag.Name) && !reflect.DeepEqual(flag.Target.Interface(), currentFlags[i].Target.Interface()) {
			names = append(names, flag.Name)
		}
	}
	return names
}

// FindOrigin returns the variable, or the path and line, that gives the flag with
// this name a non-empty value. It returns "" if there is none.
func (f File) FindOrigin(name string) string {
	if readVariable(name) != "" {
		return formatVariableName(name)
	}
	if node, ok := f[name].value.(fileNode); ok && node.ShortTag() != "!!null" && len(node.Value)+len(node.Content) > 0 {
		return f[name].origin
	}
	return ""
}

// resolveFlag returns a flag's value from the environment or the file, or nil.
func (f File) resolveFlag(_ *kong.Context, _ *kong.Path, flag *kong.Flag) (any, error) {
	flagSetting := f[flag.Name]
	// An empty variable counts as unset, except that an empty credential is an error.
	_, isSet := os.LookupEnv(formatVariableName(flag.Name))
	if value := readVariable(flag.Name); value != "" || isSet && isCredentialFlag(flag) {
		flagSetting = setting{value, formatVariableName(flag.Name)}
	}
	return flagSetting.resolveValue(flag)
}

// resolveValue returns the validated value for flag, or nil if s is unset.
func (s setting) resolveValue(flag *kong.Flag) (any, error) {
	value, err := s.getValue(flag)
	if err == nil && value != nil {
		err = validateValue(flag, value)
	}
	if _, isAnnotated := errors.AsType[annotatedError](err); isAnnotated {
		return nil, err
	}
	if err != nil {
		return nil, fmt.Errorf("%w (from %s)", err, s.origin)
	}
	return value, nil
}

// getValue returns the setting in the form that flag's decoder accepts.
func (s setting) getValue(flag *kong.Flag) (any, error) {
	node, isFromFile := s.value.(fileNode)
	if !isFromFile || isCredentialFlag(flag) || flag.Name == "models" || flag.Name == "tenants" {
		return s.value, nil // These flags read a fileNode themselves.
	}
	value, _ := readText(node.Node, true) // addMapping has validated the node.
	return expandValue(value, flag.Target.Kind() == reflect.Slice)
}

// validateValue decodes value before kong does, because kong's error would not
// name the origin of the value.
func validateValue(flag *kong.Flag, value any) error {
	if _, isList := value.([]any); isList && flag.Target.Kind() != reflect.Slice {
		return errors.New("expected one value but got a list")
	}
	scanner := kong.Scan().PushTyped(value, kong.FlagValueToken)
	target := reflect.New(flag.Target.Type()).Elem()
	if err := flag.Mapper.Decode(&kong.DecodeContext{Value: flag.Value, Scan: scanner}, target); err != nil || flag.Enum == "" {
		return err
	}
	keywords, isList := reflect.TypeAssert[StringList](target)
	if !isList {
		keywords = StringList{target.String()}
	}
	for _, keyword := range keywords {
		if !flag.EnumMap()[keyword] {
			return fmt.Errorf("must be one of %s but got %q", strings.Join(flag.EnumSlice(), ", "), keyword)
		}
	}
	return nil
}
