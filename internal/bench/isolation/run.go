package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"sync"
	"time"
)

const rowFormat = "%-20s  %-11s  %-13s  %-9s  %-10s  %s\n"

// runScenario prints one row. The load starts when the observer's stream has its first token.
func (o *options) runScenario(env *environment, scenario scenario, output io.Writer) {
	processes := o.startDeployment(env, o.BinaryPath, scenario.deploymentConfig)
	observer, runLoads := newAPIClient(processes[0].URL, observerKey, nil), o.startLoadProcess(env, scenario, processes[0].URL)

	var firstToken, longestPause string
	var observers sync.WaitGroup
	streamCtx, stopStream := context.WithCancel(env.Context())
	defer stopStream()
	streamStarted := make(chan struct{})
	observers.Go(func() {
		longestPause = formatObservation(observer.measureLongestPause(streamCtx, sync.OnceFunc(func() { close(streamStarted) })))
	})
	<-streamStarted
	loadCtx, stopLoad := context.WithTimeout(env.Context(), o.getLoadDuration(scenario))
	defer stopLoad()
	context.AfterFunc(loadCtx, stopStream)
	observers.Go(func() { firstToken = formatObservation(observer.measureTimeToFirstToken(loadCtx)) })
	result := runLoads()
	observers.Wait()
	observer.client.CloseIdleConnections()

	timeUntilIdle, isIdle := processes.measureTimeUntilIdle(env)
	idleAfter := formatObservation(timeUntilIdle, nil)
	if !isIdle {
		idleAfter = "> " + idleAfter
	}
	fmt.Fprintf(output, rowFormat, scenario.name, firstToken, longestPause, fmt.Sprint(processes.readPeakResidentBytes(env)>>20, " MiB"), idleAfter, result)
	if scenario.hasGateway {
		fmt.Fprintf(output, "  The RSS is that of the gateway, which has %s and no hard limit.\n", gatewayMemoryLimit)
	}
}

// compareThroughput runs the command compare, which alternates between the servers, as their only tenant.
func (o *options) compareThroughput(env *environment, output io.Writer) {
	args := []string{"run", "kvrelay/internal/bench/compare", "--prompt", "64", "--generate", "64", "--streams", "16", "--rounds", "3"}
	for _, server := range [][2]string{{"binary", o.BinaryPath}, {"baseline", o.BaselinePath}} {
		args = append(args, server[0]+"="+o.startDeployment(env, server[1], deploymentConfig{})[0].URL)
	}
	fmt.Fprintf(output, "\n%s\n", throughputScenarioName)
	ctx, cancel := context.WithTimeout(env.Context(), 5*time.Minute)
	defer cancel()
	command := exec.CommandContext(ctx, "go", args...)
	command.Env, command.Stdout, command.Stderr = append(os.Environ(), "OPENAI_API_KEY="+observerKey), output, os.Stderr
	if err := command.Run(); err != nil {
		env.Fatalf("%s: %v", throughputScenarioName, err)
	}
}
