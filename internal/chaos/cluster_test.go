// Package chaos contains only tests. They parse the deployment files, run the services
// as processes on loopback, and inject faults while those serve requests.
package chaos

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"kvrelay/internal/testenv"
)

// repositoryRoot is relative to this package's directory, in which the tests run.
const repositoryRoot = "../.."

// A service is a deployment file's definition of a set of identical containers.
type service struct {
	dnsNames     []string // the service name, then its aliases
	command      []string
	env          map[string]string
	probeCommand []string          // optional; exits with status 0 once the container is ready
	files        map[string]string // contents, by their path in the container
}

// A container is a process with a dedicated loopback address.
type container struct {
	*testenv.Process
	service       *service
	ip            netip.Addr
	rootDirectory string // host directory that replaces the container's /
}

// A cluster emulates a container runtime. It rewrites only addresses and paths.
type cluster struct {
	t               *testing.T
	binaryPath      string
	portMap         map[string]string // port in the deployment files to host port
	resolverAddress string
	lastIP          netip.Addr

	mu         sync.Mutex
	containers []*container
}

func newCluster(t *testing.T) *cluster {
	t.Helper()
	subnet := netip.AddrFrom4([4]byte{127, byte(1 + rand.N(250)), byte(rand.N(256)), 1})
	listener, err := net.Listen("tcp", subnet.String()+":0")
	if err != nil {
		testenv.SkipMissingDependency(t, "this test requires all of 127.0.0.0/8 on the loopback interface, as on Linux: %v", err)
	}
	_ = listener.Close()
	deployment := &cluster{t: t, binaryPath: testenv.BuildBinary(t), portMap: map[string]string{}, lastIP: subnet}
	for _, port := range []string{"6379", "8000", "8001", "8002", "9000"} {
		for deployment.portMap[port] == "" {
			if freePort := strconv.Itoa(testenv.FindFreePort(t)); !slices.Contains(slices.Collect(maps.Values(deployment.portMap)), freePort) {
				deployment.portMap[port] = freePort
			}
		}
	}
	deployment.resolverAddress = startDNSServer(t, func(name string) (ips []netip.Addr) {
		for _, match := range deployment.findContainers(name) {
			ips = append(ips, match.ip)
		}
		return ips
	})
	return deployment
}

// findContainers returns the containers that the DNS name resolves to, oldest first.
func (c *cluster) findContainers(name string) []*container {
	c.mu.Lock()
	defer c.mu.Unlock()
	return slices.DeleteFunc(slices.Clone(c.containers), func(candidate *container) bool { return !slices.Contains(candidate.service.dnsNames, name) })
}

// startContainer starts one container of definition. The services that its command refers to must already be running.
func (c *cluster) startContainer(definition *service) *container {
	c.t.Helper()
	c.lastIP = c.lastIP.Next()
	instance := &container{service: definition, ip: c.lastIP, rootDirectory: c.t.TempDir()}
	assertNoError(c.t, os.Mkdir(filepath.Join(instance.rootDirectory, "tmp"), 0o700))
	for path, content := range definition.files {
		writeFile(c.t, instance.rootDirectory+path, c.rewriteForHost(instance, content))
	}
	command := c.buildCommandLine(instance, definition.command)
	switch definition.command[0] {
	case "redis-server":
		command = append(command, "--bind", instance.ip.String(), "--port", c.portMap["6379"], "--dir", instance.rootDirectory)
	case "nginx":
		command = append(command, "-g", "master_process off;") // Killing a master process would orphan its workers.
	}
	instance.Process = testenv.StartCommand(c.t, definition.dnsNames[0], c.buildEnvironment(instance), command...)
	listenAddress := cmp.Or(definition.env["KVRELAY_LISTEN"], "0.0.0.0:8000")
	instance.URL, instance.AdminURL = "http://"+c.rewriteForHost(instance, listenAddress), "http://"+c.rewriteForHost(instance, cmp.Or(definition.env["KVRELAY_ADMIN_LISTEN"], listenAddress))

	c.mu.Lock()
	defer c.mu.Unlock()
	c.containers = append(c.containers, instance)
	return instance
}

// removeContainer kills instance and removes it from DNS.
func (c *cluster) removeContainer(instance *container) {
	instance.Kill()
	c.mu.Lock()
	defer c.mu.Unlock()
	c.containers = slices.DeleteFunc(c.containers, func(candidate *container) bool { return candidate == instance })
}

// waitForProbe returns instance once its health check has passed.
func (c *cluster) waitForProbe(instance *container) *container {
	c.t.Helper()
	instance.WaitUntil("its health check", func() bool { return c.buildCommand(instance, instance.service.probeCommand).Run() == nil })
	return instance
}

