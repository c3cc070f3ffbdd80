package web

import (
	"slices"

	"kvrelay/engine"
	"kvrelay/engine/pool"
)

const (
	maxStages      = 6  // Beyond it the second stage is dropped, which keeps the first and the latest ones.
	maxBlockRanges = 64 // per stage
)

// A trace holds the timing and cache counters of one sequence.
type trace struct {
	Choice           int          `json:"choice"`
	PromptTokens     int          `json:"promptTokens"` // an estimate for a forwarded request
	CompletionTokens int          `json:"completionTokens"`
	EndTime          milliseconds `json:"endTimeMs"`
	Stages           []stage      `json:"stages"`

	CachedTokens     int `json:"cachedTokens,omitzero"`
	BlocksLoaded     int `json:"blocksLoaded,omitzero"`
	BlocksBad        int `json:"blocksBad,omitzero"`
	TokensRecomputed int `json:"tokensRecomputed,omitzero"`
	Preemptions      int `json:"preemptions,omitzero"`
	Failovers        int `json:"failovers,omitzero"`

	HasEnded          bool `json:"hasEnded"`
	HasEmptyHandOff   bool `json:"hasEmptyHandOff,omitzero"`
	HasLostWorker     bool `json:"hasLostWorker,omitzero"`     // it ended because its last worker was lost
	LacksBlockLookups bool `json:"lacksBlockLookups,omitzero"` // the backend reports no block lookups
	LacksTokenTimes   bool `json:"lacksTokenTimes,omitzero"`   // the worker sends the whole response at once
	isFailoverPending bool // the next stage is a failover
}

// A stage is the part of a trace that one worker ran.
type stage struct {
	Role             engine.Role  `json:"role"`
	Worker           string       `json:"worker"`
	StartLen         int          `json:"startLen"` // the sequence length at the start of the stage
	CompletionTokens int          `json:"completionTokens"`
	StartTime        milliseconds `json:"startTimeMs"`
	FirstTokenTime   milliseconds `json:"firstTokenTimeMs"`
	LastTokenTime    milliseconds `json:"lastTokenTimeMs"`
	// BlockRanges are the cached, loaded and bad blocks that were reported before the stage's first token.
	BlockRanges []blockRange `json:"blockRanges"`
	IsTruncated bool         `json:"isTruncated"` // ranges beyond maxBlockRanges were dropped
	IsFailover  bool         `json:"isFailover,omitzero"`
}

type blockRange struct {
	FirstIndex int    `json:"firstIndex"`
	BlockCount int    `json:"blockCount"`
	Result     string `json:"result"`
}

// These lookup results are also the page's CSS class names.
const (
	resultCached = "cached"
	resultLoaded = "loaded"
	resultBad    = "bad"
)

func (t *trace) startStage(started engine.Stage, now milliseconds) {
	switch len(t.Stages) {
	case 0:
		t.Stages = make([]stage, 0, 2)
	case maxStages:
		t.Stages = slices.Delete(t.Stages, 1, 2)
	}
	t.Stages = append(t.Stages, stage{
		Role: started.Role, Worker: started.Worker, StartLen: t.PromptTokens + t.CompletionTokens, StartTime: now, IsFailover: t.isFailoverPending,
	})
	t.isFailoverPending = false
}

// getCurrentStage returns the latest stage, or nil if none has started.
func (t *trace) getCurrentStage() *stage {
	if len(t.Stages) == 0 {
		return nil
	}
	return &t.Stages[len(t.Stages)-1]
}

func (t *trace) recordLookup(lookup engine.BlockRange) {
	currentStage := t.getCurrentStage()
	if currentStage == nil || currentStage.CompletionTokens > 0 {
		return
	}
	newRange := blockRange{FirstIndex: lookup.FirstIndex, BlockCount: lookup.BlockCount}
	switch lookup.Result {
	case engine.LookupCached:
		newRange.Result = resultCached
	case engine.LookupLoaded:
		newRange.Result = resultLoaded
	case engine.LookupBad:
		newRange.Result = resultBad
	default:
		return
	}
	// Merge adjacent ranges: blocks that another sequence in the batch has just computed are reported individually.
	if lastIndex := len(currentStage.BlockRanges) - 1; lastIndex >= 0 && currentStage.BlockRanges[lastIndex].Result == newRange.Result && currentStage.BlockRanges[lastIndex].FirstIndex+currentStage.BlockRanges[lastIndex].BlockCount == newRange.FirstIndex {
		currentStage.BlockRanges[lastIndex].BlockCount += newRange.BlockCount
	} else if currentStage.IsTruncated = currentStage.IsTruncated || len(currentStage.BlockRanges) == maxBlockRanges; !currentStage.IsTruncated {
		currentStage.BlockRanges = append(currentStage.BlockRanges, newRange)
	}
}

func (t *trace) addCounters(counters engine.Counters) {
	t.CachedTokens += counters.CachedTokens
	t.BlocksLoaded += counters.BlocksLoaded
	t.BlocksBad += counters.BlocksBad
	t.TokensRecomputed += counters.TokensRecomputed
	t.Preemptions += counters.Preemptions
	t.Failovers += counters.Failovers
	t.isFailoverPending = t.isFailoverPending || counters.Failovers > 0
}

// getUsage returns the sequence's part of its request's usage. Additional choices only reuse the prompt of choice 0.
func (t *trace) getUsage() tokenUsage {
	if t.Choice > 0 {
		return tokenUsage{CompletionTokens: t.CompletionTokens}
	}
	return tokenUsage{max(t.PromptTokens, t.CachedTokens), t.CachedTokens, t.CompletionTokens}
}

func (t *trace) recordToken(now milliseconds) {
	t.CompletionTokens++
	if currentStage := t.getCurrentStage(); currentStage != nil {
		if currentStage.CompletionTokens++; currentStage.CompletionTokens == 1 {
			currentStage.FirstTokenTime = now
		}
		currentStage.LastTokenTime = now
	}
}

// isHandOffPending reports whether the next token is the first after a prefill stage's token.
// It is false without block lookups, because then nothing shows what the hand-off has loaded.
func (t *trace) isHandOffPending() bool {
	return t.CompletionTokens == 1 && !t.LacksBlockLookups && slices.ContainsFunc(t.Stages, func(s stage) bool { return s.Role == engine.Prefill && s.CompletionTokens == 1 })
}

// isHandOffEmpty reports whether the current stage lacked full blocks of the prompt and loaded none from the store.
func (t *trace) isHandOffEmpty(model Model) bool {
	currentStage, cachedBlockCount := t.getCurrentStage(), 0
	for _, blocks := range currentStage.BlockRanges {
		switch blocks.Result {
		case resultLoaded:
			return false
		case resultCached:
			cachedBlockCount += blocks.BlockCount
		}
	}
	return !currentStage.IsTruncated && slices.ContainsFunc(model.Members(), func(member pool.Member) bool {
		return member.Name == currentStage.Worker && (cachedBlockCount+1)*member.BlockSize <= t.PromptTokens
	})
}

func (t *trace) clone() trace {
	copied := *t
	copied.Stages = slices.Clone(t.Stages)
	for i := range copied.Stages {
		copied.Stages[i].BlockRanges = slices.Clone(copied.Stages[i].BlockRanges)
	}
	return copied
}
