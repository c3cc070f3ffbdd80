package doctor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

// A fleet holds the connections to one model's workers.
type fleet struct {
	driver  Driver
	timeout time.Duration
	pool    *pool.Pool
	// workerLog has the warnings of the workers' clients, and poolLog those of pool.
	workerLog, poolLog warningRecorder

	mu               sync.Mutex
	workersByAddress map[string]pool.Worker // pool owns them
}

// checkModel runs all checks of one model. blockStore may be nil.
func checkModel(ctx context.Context, cfg ModelConfig, timeout time.Duration, blockStore *storeChecker, gatewayWorkers []gatewayWorker) ([]Finding, kvDemand) {
	workers := &fleet{timeout: timeout, workersByAddress: map[string]pool.Worker{}}
	if err := workers.connect(ctx, cfg); err != nil {
		return []Finding{Finding{Check: checkModelFiles}.withMessage(StatusFailed, err.Error(),
			"check --model, and that this host has the model's files or can download them")}, kvDemand{}
	}
	defer workers.pool.Close()
	members := workers.pool.ListMembers()
	inService := slices.DeleteFunc(slices.Clone(members), func(member pool.Member) bool { return !member.Health.IsInService() })
	handOffFindings, demand := workers.checkHandOffs(ctx, inService, blockStore)
	findings := workers.checkDNSNames()
	for _, member := range members { // after the hand-offs, which can add warnings
		findings = append(findings, workers.checkMember(member)...)
	}
	// A worker that is only forwarded requests never continues another's stream.
	canFailOver := workers.newBackend(workers.pool).Engine != nil
	return slices.Concat(findings, compareGatewayView(cfg.Name, members, gatewayWorkers), checkCompatibility(inService, canFailOver), handOffFindings), demand
}

// connect returns when the first attempt to connect to each worker has ended. Unless it fails, the caller must close f.pool.
func (f *fleet) connect(ctx context.Context, cfg ModelConfig) (err error) {
	const pollInterval = 20 * time.Millisecond
	loadCtx, cancelLoad := context.WithTimeout(ctx, f.timeout)
	defer cancelLoad()
	if f.driver, err = cfg.LoadDriver(loadCtx, f.workerLog.newLogger()); err != nil {
		return err
	}
	poolConfig := f.driver.PoolConfig
	poolConfig.Log = f.poolLog.newLogger()
	poolConfig.Connect = func(endpoint pool.Endpoint) pool.Worker {
		f.mu.Lock()
		defer f.mu.Unlock()
		f.workersByAddress[endpoint.Address] = f.driver.PoolConfig.Connect(endpoint)
		return f.workersByAddress[endpoint.Address]
	}
	f.pool = pool.New(poolConfig)
	f.pool.SetTargets(cfg.Targets)

	ctx, cancel := context.WithTimeout(ctx, f.timeout)
	defer cancel()
	hasDNSTarget := slices.ContainsFunc(cfg.Targets, func(target pool.Target) bool { return target.IsDNS })
	isConnecting := func(member pool.Member) bool {
		_, _, err := f.getWorker(member).GetReport()
		return errors.Is(err, engine.ErrNotYetConnected)
	}
	for ctx.Err() == nil && (hasDNSTarget && f.pool.IsExpectingWorker() || slices.ContainsFunc(f.pool.ListMembers(), isConnecting)) {
		time.Sleep(pollInterval)
	}
	return nil
}

func (f *fleet) getWorker(member pool.Member) pool.Worker {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.workersByAddress[member.Address]
}

// formatMember omits the member's name, because a gateway may have given that to another worker.
func formatMember(member pool.Member) string {
	if member.Role == pool.Both {
		return "worker " + member.Address
	}
	return fmt.Sprintf("%s %s", member.Role, member.Address)
}

func (f *fleet) checkDNSNames() (findings []Finding) {
	for _, event := range f.poolLog.findEvents("name") {
		findings = append(findings, Finding{Check: checkWorker, Subject: event.Get("name").Str}.withResult(StatusFailed,
			strings.TrimSuffix(event.Get("message").Str+": "+event.Get("error").Str, ": "), "check the name, and that its workers are ready"))
	}
	return findings
}

// checkMember reports a worker's health, its store's state, and the warnings that a gateway logs about it.
func (f *fleet) checkMember(member pool.Member) []Finding {
	finding := Finding{Check: checkWorker, Subject: formatMember(member)}
	switch {
	case member.Health == pool.Draining:
		return []Finding{finding.withResult(StatusWarning, "draining", "wait for its replacement")}
	case member.Health == pool.Refused:
		return []Finding{finding.withMessage(StatusFailed, strings.Replace(member.ErrorMessage, engine.ErrMisconfigured.Error(), "refused", 1),
			"check the worker's address and --engine")}
	case !member.Health.IsInService():
		return []Finding{finding.withResult(StatusFailed, fmt.Sprintf("%s: %s", member.Health, member.ErrorMessage),
			"check that the worker is running and has loaded its model, and its address, --listen and network policy")}
	}
	findings := []Finding{finding.withResult(StatusOK, fmt.Sprintf("%s, fingerprint %s, store %s", member.Health, member.Fingerprint.ComputeID(), member.Store), "")}
	finding.Check = checkWorkerStore
	switch {
	case member.Store == engine.StoreDown:
		findings = append(findings, finding.withResult(StatusFailed, "the worker cannot use its Redis", "check the worker's --store or KVRELAY_STORE; its log has the cause"))
	case member.Store == engine.StorePrivate && member.Role != pool.Both:
		findings = append(findings, finding.withResult(StatusFailed, "the worker has no shared store, so it takes part in no hand-off", f.driver.SharedStoreFix))
	}
	finding.Check = checkWorkerSettings
	for _, event := range f.workerLog.findEvents("address") {
		if event.Get("address").Str == member.Address {
			findings = append(findings, finding.withMessage(StatusWarning, event.Get("message").Str, "see docs/troubleshooting.md"))
		}
	}
	return findings
}
