package doctor

import (
	"context"
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"

	"kvrelay/engine/pool"
)

// GatewayConfig locates the running gateway. The zero value skips its checks.
type GatewayConfig struct {
	// Client must have a timeout.
	Client           *http.Client
	APIURL, AdminURL string
	AdminKey         string
}

// A gatewayWorker is an item of the admin listener's GET /workers.
type gatewayWorker struct {
	Model   string      `json:"model"`
	Address string      `json:"address"` // empty for an engine in the gateway's process
	Health  pool.Health `json:"health"`
	Error   string      `json:"error"`
}

// checkGateway checks the gateway's readiness, and returns its workers, or nil if it does not list them.
func checkGateway(ctx context.Context, cfg GatewayConfig) ([]Finding, []gatewayWorker) {
	finding := Finding{Check: checkGatewayReady, Subject: cfg.APIURL}
	if cfg.APIURL == "" {
		return []Finding{finding.withResult(StatusSkipped, "the settings name only Redis", "to check a gateway, give its --config or --listen")}, nil
	}
	switch status, _, err := cfg.fetchEndpoint(ctx, cfg.APIURL+"/ready", ""); {
	case err != nil:
		return []Finding{finding.withResult(StatusWarning, fmt.Sprintf("no gateway responds: %v", err),
			"start the gateway, or run doctor on its host with its --listen and --tls-cert")}, nil
	case status == http.StatusOK:
		finding = finding.withResult(StatusOK, "ready", "")
	case status == http.StatusServiceUnavailable:
		finding = finding.withResult(StatusFailed, "not ready: it is starting or draining, or has no worker in service", "correct the workers' failures, or read the gateway's log")
	default:
		return []Finding{finding.withResult(StatusWarning, fmt.Sprintf("/ready returned HTTP %d", status), "give doctor the gateway's --listen and --tls-cert")}, nil
	}

	var list struct {
		Workers []gatewayWorker `json:"workers"`
	}
	status, body, err := cfg.fetchEndpoint(ctx, cfg.AdminURL+"/workers", cfg.AdminKey)
	if err == nil && (status != http.StatusOK || json.Unmarshal(body, &list) != nil) {
		err = fmt.Errorf("HTTP %d", status)
	}
	if err != nil {
		return []Finding{finding, Finding{Check: checkGatewayView, Subject: cfg.AdminURL}.withResult(StatusSkipped,
			fmt.Sprintf("GET /workers returned no list: %v", err), "give doctor the gateway's --admin-listen and --admin-key")}, nil
	}
	return []Finding{finding}, list.Workers
}

func (c GatewayConfig) fetchEndpoint(ctx context.Context, url, key string) (status int, body []byte, _ error) {
	const maxBodyBytes = 8 << 20
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
	if err != nil {
		return 0, nil, err
	}
	if key != "" {
		req.Header.Set("Authorization", "Bearer "+key)
	}
	resp, err := c.Client.Do(req)
	if err != nil {
		return 0, nil, errors.Unwrap(err) // The outer error repeats the URL.
	}
	defer resp.Body.Close()
	body, err = io.ReadAll(io.LimitReader(resp.Body, maxBodyBytes))
	return resp.StatusCode, body, err
}

// compareGatewayView finds the workers whose state on the gateway differs from that in members.
// gatewayWorkers is nil if the gateway's list is unknown.
func compareGatewayView(modelName string, members []pool.Member, gatewayWorkers []gatewayWorker) (findings []Finding) {
	const reloadFix = "give doctor the gateway's settings, or reload the gateway with SIGHUP if they have changed"
	if gatewayWorkers == nil {
		return nil
	}
	gatewayWorkers = slices.DeleteFunc(slices.Clone(gatewayWorkers), func(worker gatewayWorker) bool { return worker.Model != modelName || worker.Health == pool.Leaving })
	for _, member := range members {
		finding := Finding{Check: checkGatewayView, Subject: formatMember(member)}
		index := slices.IndexFunc(gatewayWorkers, func(worker gatewayWorker) bool { return worker.Address == member.Address })
		if index < 0 {
			findings = append(findings, finding.withResult(StatusWarning, "the running gateway does not have this worker", reloadFix))
			continue
		}
		switch worker := gatewayWorkers[index]; {
		case !member.Health.IsInService(), worker.Health == pool.Healthy:
		case worker.Health == pool.Drained:
			findings = append(findings, finding.withResult(StatusWarning, "an operator has drained it on the running gateway",
				fmt.Sprintf("to undrain it, send DELETE /workers/%s/drain to the admin listener", member.Address)))
		case worker.Error != "":
			findings = append(findings, finding.withResult(StatusFailed, fmt.Sprintf("it responds, but is %s on the running gateway: %s", worker.Health, worker.Error),
				"restart the gateway if its settings or credentials have changed"))
		default:
			findings = append(findings, finding.withResult(StatusFailed, fmt.Sprintf("it is %s on the running gateway", worker.Health), "read the worker's log, and restart it"))
		}
		gatewayWorkers = slices.Delete(gatewayWorkers, index, index+1)
	}
	for _, worker := range gatewayWorkers {
		findings = append(findings, Finding{Check: checkGatewayView, Subject: "worker " + worker.Address}.withResult(StatusWarning,
			"only the running gateway has this worker, so it was not checked", reloadFix))
	}
	if len(findings) == 0 {
		return []Finding{Finding{Check: checkGatewayView}.withResult(StatusOK, "the running gateway has the same workers", "")}
	}
	return findings
}
