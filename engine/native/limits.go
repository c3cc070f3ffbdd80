package native

import (
	"cmp"
	"fmt"

	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/paged"
	"kvrelay/internal/modelspec"
)

// Limits are the capacities of an engine.
type Limits struct {
	ContextLen     int // maximum sequence length, in tokens
	CacheTokens    int // capacity of the page pool, in tokens
	BlockSize      int // tokens per block and per page
	MaxBatchTokens int // maximum number of tokens computed in one step
	MaxSeqs        int // maximum number of running sequences
}

const (
	defaultCacheTokens = 32768
	maxBlockSize       = 1024
	maxCacheTokens     = 1 << 30 // exceeds any machine's memory, yet a size in bytes cannot overflow
)

// ResolveDefaults returns l with defaults for a ContextLen or CacheTokens that is 0. The default
// page pool takes at most maxPoolBytes, unless ContextLen requires more.
func (l Limits) ResolveDefaults(spec modelspec.Config, maxPoolBytes int) (Limits, error) {
	if err := l.validateBlockSize(); err != nil {
		return l, err
	}
	maxPoolTokens := maxPoolBytes / paged.GetBlockShape(spec, l.BlockSize).Size() * l.BlockSize
	l.CacheTokens = cmp.Or(l.CacheTokens, max(min(defaultCacheTokens, maxPoolTokens), kernel.RoundUp(max(l.ContextLen, 1), l.BlockSize)))
	l.ContextLen = cmp.Or(l.ContextLen, min(spec.ContextLen, max(l.getPageCount(), 1)*l.BlockSize))
	return l, l.validate(spec.ContextLen)
}

func (l Limits) getPageCount() int { return l.CacheTokens / l.BlockSize }

func (l Limits) validateBlockSize() error {
	if l.BlockSize <= 0 || l.BlockSize > maxBlockSize || l.BlockSize%kernel.Tile != 0 {
		return fmt.Errorf("--block-size is %d: use a multiple of %d, up to %d", l.BlockSize, kernel.Tile, maxBlockSize)
	}
	return nil
}

func (l Limits) validate(modelContextLen int) error {
	if err := l.validateBlockSize(); err != nil {
		return err
	}
	switch {
	case l.MaxBatchTokens < 1:
		return fmt.Errorf("--max-batch-tokens is %d: use 1 or more", l.MaxBatchTokens)
	case l.MaxSeqs < 1:
		return fmt.Errorf("--max-seqs is %d: use 1 or more", l.MaxSeqs)
	case l.ContextLen < 1 || l.ContextLen > modelContextLen:
		return fmt.Errorf("--max-model-len is %d: use 1 to %d, which is the model's context length", l.ContextLen, modelContextLen)
	case l.CacheTokens > maxCacheTokens:
		return fmt.Errorf("--kv-cache-tokens is %d: use at most %d", l.CacheTokens, maxCacheTokens)
	case l.getPageCount()*l.BlockSize < l.ContextLen:
		return fmt.Errorf("--kv-cache-tokens %d cannot hold one sequence of %d tokens: raise it to %d, or lower --max-model-len",
			l.CacheTokens, l.ContextLen, kernel.RoundUp(l.ContextLen, l.BlockSize))
	}
	return nil
}
