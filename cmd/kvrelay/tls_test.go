package main

import (
	"net/http"
	"testing"

	"kvrelay/internal/httpserver"
	"kvrelay/internal/testenv"
)

func TestTLSOnEveryHopAndCertificateReloadOnSIGHUP(t *testing.T) {
	t.Parallel()
	model := testenv.CreateTinyModel(t, "llama")
	workerCert, workerKey := testenv.CreateCertificate(t)
	cert, key := testenv.CreateCertificate(t)
	worker := startWorker(t, model, "--tls-cert", workerCert, "--tls-key", workerKey, "--worker-secret", "s3cret")
	gateway := testenv.StartKvrelay(t, "gateway", "--model", model, "--served-model-name", "m", "--tls-cert", cert, "--tls-key", key,
		"--worker", httpserver.ToHTTPS(worker.URL), "--worker-ca", workerCert, "--worker-secret", "s3cret")
	untrustingGateway := testenv.StartKvrelay(t, "gateway", "--model", model, "--worker", httpserver.ToHTTPS(worker.URL), "--worker", worker.URL)
	address := gateway.URL
	trustCertificate := func(file string) {
		tlsConfig, err := httpserver.LoadCAConfig(file)
		if err != nil {
			t.Fatal(err)
		}
		gateway.URL, gateway.Client = httpserver.ToHTTPS(address), &http.Client{Transport: &http.Transport{TLSClientConfig: tlsConfig, DisableKeepAlives: true}}
	}
	trustCertificate(cert)
	if result := streamCompletion(t, newSDKClient(gateway.WaitForReady()), buildLongRequest(5, 0)); len(result.logprobs) != 5 {
		t.Errorf("actual %+v", result)
	}
	if status, _, stderr := runInProcess(t.Context(), "health", "--ready", "--listen", address, "--tls-cert", cert); status != 0 {
		t.Error(stderr)
	}
	untrustingGateway.WaitForLog("pass the CA certificate with --worker-ca")
	untrustingGateway.WaitForLog("use an https:// URL")

	for destination, source := range map[string]string{cert: workerCert, key: workerKey} {
		writeFile(t, destination, readFileText(t, source))
	}
	gateway.Signal("HUP")
	trustCertificate(workerCert)
	gateway.WaitForReady()
}
