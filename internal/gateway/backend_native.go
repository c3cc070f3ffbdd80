package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
	"kvrelay/engine/remote"
	"kvrelay/internal/grammar"
	"kvrelay/internal/modelspec"
)

// A nativeDriver connects a model to "kvrelay worker" processes.
type nativeDriver struct{ source ModelSource }

func newNativeDriver(cfg RemoteModelConfig) (backendDriver, error) {
	if err := cmp.Or(cfg.VLLM.requireDefaults(), cfg.OpenAI.requireDefaults(), cfg.HTTP.requireDefaults()); err != nil {
		return nil, err
	}
	return nativeDriver{cfg.ModelSource}, nil
}

func (d nativeDriver) loadMetadata(ctx context.Context, env driverEnvironment) (*ModelMetadata, error) {
	return LoadModelMetadata(ctx, d.source, env.getHubOptions(), modelspec.ParseConfig)
}

func (nativeDriver) needsModelFiles() bool { return true }

func (nativeDriver) formatPoolSettings() string { return "" }

func (nativeDriver) newPoolConfig(env driverEnvironment, metadata *ModelMetadata) pool.Config {
	tokenizerDigest := metadata.Processor.Tokenizer.Digest()
	return pool.Config{
		ValidateFingerprint: func(fingerprint engine.Fingerprint) error {
			return validateNativeFingerprint(fingerprint, tokenizerDigest)
		},
		Connect: func(endpoint pool.Endpoint) pool.Worker {
			return remote.Connect(remote.ClientConfig{URL: endpoint.URL, Address: endpoint.Address, Secret: env.workerSecret, TLS: env.workerTLS})
		},
	}
}

func (nativeDriver) newBackend(_ driverEnvironment, _ *ModelMetadata, cfg relay.Config) engine.Backend {
	return relay.NewNativeBackend(cfg)
}

// validateNativeFingerprint rejects a worker that would misinterpret the gateway's token ids or grammars.
func validateNativeFingerprint(fingerprint engine.Fingerprint, tokenizerDigest string) error {
	switch {
	case fingerprint.Tokenizer != tokenizerDigest:
		return errors.New("its tokenizer is not the gateway's; give both the same --model")
	case fingerprint.Grammar != grammar.Version:
		return fmt.Errorf("its grammar version is %d, and the gateway's is %d; run releases with the same grammar version", fingerprint.Grammar, grammar.Version)
	}
	return nil
}
