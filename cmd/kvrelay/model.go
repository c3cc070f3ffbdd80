package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine/native/cpu"
	"kvrelay/engine/native/kernel"
	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
	"kvrelay/internal/hub"
)

// modelSourceFlags locate the files of a model.
type modelSourceFlags struct {
	Model        string `name:"model" default:"${model}" help:"Hub id or directory of a Llama, Qwen2 or Qwen3 model."`
	ChatTemplate string `name:"chat-template" placeholder:"FILE" type:"path" help:"Jinja chat template to use in place of the model's."`
}

func (f *modelSourceFlags) toModelSource() gateway.ModelSource {
	return gateway.ModelSource{Model: f.Model, ChatTemplate: f.ChatTemplate}
}

// servingFlags are the settings of one model that serve and gateway share.
type servingFlags struct {
	ServedModelName  config.StringList `name:"served-model-name" placeholder:"NAME" help:"Name by which clients ask for the model, in place of --model. Repeats."`
	SamplingDefaults config.Keyword    `name:"sampling-defaults" enum:"model,openai" default:"model" help:"Values of sampling fields that a request omits: model (its generation_config.json) or openai."`
	MinPrefillTokens config.Count      `name:"min-prefill-tokens" group:"tuning" placeholder:"N" help:"A prompt skips the prefill pool if fewer than N of its tokens are uncached on the decode worker. Default: one block, and with vllm also if hand-offs are measured to be slow."`
}

func (f *servingFlags) toModelConfig(source gateway.ModelSource) gateway.ModelConfig {
	return gateway.ModelConfig{
		ModelSource: source, ServedNames: f.ServedModelName,
		UsesOpenAIDefaults: f.SamplingDefaults == "openai", MinPrefillTokens: int(f.MinPrefillTokens),
	}
}

// localModelFlags select a model to load into this process, and the CPU resources that compute it.
type localModelFlags struct {
	modelSourceFlags
	quantizationFlags
	runtimeFlags
}

type quantizationFlags struct {
	Quantize config.Keyword `name:"quantize" default:"none" help:"Form of the weights in memory: none (bf16); int8, which is half the size, faster and slightly less accurate; or int4, which halves that again at a noticeable loss of accuracy."`
}

func (f *quantizationFlags) parseQuantization() (kernel.Quantization, error) {
	quantization := kernel.Quantization(f.Quantize)
	if err := quantization.Validate(); err != nil {
		return "", fmt.Errorf("--quantize: %w", err)
	}
	return quantization, nil
}

// getDownloadOptions returns the options of a download with logs and progress bars.
func getDownloadOptions(log zerolog.Logger) hub.Options {
	return hub.Options{Log: log, Progress: getProgressWriter()}
}

// loadNativeMetadata downloads a model of the native engine, unless it is cached, and reads all but its weights.
func loadNativeMetadata(ctx context.Context, source gateway.ModelSource, options hub.Options) (*gateway.ModelMetadata, error) {
	return gateway.LoadModelMetadata(ctx, source, options, cpu.ParseConfig)
}

// loadWeights returns a runner of the weights in directory on r's threads. Calls with equal directory
// and quantization return the same runner, which [cpuRuntime.Close] frees. modelName is for the log.
func (r *cpuRuntime) loadWeights(ctx context.Context, modelName, directory string, quantization kernel.Quantization, log zerolog.Logger) (*cpu.Runner, error) {
	key := weightsKey{directory, quantization}
	if r.runners[key] == nil {
		startTime := time.Now()
		weights, err := cpu.Load(ctx, directory, r.threadPool.Size(), quantization)
		if err != nil {
			return nil, err
		}
		log.Info().Str("model", modelName).Str("quantize", string(quantization)).Stringer("kernels", r.kernels).Int("threads", r.threadPool.Size()).
			Stringer("took", time.Since(startTime).Round(time.Millisecond)).Msg("loaded the model")
		r.runners[key] = cpu.NewRunner(weights, r.kernels, r.threadPool)
	}
	return r.runners[key], nil
}

// getProgressWriter returns the writer for download progress bars: stderr if it is a terminal, and otherwise nil.
func getProgressWriter() io.Writer {
	if isTerminal(os.Stderr) {
		return os.Stderr
	}
	return nil
}
