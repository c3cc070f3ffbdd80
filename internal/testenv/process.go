package testenv

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"
)

// A Process is a server process on loopback, which is killed at test cleanup. If the test
// fails, the tail of its log is printed.
type Process struct {
	URL      string // base URL of --listen
	AdminURL string // base URL of /metrics
	// Client and Key are the HTTP client and the Bearer token for requests to the process.
	Client *http.Client
	Key    string
	// Args are the arguments for the next [Process.Start]. A later flag overrides an earlier
	// one.
	Args []string

	tb         testing.TB
	name       string
	binaryPath string
	logPath    string
	cmd        *exec.Cmd
	exited     chan struct{}
}

// StartKvrelay starts the command "serve", "gateway" or "worker" on free ports, and does
// not wait for readiness.
func StartKvrelay(tb testing.TB, command string, args ...string) *Process {
	tb.Helper()
	address := formatLoopbackAddress(FindFreePort(tb))
	adminAddress, commandLine := address, []string{command, "--listen", address}
	if command != "worker" {
		adminAddress = formatLoopbackAddress(FindFreePort(tb))
		commandLine = append(commandLine, "--admin-listen", adminAddress)
	}
	process := startProcess(tb, "kvrelay "+command+" at "+address, BuildBinary(tb), append(commandLine, args...))
	process.URL, process.AdminURL = "http://"+address, "http://"+adminAddress
	return process
}

// StartCommand starts command with additional "NAME=value" variables from environment, and
// does not wait for readiness. The caller sets URL and AdminURL.
func StartCommand(tb testing.TB, name string, environment []string, command ...string) *Process {
	tb.Helper()
	return startProcess(tb, name, FindProgram(tb, "env"), slices.Concat([]string{"HOSTNAME=" + name}, environment, command))
}

func startProcess(tb testing.TB, name, binaryPath string, args []string) *Process {
	tb.Helper()
	process := &Process{
		Args: args, Client: &http.Client{Timeout: time.Minute, Transport: &http.Transport{DisableKeepAlives: true}},
		tb: tb, name: name, binaryPath: binaryPath, logPath: filepath.Join(tb.TempDir(), "log"),
	}
	tb.Cleanup(func() {
		if process.Kill(); tb.Failed() {
			const maxLogBytes = 32 << 10
			log := process.ReadLog()
			tb.Logf("%s:\n%s", process, log[max(0, len(log)-maxLogBytes):])
		}
	})
	process.Start()
	return process
}

func (p *Process) String() string { return p.name }

// Start restarts a process that has exited, on the same ports.
func (p *Process) Start() {
	p.tb.Helper()
	logFile, err := os.OpenFile(p.logPath, os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	p.assertNoError(err)
	defer logFile.Close()
	cmd := exec.Command(p.binaryPath, p.Args...)
	cmd.Env = slices.DeleteFunc(os.Environ(), func(variable string) bool { return strings.HasPrefix(variable, "KVRELAY_") })
	cmd.Stdout, cmd.Stderr, cmd.SysProcAttr = logFile, logFile, newKillOnParentExitAttr()
	p.assertNoError(cmd.Start())
	exited := make(chan struct{})
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
}

// PID returns the id of the process that was last started.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Kill sends SIGKILL and waits for the process to exit. The process may be suspended or
// have exited already.
func (p *Process) Kill() {
	if p.cmd != nil {
		_ = p.cmd.Process.Kill()
		<-p.exited
	}
}

// Signal sends a signal such as "TERM", "HUP" or "STOP".
func (p *Process) Signal(name string) {
	p.tb.Helper()
	p.assertNoError(sendSignal(p.tb, p.PID(), name))
}

// HasExited reports whether the process has terminated.
func (p *Process) HasExited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Wait returns the exit status.
func (p *Process) Wait() int {
	p.tb.Helper()
	p.WaitUntil("the process to exit", p.HasExited)
	return p.cmd.ProcessState.ExitCode()
}

// ReadLog returns the stdout and stderr of the process, across all restarts.
func (p *Process) ReadLog() string {
	content, _ := os.ReadFile(p.logPath)
	return string(content)
}

// GetHTTPStatus returns the status code of a GET request for path, or 0 if the request
// fails.
func (p *Process) GetHTTPStatus(path string) int {
	status, _ := p.sendGet(p.URL + path)
	return status
}

// ReadMetric returns the sum of the samples that match series: a metric name with optional
// labels, such as `kvrelay_workers_healthy{role="decode"}`.
func (p *Process) ReadMetric(series string) (sum float64) {
	_, metricsText := p.sendGet(p.AdminURL + "/metrics")
	for line := range strings.Lines(metricsText) {
		if strings.HasPrefix(line, series+" ") || strings.HasPrefix(line, series+"{") {
			value, _ := strconv.ParseFloat(strings.TrimSpace(line[strings.LastIndexByte(line, ' '):]), 64)
			sum += value
		}
	}
	return sum
}

// WaitForReady blocks until /ready returns 200, and returns p.
func (p *Process) WaitForReady() *Process {
	p.tb.Helper()
	p.WaitUntil("/ready", func() bool { return p.GetHTTPStatus("/ready") == http.StatusOK })
	return p
}

// WaitForMetric blocks until [Process.ReadMetric] returns value for series.
func (p *Process) WaitForMetric(series string, value float64) {
	p.tb.Helper()
	p.WaitUntil(fmt.Sprint(series, " to be ", value), func() bool { return p.ReadMetric(series) == value })
}

// WaitForLog blocks until the log contains substring.
func (p *Process) WaitForLog(substring string) {
	p.tb.Helper()
	p.WaitUntil("the log to contain "+substring, func() bool { return strings.Contains(p.ReadLog(), substring) })
}

// WaitUntil polls isDone until it returns true. It fails the test if the process exits or
// one minute elapses first.
func (p *Process) WaitUntil(description string, isDone func() bool) {
	p.tb.Helper()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(10 * time.Millisecond) {
		if shouldAbort := p.HasExited() || time.Now().After(deadline); isDone() {
			return
		} else if shouldAbort {
			p.tb.Fatalf("%s: exited or timed out while waiting for %s", p, description)
		}
	}
}

func (p *Process) sendGet(url string) (status int, body string) {
	req, err := http.NewRequest(http.MethodGet, url, nil)
	p.assertNoError(err)
	if p.Key != "" {
		req.Header.Set("Authorization", "Bearer "+p.Key)
	}
	resp, err := p.Client.Do(req)
	if err != nil {
		return 0, ""
	}
	defer resp.Body.Close()
	content, _ := io.ReadAll(resp.Body)
	return resp.StatusCode, string(content)
}

func (p *Process) assertNoError(err error) {
	p.tb.Helper()
	if err != nil {
		p.tb.Fatalf("%s: %v", p, err)
	}
}

// sendSignal uses the shell because package syscall does not define every signal on every
// platform.
func sendSignal(tb testing.TB, pid int, name string) error {
	tb.Helper()
	return exec.Command(FindProgram(tb, "sh"), "-c", fmt.Sprintf("kill -%s %d", name, pid)).Run()
}
