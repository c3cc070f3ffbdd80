package main

import (
	"cmp"
	"fmt"
	"os"
	"runtime"

	"go.uber.org/automaxprocs/maxprocs"

	"kvrelay/engine/native/cpu"
	"kvrelay/engine/native/kernel"
	"kvrelay/internal/config"
)

// runtimeFlags configure the [cpuRuntime].
type runtimeFlags struct {
	Kernel  config.Keyword `name:"kernel" group:"tuning" default:"auto" help:"Instruction set to compute with: auto, avx512, vnni, avx2, neon or go. All give the same answers."`
	Threads int            `name:"threads" group:"tuning" placeholder:"N" help:"Threads to compute on. Default: the whole cores that this process may use."`
}

func (f *runtimeFlags) validateRuntime() error {
	const maxThreadCount = 1024
	if f.Threads > maxThreadCount {
		return fmt.Errorf("--threads is %d: use 1 to %d", f.Threads, maxThreadCount)
	}
	if _, err := kernel.SelectSet(string(f.Kernel)); err != nil {
		return fmt.Errorf("--kernel: %w", err)
	}
	return nil
}

// A cpuRuntime holds the kernels, the compute threads and the weights that all models of a process share.
type cpuRuntime struct {
	kernels    *kernel.Set
	threadPool *cpu.ThreadPool
	runners    map[weightsKey]*cpu.Runner
}

type weightsKey struct {
	directory    string
	quantization kernel.Quantization
}

// startRuntime sets GOMAXPROCS and starts the compute threads. Call it once per process, and close the result.
func (f *runtimeFlags) startRuntime() (*cpuRuntime, error) {
	if err := f.validateRuntime(); err != nil {
		return nil, err
	}
	kernels, _ := kernel.SelectSet(string(f.Kernel)) // validateRuntime has checked the name.
	return &cpuRuntime{kernels: kernels, threadPool: cpu.NewThreadPool(reserveProcessors(f.Threads)), runners: map[weightsKey]*cpu.Runner{}}, nil
}

func (r *cpuRuntime) countWeightBytes() (byteCount int) {
	for _, runner := range r.runners {
		byteCount += runner.SizeInBytes()
	}
	return byteCount
}

// Close frees the weights and stops the threads.
func (r *cpuRuntime) Close() {
	for _, runner := range r.runners {
		runner.Close()
	}
	r.threadPool.Close()
}

// reserveProcessors returns the number of compute threads, which is requestedCount
// unless that is 0, and raises GOMAXPROCS above its default by that number. Compute
// threads never yield, so without extra Ps a token would wait milliseconds for the
// goroutine that writes it to the client.
func reserveProcessors(requestedCount int) (threadCount int) {
	runtime.SetDefaultGOMAXPROCS()
	defaultProcessorCount := runtime.GOMAXPROCS(0)
	// Go rounds a CPU quota up, and to at least 2. That many busy threads would be
	// throttled in every quota period, so maxprocs rounds the quota down.
	// If it cannot read the quota, GOMAXPROCS keeps its default.
	_ = os.Unsetenv("GOMAXPROCS") // maxprocs does nothing if it is set, and --threads replaces it.
	_, _ = maxprocs.Set()
	threadCount = cmp.Or(requestedCount, min(defaultProcessorCount, runtime.GOMAXPROCS(0)))
	runtime.GOMAXPROCS(defaultProcessorCount + threadCount)
	return threadCount
}
