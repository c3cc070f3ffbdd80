package native

import (
	"context"
	"errors"
	"slices"

	"kvrelay/kvstore"
)

// A simulatedStore is the simulation's store. Before it processes each key, a call may suspend its
// transfer or fail.
type simulatedStore struct {
	*simulation
	values        map[kvstore.BlockHash][]byte
	writtenHashes []kvstore.BlockHash // every hash that was written, in order
}

// suspendKey is the context key of the function that suspends a transfer. A synchronous load has
// no such function.
type suspendKey struct{}

var errInjected = errors.New("injected failure")

func (s *simulatedStore) injectSuspensionOrFailure(ctx context.Context) error {
	if suspend, ok := ctx.Value(suspendKey{}).(func()); ok && s.drawBool(0.5) {
		suspend()
	}
	if s.drawBool(s.faultProbability) {
		return errInjected
	}
	return nil
}

func (s *simulatedStore) Lookup(ctx context.Context, keys []kvstore.Key) ([]int, error) {
	if err := s.injectSuspensionOrFailure(ctx); err != nil {
		return nil, err
	}
	sizes := make([]int, len(keys))
	for i, key := range keys {
		value, ok := s.values[key.Hash]
		if sizes[i] = len(value); !ok {
			sizes[i] = kvstore.Absent
		}
	}
	return sizes, nil
}

func (s *simulatedStore) Get(ctx context.Context, entries []kvstore.Entry) []error {
	errs := make([]error, len(entries))
	for i, entry := range entries {
		errs[i] = s.injectSuspensionOrFailure(ctx)
		value, ok := s.values[entry.Key.Hash]
		switch {
		case errs[i] != nil:
			copy(entry.Value, value[:len(value)/2])
		case !ok:
			errs[i] = kvstore.ErrVanished
		case len(value) != len(entry.Value):
			errs[i] = kvstore.ErrSize
		default:
			copy(entry.Value, value)
		}
	}
	return errs
}

func (s *simulatedStore) Put(ctx context.Context, entries []kvstore.Entry) error {
	for _, entry := range entries {
		if !slices.Equal(s.shape.Payload(entry.Value), s.expectedPayloads[entry.Key.Hash]) {
			s.failf("a saved payload differs from the expected one")
		}
		if err := s.injectSuspensionOrFailure(ctx); err != nil {
			return err
		}
		s.values[entry.Key.Hash], s.writtenHashes = slices.Clone(entry.Value), append(s.writtenHashes, entry.Key.Hash)
	}
	return nil
}

// corruptRandomValue injects one random fault: it clears the store, or deletes, truncates,
// extends, swaps or bit-flips a value.
func (s *simulatedStore) corruptRandomValue() {
	if len(s.writtenHashes) == 0 {
		return
	}
	targetHash, otherHash := s.writtenHashes[s.IntN(len(s.writtenHashes))], s.writtenHashes[s.IntN(len(s.writtenHashes))]
	value := s.values[targetHash]
	switch kind := s.IntN(20); {
	case kind == 0:
		clear(s.values)
	case kind < 4 || len(value) == 0:
		delete(s.values, targetHash)
	case kind < 6:
		s.values[targetHash] = value[:s.IntN(len(value))]
	case kind < 7:
		s.values[targetHash] = append(value, 0)
	case kind < 12:
		s.values[targetHash], s.values[otherHash] = s.values[otherHash], value
	default:
		value[s.IntN(len(value))] ^= 1 << s.IntN(8)
	}
}
