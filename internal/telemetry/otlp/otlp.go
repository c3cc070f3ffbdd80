// Package otlp exports traces by OTLP over HTTP. It is separate from package telemetry
// so that only the kvrelay command compiles and links the exporter.
package otlp

import (
	"cmp"
	"context"
	"errors"
	"net/url"
	"os"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/rs/zerolog"
	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/exporters/otlp/otlptrace/otlptracehttp"
	"go.opentelemetry.io/otel/sdk/resource"
	sdk "go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/trace"
)

// flushTimeout limits how long an unresponsive collector delays process exit.
const flushTimeout = 2 * time.Second

// Start returns a tracer, and a function that flushes pending spans and stops the exporter.
// The tracer is nil unless endpoint, a collector's base URL, or the standard OTEL_*
// variables enable tracing. Errors never include a URL, which may contain a credential.
func Start(endpoint string, log zerolog.Logger) (_ trace.Tracer, stop func(), _ error) {
	options, isEnabled, err := readSettings(strings.TrimSpace(endpoint))
	if err != nil || !isEnabled {
		return nil, func() {}, err
	}
	otel.SetLogger(logr.Discard()) // The default logger prints a malformed header, including its credential.
	log = log.Sample(&zerolog.BurstSampler{Burst: 1, Period: time.Minute})
	otel.SetErrorHandler(otel.ErrorHandlerFunc(func(err error) { log.Warn().Err(err).Msg("cannot export traces") }))

	ctx := context.Background()
	exporter, err := otlptracehttp.New(ctx, options...)
	if err != nil {
		return nil, nil, err
	}
	// The error reports a malformed attribute in the environment, which is omitted. The others are kept.
	serviceResource, _ := resource.New(ctx, resource.WithAttributes(attribute.String("service.name", "kvrelay")), resource.WithTelemetrySDK(), resource.WithFromEnv())
	provider := sdk.NewTracerProvider(sdk.WithBatcher(exporter), sdk.WithResource(serviceResource))
	return provider.Tracer("kvrelay"), func() {
		ctx, cancel := context.WithTimeout(ctx, flushTimeout)
		defer cancel()
		if err := provider.Shutdown(ctx); err != nil {
			otel.Handle(err)
		}
	}, nil
}

// ValidateSettings returns the error of [Start] for an invalid endpoint or OTEL_* variable.
func ValidateSettings(endpoint string) error {
	_, _, err := readSettings(strings.TrimSpace(endpoint))
	return err
}

// readSettings reads the variables that the Go SDK does not implement. The exporter reads the others.
func readSettings(endpoint string) (options []otlptracehttp.Option, isEnabled bool, _ error) {
	getVariable := func(name string) string { return strings.ToLower(strings.TrimSpace(os.Getenv("OTEL_" + name))) }
	getExporterVariable := func(name string) string {
		return cmp.Or(getVariable("EXPORTER_OTLP_TRACES_"+name), getVariable("EXPORTER_OTLP_"+name))
	}
	if endpoint != "" {
		if !strings.Contains(endpoint, "://") {
			endpoint = "http://" + endpoint
		}
		endpointURL, ok := parseEndpoint(endpoint)
		if !ok {
			return nil, false, errors.New("--otlp-endpoint: write http://HOST:4318 or https://HOST:4318, and put credentials in OTEL_EXPORTER_OTLP_HEADERS")
		}
		endpointURL.Path = strings.TrimSuffix(strings.TrimRight(endpointURL.Path, "/"), "/v1/traces") + "/v1/traces"
		return append(options, otlptracehttp.WithEndpointURL(endpointURL.String())), true, nil
	}

	exporters, endpoint := getVariable("TRACES_EXPORTER"), getExporterVariable("ENDPOINT")
	if getVariable("SDK_DISABLED") == "true" || !strings.Contains(exporters, "otlp") && (exporters != "" || endpoint == "") {
		return nil, false, nil
	}
	if getExporterVariable("PROTOCOL") == "grpc" {
		return nil, false, errors.New("OTEL_EXPORTER_OTLP_PROTOCOL is grpc, and traces are sent only over HTTP; set it to http/protobuf, or OTEL_TRACES_EXPORTER to none")
	}
	if _, ok := parseEndpoint(endpoint); endpoint != "" && !ok {
		return nil, false, errors.New("OTEL_EXPORTER_OTLP_ENDPOINT: write http://HOST:4318 or https://HOST:4318, and put credentials in OTEL_EXPORTER_OTLP_HEADERS")
	}
	return nil, true, nil
}

func parseEndpoint(endpoint string) (*url.URL, bool) {
	endpointURL, err := url.Parse(endpoint)
	return endpointURL, err == nil && endpointURL.Hostname() != "" && endpointURL.User == nil && endpointURL.RawQuery == "" && (endpointURL.Scheme == "http" || endpointURL.Scheme == "https")
}
