package api

import (
	"strings"
	"testing"

	"kvrelay/api/httpio"
	"kvrelay/internal/inference/fake"
	"kvrelay/kvstore"

	sdktrace "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"
)

func TestLogsAndTracesUseTenantLabelAndRootHashUsesName(t *testing.T) {
	// The values of sha256sum and of Python's hashlib.pbkdf2_hmac for "red-key".
	const name, label = "key-af6bbab6e4aed4aa", "key-6ce1e0752945dc47"
	spans := tracetest.NewSpanRecorder()
	tracer := sdktrace.NewTracerProvider(sdktrace.WithSpanProcessor(spans)).Tracer("test")
	server := newFixtureWithConfig(t, Config{Keys: []string{"blue-key", "red-key"}, Tracer: tracer}, fake.EmitTokens())
	server.post(completionsPath, `{"prompt":"a"}`, "Authorization", "Bearer red-key").assertOK()
	assertEqual(t, "root hash", server.engine.GetLastRequest().RootHash, kvstore.ComputeRootHash(name, ""))

	line := <-server.logLines
	for _, output := range []string{line, toJSON(spans.Ended()[0].Attributes())} {
		if !strings.Contains(output, `"`+label+`"`) || strings.Contains(output, strings.TrimPrefix(name, httpio.UnnamedPrefix)) {
			t.Errorf("expected %s and not %s in %s", label, name, output)
		}
	}
}
