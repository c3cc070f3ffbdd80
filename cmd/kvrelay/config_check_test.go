package main

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"kvrelay/internal/testenv"
)

func TestConfigCheckAndStartReportTheSameFault(t *testing.T) {
	model, badDefaultsModel := testenv.CreateTinyModel(t, "llama"), testenv.CreateTinyModel(t, "llama")
	writeFile(t, filepath.Join(badDefaultsModel, "generation_config.json"), `{"temperature": -1}`)
	certFile, _ := testenv.CreateCertificate(t)
	replacer := strings.NewReplacer("BAD_DEFAULTS", badDefaultsModel, "MODEL", model, "CERT", certFile, "ABSENT", filepath.Join(t.TempDir(), "absent"))
	for _, testCase := range []struct {
		commands, content string
		expectedText      string
		expectedLine      int
	}{
		{"serve gateway worker", "log-level: info\nlisten-address: 1", `unknown key "listen-address"`, 2},
		{"serve gateway worker", "request-timeout: 30s", `"request-timeout" is a key of kvrelay bench`, 1},
		{"serve gateway worker", "log-level: info\nconcurrency: 8", `"concurrency" is a key of kvrelay bench`, 2},
		{"serve gateway worker", "log-level: loud", "--log-level", 1},
		{"serve gateway worker", "listen: 0.0.0.0:0", "not loopback", 1},
		{"serve gateway worker", "listen: a:b", "--listen", 1},
		{"serve gateway worker", "tls-cert: CERT", "--tls-key", 1},
		{"serve gateway worker", "drain-timeout: -1s", "--drain-timeout", 1},
		{"serve gateway worker", "store: redis://:s3cret@host:99999", "--store", 1},
		{"serve gateway worker", "store: :s3cret@host", "--store", 1},
		{"serve gateway worker", "store: redis://host\nstore-password-file: ABSENT", "--store-password-file", 2},
		{"serve gateway worker", "worker-secret: Bearer s3cret", "--worker-secret", 1},
		{"serve gateway worker", "worker-secret: ${TEST_UNSET}", "TEST_UNSET", 1},
		{"serve gateway worker", "model: ABSENT", "no such directory", 1},
		{"serve gateway", "listen: 127.0.0.1:8001\nadmin-listen: 8001", "--admin-listen", 2},
		{"serve gateway", "worker-ca: ABSENT", "--worker-ca", 1},
		{"serve gateway", "stall-timeout: 1ms", "--stall-timeout", 1},
		{"serve gateway", "allowed-origin: example.com", "--allowed-origin", 1},
		{"serve gateway", "otlp-endpoint: http://user:s3cret@host", "--otlp-endpoint", 1},
		{"serve gateway", "response-store: redis://user@host", "--response-store", 1},
		{"serve gateway", "response-ttl: 0s", "--response-ttl", 1},
		{"serve gateway", "tenants:\n- name: a\n  api-key: s3cret\n  weight: 0", "weight", 2},
		{"serve gateway", "model: BAD_DEFAULTS", "temperature", 1},
		{"serve gateway", "models:\n- model: m\n  worker: http://user:s3cret@host", "--worker", 3},
		{"serve gateway", "models:\n- model: m\n  worker: host\n  engine: tgi", "--engine", 4},
		{"serve gateway", "models:\n- model: m\n  worker: host\n  lora: a", "--lora", 4},
		{"serve gateway", "models:\n- model: m\n  worker: host\n  quantize: int8", "--quantize", 4},
		{"serve gateway", "models:\n- model: m\n  worker:", "no workers", 3},
		{"serve gateway", "models:\n- {model: m, worker: a}\n- {model: m, worker: b}", "served twice", 3},
		{"serve gateway", "models:\n- model: m\n  worker: host\n  engine: vllm\n  mode: passthrough\n  max-model-len: 9", "--max-model-len", 6},
		{"serve worker", "threads: 9999", "--threads", 1},
		{"serve worker", "kernel: sse", "--kernel", 1},
		{"serve worker", "quantize: int3", "--quantize", 1},
		{"serve worker", "block-size: 10", "--block-size", 1},
		{"serve worker", "max-model-len: 99999", "--max-model-len", 1},
		{"serve worker", "draft-model: ABSENT", "--draft-model", 1},
		{"serve worker", "store: redis://host\nstore-ttl: 1ms", "--store-ttl", 2},
		{"serve", "models:\n- model: MODEL\n  served-model-name: m\n  max-seqs: 0", "--max-seqs", 4},
		{"serve", "models:\n- model: m\n  engine: vllm", "--engine vllm cannot run in this process", 3},
		{"gateway", "models:\n- model: m", "no workers", 2},
		{"worker", "role: prefill", "--role", 1},
	} {
		content := testCase.content + "\n"
		for _, line := range []string{"model: MODEL", "worker: 127.0.0.1:1", "listen: 0", "admin-listen: 0"} {
			if key, _, _ := strings.Cut(line, " "); !strings.Contains("\n"+content, "\n"+key) {
				content += line + "\n"
			}
		}
		path := writeTempFile(t, replacer.Replace(content))
		for command := range strings.FieldsSeq(testCase.commands) {
			getError := func(args ...string) string {
				status, stdout, stderr := runInProcess(t.Context(), append(args, command, "--config", path)...)
				_, message, _ := strings.Cut(stderr, "kvrelay: ")
				if status != 1 || stdout != "" || strings.Contains(stderr, "s3cret") {
					t.Fatalf("%s %s with %q: status %d, stdout %q, stderr %q", args, command, testCase.content, status, stdout, stderr)
				}
				return message
			}
			checkError := getError("config", "check")
			if !strings.Contains(checkError, testCase.expectedText) || !strings.Contains(checkError, fmt.Sprint(" line ", testCase.expectedLine)) {
				t.Errorf("%s with %q: %q lacks %q or line %d", command, testCase.content, checkError, testCase.expectedText, testCase.expectedLine)
			}
			if startError := getError(); checkError != "the settings are invalid for "+command+": "+startError {
				t.Errorf("%s with %q: the check reports %q, and the start %q", command, testCase.content, checkError, startError)
			}
		}
	}
}

