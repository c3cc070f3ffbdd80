package chaos

import (
	"debug/buildinfo"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

// The archives and the image get their THIRD-PARTY.txt from .ci/licences.
func TestLicencesCoverEveryModuleInTheBinary(t *testing.T) {
	t.Parallel()
	info, err := buildinfo.ReadFile(testenv.BuildBinary(t))
	assertNoError(t, err)
	expected := []string{"Go", "uPlot"}
	for _, module := range info.Deps {
		expected = append(expected, module.Path)
	}

	cmd := exec.CommandContext(t.Context(), testenv.FindProgram(t, "bash"), filepath.Join(repositoryRoot, ".ci", "licences"))
	cmd.Stderr = t.Output()
	actual, err := cmd.Output()
	assertNoError(t, err)
	for _, component := range expected {
		if !strings.Contains(string(actual), "\n==== "+component+": ") {
			t.Errorf(".ci/licences printed no licence for %s", component)
		}
	}
}
