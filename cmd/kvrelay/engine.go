package main

import (
	"math"

	"kvrelay/engine/native"
	"kvrelay/internal/config"
	"kvrelay/internal/modelspec"
)

// engineFlags set the limits and the load mode of a native engine.
type engineFlags struct {
	MaxModelLen int `name:"max-model-len" placeholder:"N" help:"Context length. Default: the model's, or as much as the page pool holds."`
	engineTuningFlags
}

type engineTuningFlags struct {
	KVLoad         config.Keyword `name:"kv-load" group:"tuning" enum:"async,sync" default:"async" help:"async suspends a sequence while its blocks load; sync blocks the step."`
	KVCacheTokens  int            `name:"kv-cache-tokens" group:"tuning" placeholder:"N" help:"Size of an engine's page pool. Default: 32768, or less if memory is short."`
	BlockSize      int            `name:"block-size" group:"tuning" default:"16" help:"Tokens in a block; a multiple of 16."`
	MaxBatchTokens int            `name:"max-batch-tokens" group:"tuning" default:"512" help:"Tokens that an engine computes in one step."`
	MaxSeqs        int            `name:"max-seqs" group:"tuning" default:"64" help:"Sequences that an engine runs at once."`
}

func (f *engineFlags) toLimits() native.Limits {
	return native.Limits{ContextLen: f.MaxModelLen, CacheTokens: f.KVCacheTokens, BlockSize: f.BlockSize, MaxBatchTokens: f.MaxBatchTokens, MaxSeqs: f.MaxSeqs}
}

// validateLimits checks the limits for a model of spec.
func (f *engineFlags) validateLimits(spec modelspec.Config) error {
	_, err := f.toLimits().ResolveDefaults(spec, maxPoolBytes)
	return err
}

// newPermissiveSpec returns a spec that admits every limit that is valid for some model.
func newPermissiveSpec() modelspec.Config {
	return modelspec.Config{ContextLen: math.MaxInt32, LayerCount: 1, KVHeadCount: 1, HeadSize: 64}
}