func TestConfigCheckUsesNoNetworkAndInfersTheCommand(t *testing.T) {
	t.Setenv("HF_HUB_CACHE", t.TempDir())
	// This listener is the hub, the workers, the store and the collector, and it occupies the address to listen on.
	listener, err := net.ListenTCP("tcp", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	if err != nil {
		t.Fatal(err)
	}
	address := listener.Addr().String()
	t.Setenv("HF_ENDPOINT", "http://"+address)
	httpServer := &http.Server{ReadHeaderTimeout: 1, ConnState: func(_ net.Conn, state http.ConnState) {
		if state == http.StateNew {
			t.Error("the check opened a connection")
		}
	}}
	go func() { _ = httpServer.Serve(listener) }()
	defer httpServer.Close()

	replacer := strings.NewReplacer("ADDRESS", address, "MODEL", testenv.CreateTinyModel(t, "llama"))
	const sharedKeys = "listen: ADDRESS\nstore: redis://:s3cret@ADDRESS\notlp-endpoint: ADDRESS\n"
	for content, expected := range map[string]string{
		"model: acme/m":                      "serve.\n  acme/m: in this process (not downloaded, so its files are not checked)\n",
		"model: MODEL\nserved-model-name: m": "serve.\n  m: in this process\n",
		"worker-secret: s3cret":              "worker.",
		"role: decode":                       "worker.",
		"worker: ADDRESS\nrole: both":        "gateway. worker.",
		"model: MODEL\nserved-model-name: m\nengine: vllm\nworker: ADDRESS":       "gateway.\n  m: on vllm workers\n",
		"models: [{model: m, engine: openai, worker: 'ADDRESS'}]":                 "gateway.\n  m: on openai workers\n",
		"models: [{model: a, worker: 'ADDRESS'}, {model: b, max-model-len: 512}]": "serve.\n  a: on native workers (not downloaded",
	} {
		status, stdout, stderr := runInProcess(t.Context(), "config", "check", "--config", writeTempFile(t, replacer.Replace(sharedKeys+content)))
		actualCommands := strings.Join(regexp.MustCompile(`(?m)\w+\.$`).FindAllString(stdout, -1), " ")
		expectedCommands, expectedModels, _ := strings.Cut(expected, "\n")
		if status != 0 || actualCommands != expectedCommands || !strings.Contains(stdout, expectedModels) || strings.Contains(stdout+stderr, "s3cret") {
			t.Errorf("%q: status %d, stdout %q, stderr %q, expected %q", content, status, stdout, stderr, expected)
		}
	}
	if entries, _ := os.ReadDir(os.Getenv("HF_HUB_CACHE")); len(entries) > 0 {
		t.Errorf("the check wrote %v to the model cache", entries)
	}
}

func TestConfigCheckAppliesFlagsAndVariables(t *testing.T) {
	t.Setenv("HF_HUB_CACHE", t.TempDir())
	path := writeTempFile(t, "listen: 0.0.0.0:8000\nmax-seqs: 0")
	t.Setenv("KVRELAY_CONFIG", path)
	t.Setenv("KVRELAY_STALL_TIMEOUT", "1ms")
	for args, expected := range map[string]string{
		"":                                "max-seqs is from " + path + " line 2",
		"serve --max-seqs 1":              "stall-timeout is from KVRELAY_STALL_TIMEOUT",
		"serve --max-seqs 0":              "use 1 or more\n",
		"worker --max-seqs 1":             "--worker-secret",
		"worker --max-seqs 1 --listen 80": "valid for kvrelay worker",
		"worker --max-seqs 1 --listen 80 --chat-template absent": "--chat-template",
		"--config " + writeTempFile(t, "# empty"):                "has no settings",
		path: "a file goes after --config",
	} {
		status, stdout, stderr := runInProcess(t.Context(), strings.Fields("config check "+args)...)
		if !strings.Contains(stdout+stderr, expected) || (status == 0) != strings.HasPrefix(expected, "valid") {
			t.Errorf("%q: status %d, stdout %q, stderr %q, expected %q", args, status, stdout, stderr, expected)
		}
	}
}

func TestErrorInModelItemNamesOnlyLineAtFault(t *testing.T) {
	for _, entry := range []string{"engine: llama.cpp", "workers: a", "worker-api-key: ${TEST_UNSET_KEY}"} {
		path := writeTempFile(t, "models:\n  - model: m\n    "+entry+"\n")
		status, _, stderr := runInProcess(t.Context(), "config", "check", "--config", path)
		if status != 1 || strings.Count(stderr, path+" line ") != 1 || !strings.Contains(stderr, path+" line 3") {
			t.Errorf("%s: status %d, stderr %q, expected an error that names only line 3", entry, status, stderr)
		}
	}
}
