package main

import (
	"context"
	"os/exec"
	"strings"
	"testing"

	"github.com/alecthomas/kong"

	"kvrelay/internal/testenv"
)

// runInProcess runs a command line in this process.
func runInProcess(ctx context.Context, args ...string) (status int, stdout, stderr string) {
	var stdoutBuffer, stderrBuffer strings.Builder
	status = runCommand(ctx, args, &stdoutBuffer, &stderrBuffer)
	return status, stdoutBuffer.String(), stderrBuffer.String()
}

func TestErrorOutputIsOneLineWithoutUsage(t *testing.T) {
	for args, expected := range map[string]string{
		"helth":                   `did you mean "health"`,
		"health --redy":           `did you mean "--ready"`,
		"serve --port 8000":       "unknown flag --port (see kvrelay serve --help)",
		"kv stats redis://a":      "(see kvrelay kv stats --help)",
		"serve --threads=-1":      `--threads: expected a whole number of 0 or more, such as 1000, but got "-1"`,
		"health --log-level loud": "--log-level must be one of",
		"health --listen nowhere": "HOST:PORT",
		"health --config no\nne":  "--config",
	} {
		status, stdout, stderr := runInProcess(t.Context(), strings.Split(args, " ")...)
		if status != 1 || stdout != "" || !strings.HasPrefix(stderr, "kvrelay: ") || strings.Count(stderr, "\n") != 1 || !strings.Contains(stderr, expected) {
			t.Errorf("%s: status %d, stdout %q, stderr %q", args, status, stdout, stderr)
		}
	}
}

func TestCancelledCommandReportsInterruption(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	if status, _, stderr := runInProcess(ctx, "health"); status != 1 || stderr != "kvrelay: interrupted\n" {
		t.Errorf("status %d, stderr %q", status, stderr)
	}
}

func TestHelpGroupsTuningFlags(t *testing.T) {
	var output strings.Builder
	_, _ = parseArgs(&cli{}, []string{"serve", "--help"}, kong.Writers(&output, &output), kong.Exit(func(int) {}))
	generalSection, tuningSection, _ := strings.Cut(output.String(), "Tuning flags:")
	if !strings.Contains(generalSection, "--listen") || strings.Contains(generalSection, "--max-seqs") || !strings.Contains(tuningSection, "--max-seqs") {
		t.Errorf("help:\n%s", &output)
	}
}

func TestHelpAndVersionAliases(t *testing.T) {
	for args, expected := range map[string]string{
		"": "Commands:", "help": "Commands:", "help kv purge": "--yes", "version": "\nkernels ", "--version": "\nkernels ",
	} {
		output, err := exec.CommandContext(t.Context(), testenv.BuildBinary(t), strings.Fields(args)...).Output()
		if err != nil || !strings.Contains(string(output), expected) {
			t.Errorf("%q: error %v, output %q, expected it to contain %q", args, err, output, expected)
		}
	}
}
