package gateway

import (
	"errors"
	"fmt"

	"kvrelay/engine/httpworker"
	"kvrelay/engine/pool"
)

// HTTPWorkerOptions holds the settings of the backends whose workers have an OpenAI-style API.
type HTTPWorkerOptions struct {
	APIKey              string
	AllowedMediaDomains []string
}

// requireDefaults returns an error if any option is set. The drivers of other backends call it.
func (o HTTPWorkerOptions) requireDefaults() error {
	if o.APIKey != "" || len(o.AllowedMediaDomains) > 0 {
		return errors.New("--allowed-media-domain and --worker-api-key are for --engine vllm and --engine openai")
	}
	return nil
}

func (o HTTPWorkerOptions) parseMediaPolicy() (httpworker.MediaPolicy, error) {
	policy, err := httpworker.ParseMediaPolicy(o.AllowedMediaDomains)
	if err != nil {
		return nil, fmt.Errorf("--allowed-media-domain: %w", err)
	}
	return policy, nil
}

func (o HTTPWorkerOptions) newWorkerConfig(env driverEnvironment, dialect httpworker.Dialect) httpworker.Config {
	return httpworker.Config{Dialect: dialect, APIKey: o.APIKey, TLS: env.workerTLS, Log: env.log}
}

func (o HTTPWorkerOptions) newPoolConfig(env driverEnvironment, dialect httpworker.Dialect) pool.Config {
	cfg := o.newWorkerConfig(env, dialect)
	return pool.Config{Connect: func(endpoint pool.Endpoint) pool.Worker { return httpworker.Connect(cfg, endpoint) }}
}
