package redisclient

import (
	"fmt"
	"strings"
)

// A setupError is a connection failure caused by configuration, which a retry cannot fix.
type setupError string

func (e setupError) Error() string { return string(e) }

const defaultFlagName = "--store"

// A flagName is an [Options.FlagName].
type flagName string

// newSetupError formats an error, with n in place of each defaultFlagName in format.
func (n flagName) newSetupError(format string, args ...any) error {
	return setupError(fmt.Sprintf(strings.ReplaceAll(format, defaultFlagName, string(n)), args...))
}
