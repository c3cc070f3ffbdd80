package main

import (
	"cmp"
	"fmt"
	"runtime"
	"runtime/debug"

	"github.com/alecthomas/kong"

	"kvrelay/engine/native/kernel"
)

// release is the version of a release build. .ci/release sets it with a linker flag.
var release string

type versionCmd struct{}

func (versionCmd) Run(command *kong.Context) error {
	version, commit := "unknown", "unknown"
	if buildInfo, ok := debug.ReadBuildInfo(); ok {
		version = buildInfo.Main.Version
		for _, setting := range buildInfo.Settings {
			if setting.Key == "vcs.revision" {
				commit = setting.Value
			}
		}
	}
	_, err := fmt.Fprintf(command.Stdout, "kvrelay %s\ncommit  %s\ngo      %s %s/%s\nkernels %s\n",
		cmp.Or(release, version), commit, runtime.Version(), runtime.GOOS, runtime.GOARCH, kernel.ListAvailable()[0])
	return err
}
