package main

import (
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/tidwall/gjson"

	"kvrelay/internal/testenv"
)

func TestEveryRedisClientUsesTheCertificateAndARotatedPassword(t *testing.T) {
	t.Parallel()
	certFile, keyFile := testenv.CreateCertificate(t)
	server, caFile := testenv.StartRedisTLS(t, "tls-auth-clients yes", "tls-ca-cert-file "+certFile, "user kv on >s3cret-1 ~* &* +@all")
	passwordFile, model := writeTempFile(t, "s3cret-1\n"), testenv.CreateTinyModel(t, "llama")
	buildStoreArgs := func(flag string) []string {
		return []string{
			flag, strings.Replace(server.URL, "://", "://kv@", 1),
			flag + "-ca", caFile, flag + "-cert", certFile, flag + "-key", keyFile, flag + "-password-file", passwordFile,
		}
	}
	worker := startWorker(t, model, buildStoreArgs("--store")...).WaitForReady()
	gateway := testenv.StartKvrelay(t, "gateway",
		slices.Concat([]string{"--model", model, "--worker", worker.URL, "--requests-per-minute", "100000"}, buildStoreArgs("--store"), buildStoreArgs("--response-store"))...).WaitForReady()
	created := sendRequest(t, gateway, gateway.URL+"/v1/responses", jsonObject{"input": "a", "max_output_tokens": 16}).assertStatus(t, http.StatusOK)

	for _, command := range [][]any{{"acl", "setuser", "kv", "resetpass", ">s3cret-2"}, {"client", "kill", "user", "kv"}} {
		if err := server.Client.Do(t.Context(), command...).Err(); err != nil {
			t.Fatal(err)
		}
	}
	worker.WaitForMetric("kvrelay_store_up", 0)
	gateway.WaitForMetric("kvrelay_limits_shared", 0)
	gateway.WaitForLog("the response store is down")
	worker.WaitForLog("check the --store URL or --store-password-file")
	gateway.WaitForLog("check the --response-store URL or --response-store-password-file")

	writeFile(t, passwordFile, "s3cret-2\n")
	worker.WaitForMetric("kvrelay_store_up", 1)
	gateway.WaitUntil("the stored response and shared limits", func() bool {
		return gateway.GetHTTPStatus("/v1/responses/"+gjson.Get(created.body, "id").Str) == http.StatusOK && gateway.ReadMetric("kvrelay_limits_shared") == 1
	})
	if strings.Contains(worker.ReadLog()+gateway.ReadLog(), "s3cret") {
		t.Error("a log contains the password")
	}
}
