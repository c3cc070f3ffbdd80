package drill

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"kvrelay/kvstore"
)

// A hookedStore wraps the store of a scenario's engines. It records the keys that they write, and
// has hooks for fault injection, which may be set only while no engine is running.
type hookedStore struct {
	Store
	afterLookup func(keys []kvstore.Key)
	afterGet    func(entries []kvstore.Entry)
	beforePut   func()

	mu          sync.Mutex
	writtenKeys map[kvstore.Key]bool
	lastPutErr  error // the error of the latest Put that failed
}

func (s *hookedStore) Lookup(ctx context.Context, keys []kvstore.Key) ([]int, error) {
	sizes, err := s.Store.Lookup(ctx, keys)
	if s.afterLookup != nil {
		s.afterLookup(keys)
	}
	return sizes, err
}

func (s *hookedStore) Get(ctx context.Context, entries []kvstore.Entry) []error {
	errs := s.Store.Get(ctx, entries)
	if s.afterGet != nil {
		s.afterGet(entries)
	}
	return errs
}

func (s *hookedStore) Put(ctx context.Context, entries []kvstore.Entry) error {
	if s.beforePut != nil {
		s.beforePut()
	}
	err := s.Store.Put(ctx, entries)
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, entry := range entries {
		s.writtenKeys[entry.Key] = true
	}
	if err != nil {
		s.lastPutErr = err
	}
	return err
}

// deleteWrittenKeys deletes writtenKeys. It uses its own context, so it also works after the drill
// is cancelled.
func (s *hookedStore) deleteWrittenKeys() error {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	return s.Delete(ctx, slices.Collect(maps.Keys(s.writtenKeys)))
}
