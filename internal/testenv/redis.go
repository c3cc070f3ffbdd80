package testenv

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
)

// A RedisServer is a redis-server process on loopback, which is killed at test cleanup.
type RedisServer struct {
	Addr   string        // host:port
	URL    string        // redis://host:port
	Client *redis.Client // logs in as the default user, with no password

	tb        testing.TB
	directory string
	config    string
	process   *os.Process
	exited    chan struct{}
}

// StartRedis starts a server with persistence disabled. Each element of config is a line of
// redis.conf, such as "maxmemory 8mb".
func StartRedis(tb testing.TB, config ...string) *RedisServer {
	tb.Helper()
	return startRedis(tb, append([]string{`save ""`, "repl-diskless-sync-delay 0"}, config...))
}

func startRedis(tb testing.TB, config []string) *RedisServer {
	tb.Helper()
	FindProgram(tb, "redis-server")
	logging.Disable()
	port := FindFreePort(tb)
	server := &RedisServer{Addr: formatLoopbackAddress(port), tb: tb, directory: tb.TempDir()}
	server.URL = "redis://" + server.Addr
	server.config = fmt.Sprintf("bind 127.0.0.1\nport %d\nlogfile log\n%s\n", port, strings.Join(config, "\n"))
	server.Client = redis.NewClient(&redis.Options{Addr: server.Addr, DialerRetries: 1, PoolSize: 1000})
	tb.Cleanup(func() {
		_ = server.Client.Close()
		server.Stop()
	})
	server.Start()
	return server
}

// Start restarts a stopped server on the same port, with no keys.
func (s *RedisServer) Start() {
	s.tb.Helper()
	configPath, logPath := filepath.Join(s.directory, "redis.conf"), filepath.Join(s.directory, "log")
	_ = os.Remove(filepath.Join(s.directory, "dump.rdb")) // created by replication
	s.assertNoError(os.WriteFile(configPath, []byte(s.config), 0o600))
	s.assertNoError(os.WriteFile(logPath, nil, 0o600))

	cmd := exec.Command("redis-server", configPath)
	if strings.Contains(s.config, "\nsentinel ") {
		cmd.Args = append(cmd.Args, "--sentinel")
	}
	var stderr bytes.Buffer
	cmd.Dir, cmd.Stderr, cmd.SysProcAttr = s.directory, &stderr, newKillOnParentExitAttr()
	s.assertNoError(cmd.Start())
	exited := make(chan struct{})
	s.process, s.exited = cmd.Process, exited
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()

	// Poll the log, not the port, which another process could have bound.
	s.waitUntil("redis-server to start", func() bool {
		logContent, _ := os.ReadFile(logPath)
		select {
		case <-exited:
			s.tb.Fatalf("redis-server exited:\n%s%s", &stderr, logContent)
		default:
		}
		return bytes.Contains(logContent, []byte("Ready to accept")) || bytes.Contains(logContent, []byte("+monitor"))
	})
}

// Stop kills the server to simulate a crash. The server may already be stopped or
// suspended.
func (s *RedisServer) Stop() {
	if s.process != nil {
		_ = s.process.Kill()
		<-s.exited
	}
}

// Suspend sends SIGSTOP: connections are accepted, but commands get no reply.
func (s *RedisServer) Suspend() { s.assertNoError(sendSignal(s.tb, s.process.Pid, "STOP")) }

// Resume sends SIGCONT to a suspended server.
func (s *RedisServer) Resume() { s.assertNoError(sendSignal(s.tb, s.process.Pid, "CONT")) }

func (s *RedisServer) getPort() string {
	_, port, _ := net.SplitHostPort(s.Addr)
	return port
}

// replyContains reports whether command succeeds with a reply that contains substring.
func (s *RedisServer) replyContains(substring string, command ...any) bool {
	reply, err := s.Client.Do(s.tb.Context(), command...).Result()
	return err == nil && strings.Contains(fmt.Sprint(reply), substring)
}

func (s *RedisServer) runCommand(command ...any) {
	s.tb.Helper()
	s.assertNoError(s.Client.Do(s.tb.Context(), command...).Err())
}

func (s *RedisServer) assertNoError(err error) {
	s.tb.Helper()
	if err != nil {
		s.tb.Fatalf("redis-server at %s: %v", s.Addr, err)
	}
}

func (s *RedisServer) waitUntil(description string, isDone func() bool) {
	s.tb.Helper()
	for deadline := time.Now().Add(time.Minute); !isDone(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			log, _ := os.ReadFile(filepath.Join(s.directory, "log"))
			s.tb.Fatalf("timed out waiting for %s at %s:\n%s", description, s.Addr, log)
		}
	}
}
