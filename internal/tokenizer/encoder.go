package tokenizer

import (
	"cmp"
	"context"
	"errors"
	"math"
	"slices"
)

// ErrTooManyTokens is the error of a BoundedEncoder for a text that exceeds its token limit.
var ErrTooManyTokens = errors.New("the text exceeds the token limit")

// A BoundedEncoder encodes like its Tokenizer, but stops when a context ends or a token limit is exceeded.
type BoundedEncoder struct {
	tokenizer     *Tokenizer
	ctx           context.Context
	maxTokenCount int
	cacheScope    CacheScope
}

// WithLimit returns an encoder whose methods fail with ErrTooManyTokens if the result would be longer than
// maxTokenCount, and with the cause of ctx if it ends. In both cases they skip the rest of the text.
func (t *Tokenizer) WithLimit(ctx context.Context, maxTokenCount int) BoundedEncoder {
	return BoundedEncoder{tokenizer: t, ctx: ctx, maxTokenCount: min(maxTokenCount, math.MaxInt32)}
}

// WithCache returns an encoder that has the same results, and reuses the tokens of the segments in scope.
func (e BoundedEncoder) WithCache(scope CacheScope) BoundedEncoder {
	e.cacheScope = scope
	return e
}

// Encode is [Tokenizer.Encode] within the encoder's limits.
func (e BoundedEncoder) Encode(text string, shouldAddSpecial bool) ([]int32, error) {
	if !shouldAddSpecial {
		return e.encodeText(nil, text, nil, trustAllSpans)
	}
	return e.encodeText(e.tokenizer.prefixIDs, text, e.tokenizer.suffixIDs, trustAllSpans)
}

// EncodeWithTrustedSpans is [Tokenizer.EncodeWithTrustedSpans] within the encoder's limits.
func (e BoundedEncoder) EncodeWithTrustedSpans(text string, trustedSpans []Span) ([]int32, error) {
	return e.encodeText(nil, text, nil, func(span Span) bool {
		i, isFound := slices.BinarySearchFunc(trustedSpans, span, func(a, b Span) int { return cmp.Compare(a.Start, b.Start) })
		return isFound && trustedSpans[i] == span
	})
}

func trustAllSpans(Span) bool { return true }

func (e BoundedEncoder) encodeText(prefixIDs []int32, text string, suffixIDs []int32, isTrusted func(Span) bool) ([]int32, error) {
	const bytesPerToken = 3 // an estimate, used only for the initial capacity
	t := e.tokenizer
	output := &tokenBuffer{ctx: e.ctx, maxTokenCount: e.maxTokenCount - len(suffixIDs)}
	output.tokenIDs = append(make([]int32, 0, max(0, min(len(text)/bytesPerToken, e.maxTokenCount))+8), prefixIDs...)
	encodeSegment := t.model.newWordEncoder(output)
	for _, split := range slices.Backward(t.splitters) {
		nextStage := encodeSegment
		encodeSegment = func(segment string) bool { return split(segment, nextStage) }
	}
	if t.metaspace != nil {
		nextStage, isFirstSegment := encodeSegment, true
		encodeSegment = func(segment string) bool {
			segment = t.metaspace.replaceSpaces(segment, isFirstSegment && len(output.tokenIDs) == len(prefixIDs))
			isFirstSegment = false
			return nextStage(segment)
		}
	}
	if output.checkLimits(contextCheckIntervalInBytes, 0) {
		t.rawTokens.splitText(text, isTrusted, output.appendAddedToken, func(segment string) bool {
			// Metaspace can treat the start of the text differently.
			cache, startIndex := e.cacheScope.Cache, len(output.tokenIDs)
			isCacheable := cache != nil && len(segment) >= minCachedSegmentBytes && (t.metaspace == nil || startIndex > len(prefixIDs))
			key := segmentKey{e.cacheScope.ID, t.digest, t.protectedTokens, segment}
			if isCacheable {
				if ids := cache.findIDs(key); ids != nil {
					output.tokenIDs = append(output.tokenIDs, ids...)
					return output.checkLimits(len(segment), 0)
				}
			}
			isTrustedInSegment := func(span Span) bool {
				isCacheable = false // The tokens depend on more than the segment.
				return isTrusted(span)
			}
			segment = t.normalizeText(segment, output)
			canContinue := output.err == nil && t.normalizedTokens.splitText(segment, isTrustedInSegment, output.appendAddedToken, encodeSegment)
			if canContinue && isCacheable {
				cache.storeIDs(key, output.tokenIDs[startIndex:])
			}
			return canContinue
		})
	}
	if output.err != nil {
		return nil, output.err
	}
	return append(output.tokenIDs, suffixIDs...), nil
}

// contextCheckIntervalInBytes is the amount of text that is encoded between two checks of the context.
const contextCheckIntervalInBytes = 16 << 10

// A tokenBuffer collects the output of one encoding and enforces its limits.
type tokenBuffer struct {
	tokenIDs           []int32
	ctx                context.Context
	maxTokenCount      int
	uncheckedByteCount int
	err                error
}

// checkLimits records that byteCount more bytes were encoded, and reports whether encoding can continue. The
// last tentativeTokenCount tokens do not count towards the token limit.
func (b *tokenBuffer) checkLimits(byteCount, tentativeTokenCount int) bool {
	b.uncheckedByteCount += byteCount
	switch {
	case b.err != nil:
	case len(b.tokenIDs)-tentativeTokenCount > b.maxTokenCount:
		b.err = ErrTooManyTokens
	case b.uncheckedByteCount >= contextCheckIntervalInBytes:
		b.uncheckedByteCount, b.err = 0, context.Cause(b.ctx)
	}
	return b.err == nil
}

func (b *tokenBuffer) appendAddedToken(id int32) bool {
	b.tokenIDs = append(b.tokenIDs, id)
	return b.checkLimits(1, 0)
}

func newUnlimitedBuffer() *tokenBuffer {
	return &tokenBuffer{ctx: context.Background(), maxTokenCount: math.MaxInt}
}