// buildCommand returns command with the addresses, paths and environment of instance.
func (c *cluster) buildCommand(instance *container, command []string) *exec.Cmd {
	command = c.buildCommandLine(instance, command)
	cmd := exec.CommandContext(c.t.Context(), command[0], command[1:]...)
	cmd.Env = c.buildEnvironment(instance)
	return cmd
}

func (c *cluster) getAddress(instance *container, port string) string {
	return instance.ip.String() + ":" + c.portMap[port]
}

func (c *cluster) buildCommandLine(instance *container, command []string) []string {
	commandLine := []string{c.binaryPath}
	if command[0] != "kvrelay" {
		commandLine[0] = testenv.FindProgram(c.t, command[0])
	}
	for _, arg := range command[1:] {
		commandLine = append(commandLine, c.rewriteForHost(instance, arg))
	}
	return commandLine
}

func (c *cluster) buildEnvironment(instance *container) (environment []string) {
	for name, value := range instance.service.env {
		if name != "KVRELAY_MODEL" { // Its value is already a host path.
			value = c.rewriteForHost(instance, value)
		}
		environment = append(environment, name+"="+value)
	}
	return environment
}

var (
	serviceURLPattern    = regexp.MustCompile(`(?:dns\+)?(http|redis)://([a-z-]+):(\d+)`)
	addressOrPathPattern = regexp.MustCompile(`\b(127\.0\.0\.11|0\.0\.0\.0|127\.0\.0\.1|6379|800[012]|9000)\b|/(tmp|etc|secrets)/`)
)

// rewriteForHost replaces the addresses and paths in configText by those of instance on the host. A host name
// in a URL becomes a list of addresses, because only nginx can be configured with a DNS resolver.
func (c *cluster) rewriteForHost(instance *container, configText string) string {
	configText = serviceURLPattern.ReplaceAllStringFunc(configText, func(url string) string {
		submatches := serviceURLPattern.FindStringSubmatch(url)
		var urls []string
		for _, match := range c.findContainers(submatches[2]) {
			urls = append(urls, fmt.Sprintf("%s://%s:%s", submatches[1], match.ip, submatches[3]))
		}
		if urls == nil {
			c.t.Fatalf("the host of %s matches no running service", url)
		}
		return strings.Join(urls, ",")
	})
	return addressOrPathPattern.ReplaceAllStringFunc(configText, func(addressOrPath string) string {
		switch addressOrPath {
		case "127.0.0.11": // Docker's DNS
			return c.resolverAddress
		case "0.0.0.0", "127.0.0.1":
			return instance.ip.String()
		}
		return cmp.Or(c.portMap[addressOrPath], instance.rootDirectory+addressOrPath)
	})
}

// newImageService returns a service of the Dockerfile's image, with its entry point and variables.
func newImageService(t *testing.T, dnsNames, args []string) *service {
	t.Helper()
	definition := &service{dnsNames: dnsNames, env: map[string]string{}, files: map[string]string{}}
	for line := range strings.Lines(strings.ReplaceAll(readRepositoryFile(t, "Dockerfile"), "\\\n", "")) {
		switch instruction, arguments, _ := strings.Cut(line, " "); instruction {
		case "ENTRYPOINT":
			decodeYAML(t, arguments, &definition.command)
		case "ENV":
			for variable := range strings.FieldsSeq(arguments) {
				name, value, _ := strings.Cut(variable, "=")
				definition.env[name] = value
			}
		}
	}
	definition.command = append(definition.command, args...)
	return definition
}

// assertListenersPassAuthCheck fails if kvrelay would refuse to bind a listener of instance to 0.0.0.0,
// as the deployment files configure it. The check runs a duplicate process on the port that instance
// already uses, so binding fails after the authentication check and nothing is exposed.
func (c *cluster) assertListenersPassAuthCheck(instance *container) {
	c.t.Helper()
	for _, name := range []string{"KVRELAY_LISTEN", "KVRELAY_ADMIN_LISTEN"} {
		if host, port, err := net.SplitHostPort(instance.service.env[name]); err == nil {
			duplicateProcess := c.buildCommand(instance, instance.service.command)
			duplicateProcess.Env = append(duplicateProcess.Env, "KVRELAY_LISTEN=127.0.0.1:0", name+"="+host+":"+c.portMap[port])
			if output, _ := duplicateProcess.CombinedOutput(); host != "0.0.0.0" || !strings.Contains(string(output), "the port is already in use") {
				c.t.Errorf("%s: actual %s host %s with output %q, expected 0.0.0.0 and a port conflict", instance.service.dnsNames[0], name, host, output)
			}
		}
	}
}
