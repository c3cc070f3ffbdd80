package otlp_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/rs/zerolog"

	"kvrelay/internal/telemetry/otlp"
)

func TestFlagAndVariablesSelectTraceEndpoint(t *testing.T) {
	for _, variable := range os.Environ() {
		if name, _, _ := strings.Cut(variable, "="); strings.HasPrefix(name, "OTEL_") {
			t.Setenv(name, "")
		}
	}
	receivedPaths := make(chan string, 1)
	collector := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { receivedPaths <- r.URL.Path }))
	defer collector.Close()
	expandHost := strings.NewReplacer("HOST", collector.Listener.Addr().String()).Replace

	const endpointVariable = "EXPORTER_OTLP_ENDPOINT=http://HOST"
	for _, testCase := range []struct{ flag, variables, expectedPath, expectedError string }{
		{},
		{variables: "SERVICE_NAME=x"},
		{variables: endpointVariable + " SDK_DISABLED=True"},
		{variables: endpointVariable + " TRACES_EXPORTER=none"},
		{variables: endpointVariable, expectedPath: "/v1/traces"},
		{variables: endpointVariable + "/ TRACES_EXPORTER=otlp", expectedPath: "/v1/traces"},
		{variables: endpointVariable + " EXPORTER_OTLP_TRACES_ENDPOINT=http://HOST/own", expectedPath: "/own"},
		{flag: "HOST", expectedPath: "/v1/traces"},
		{flag: " http://HOST/base/ ", variables: endpointVariable + " SDK_DISABLED=true", expectedPath: "/base/v1/traces"},
		{flag: "http://HOST/v1/traces", expectedPath: "/v1/traces"},
		{flag: "http://user:s3cret@HOST", expectedError: "--otlp-endpoint"},
		{flag: "ftp://HOST/s3cret", expectedError: "--otlp-endpoint"},
		{variables: "EXPORTER_OTLP_ENDPOINT=HOST", expectedError: "write http://"},
		{variables: endpointVariable + " EXPORTER_OTLP_PROTOCOL=grpc", expectedError: "http/protobuf"},
	} {
		t.Run(testCase.flag+testCase.variables, func(t *testing.T) {
			for variable := range strings.FieldsSeq(expandHost(testCase.variables)) {
				name, value, _ := strings.Cut(variable, "=")
				t.Setenv("OTEL_"+name, value)
			}
			tracer, stop, err := otlp.Start(expandHost(testCase.flag), zerolog.Nop())
			if testCase.expectedError != "" {
				if err == nil || !strings.Contains(err.Error(), testCase.expectedError) || strings.Contains(err.Error(), "s3cret") {
					t.Errorf("actual error %v, expected one with %q and no credential", err, testCase.expectedError)
				}
				return
			}
			if err != nil || (tracer != nil) != (testCase.expectedPath != "") {
				t.Fatalf("actual tracer %v and error %v, expected export path %q", tracer, err, testCase.expectedPath)
			}
			if tracer != nil {
				_, span := tracer.Start(t.Context(), "a span")
				span.End()
			}
			if stop(); tracer != nil && (len(receivedPaths) == 0 || <-receivedPaths != testCase.expectedPath) {
				t.Errorf("the collector received no request for %s", testCase.expectedPath)
			}
		})
	}
}
