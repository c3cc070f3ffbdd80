package main

import (
	"strings"

	"github.com/alecthomas/kong"

	"kvrelay/internal/config"
	"kvrelay/internal/gateway"
)

// remoteModelFlags are the settings of one model of a gateway, and of its workers.
type remoteModelFlags struct {
	Prefill []string `name:"prefill" placeholder:"URL" help:"A prefill worker, or dns+http://NAME:PORT for every address of a name. Repeats."`
	Decode  []string `name:"decode" placeholder:"URL" help:"A decode worker, or a dns+http:// name of several. Repeats."`
	Worker  []string `name:"worker" placeholder:"URL" help:"A worker with both roles, or a dns+http:// name of several. Repeats."`
	backendFlags
	modelSourceFlags
	servingFlags
	MaxModelLen int `name:"max-model-len" placeholder:"N" help:"Context length, if it is to be shorter than the workers'."`
}

// backendFlags select the kind of worker that serves a model.
type backendFlags struct {
	Engine  config.Keyword `name:"engine" default:"native" enum:"${backends}" help:"What the workers are: native (kvrelay worker), vllm, or openai (any OpenAI-compatible server)."`
	Mode    config.Keyword `name:"mode" default:"auto" enum:"auto,tokens,passthrough" help:"For vllm: tokens (the gateway tokenizes), passthrough (requests are forwarded), or auto, which is tokens if that mode supports the model."`
	HandOff config.Keyword `name:"hand-off" default:"store" enum:"store,nixl" help:"For vllm: how a prompt gets to the decode worker: store (checksummed, by kvrelay's connector) or nixl."`
	LoRA    string         `name:"lora" placeholder:"NAME" help:"For vllm: the LoRA adapter of the model to serve. A worker that lacks it is refused."`

	WorkerModel       config.StringList `name:"worker-model" placeholder:"NAME" help:"For openai: a worker's name for the model. A worker with none of them is refused. Repeats. Default: --model, a served name, or the worker's only model."`
	WorkerConcurrency int               `name:"worker-concurrency" placeholder:"N" help:"For openai: requests that one worker runs at a time; the others wait in the gateway's queue. Default: llama-server's slots, or else 256."`

	WorkerAPIKey       config.Credential `name:"worker-api-key" placeholder:"KEY" help:"For vllm and openai: the key of this model's workers. The default for vllm is --worker-secret."`
	AllowedMediaDomain config.StringList `name:"allowed-media-domain" placeholder:"HOST" help:"For vllm and openai: a host from which clients may make a worker fetch media, or * for any URL. Repeats. Default: only inline data: URLs."`
}

func (f *remoteModelFlags) toRemoteModelConfig() gateway.RemoteModelConfig {
	return gateway.RemoteModelConfig{
		ModelConfig: f.toModelConfig(f.toModelSource()), MaxModelLen: f.MaxModelLen,
		PrefillURLs: f.Prefill, DecodeURLs: f.Decode, WorkerURLs: f.Worker, Backend: string(f.Engine),
		VLLM:   gateway.VLLMOptions{Mode: string(f.Mode), HandOff: string(f.HandOff), LoRA: f.LoRA},
		OpenAI: gateway.OpenAIOptions{WorkerModels: f.WorkerModel, WorkerConcurrency: f.WorkerConcurrency},
		HTTP:   gateway.HTTPWorkerOptions{APIKey: string(f.WorkerAPIKey), AllowedMediaDomains: f.AllowedMediaDomain},
	}
}

// getModelVars returns the values that the tags of [remoteModelFlags] interpolate.
func getModelVars(defaultModel string) kong.Vars {
	return kong.Vars{"model": defaultModel, "backends": strings.Join(gateway.ListBackends(), ",")}
}

// listFlagNames returns the names of the flags in a struct of model flags.
func listFlagNames(flags any) []string {
	return config.ListKeys(kong.Must(flags, getModelVars("")).Model.Node)
}
