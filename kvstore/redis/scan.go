package redis

import (
	"context"

	"kvrelay/internal/redisclient"
	"kvrelay/kvstore"

	goredis "github.com/redis/go-redis/v9"
)

const (
	scanCount     = 512  // the COUNT argument of SCAN
	maxNamespaces = 1000 // limit on len(Stats.Namespaces)
)

// A ProgressFunc is called after each scan page with the number of keys in that page.
type ProgressFunc func(keyCount int)

// scanKeys calls visitPage for pages of key names. Every key that starts with
// [kvstore.KeyPrefix] and exists for the whole scan is included. As with SCAN, a key may be
// repeated.
func (s *Store) scanKeys(ctx context.Context, onProgress ProgressFunc, visitPage func(names []string) error) error {
	return s.forEachMaster(ctx, func(master *goredis.Client) error {
		for cursor := uint64(0); ; {
			var names []string
			err := s.runOperation(ctx, redisclient.BaseTimeout, func(ctx context.Context, _ *redisclient.Session) (err error) {
				names, cursor, err = master.Scan(ctx, cursor, kvstore.KeyPrefix+"*", scanCount).Result()
				return err
			})
			if err != nil {
				return err
			}
			if err := visitPage(names); err != nil {
				return err
			}
			onProgress(len(names))
			if cursor == 0 {
				return nil
			}
		}
	})
}

func (s *Store) forEachMaster(ctx context.Context, visitMaster func(*goredis.Client) error) error {
	var masters []*goredis.Client
	err := s.runOperation(ctx, redisclient.BaseTimeout, func(ctx context.Context, session *redisclient.Session) (err error) {
		masters, err = session.FindMasters(ctx)
		return err
	})
	if err != nil {
		return err
	}
	for _, master := range masters {
		if err := visitMaster(master); err != nil {
			return err
		}
	}
	return nil
}

// Usage counts blocks and the bytes of their values.
type Usage struct {
	BlockCount int
	ByteCount  int64
}

func (u Usage) addBlock(size int) Usage {
	return Usage{u.BlockCount + 1, u.ByteCount + int64(size)}
}

// Stats summarizes a store's contents.
type Stats struct {
	Total Usage
	// Namespaces contains the first 1,000 namespaces that the scan found.
	Namespaces map[kvstore.Namespace]Usage
	// Other counts the blocks in all further namespaces, and keys with malformed names.
	Other Usage
}

// CollectStats counts the store's blocks, without reading them or renewing their TTL.
func (s *Store) CollectStats(ctx context.Context, onProgress ProgressFunc) (Stats, error) {
	stats := Stats{Namespaces: make(map[kvstore.Namespace]Usage)}
	err := s.scanKeys(ctx, onProgress, func(names []string) error {
		sizes, err := s.fetchSizes(ctx, names, keepTTL)
		for i, size := range sizes {
			if size != kvstore.Absent {
				stats.recordBlock(names[i], size)
			}
		}
		return err
	})
	return stats, err
}

func (s *Stats) recordBlock(name string, size int) {
	s.Total = s.Total.addBlock(size)
	key, err := kvstore.ParseKey(name)
	if usage, isTracked := s.Namespaces[key.Namespace]; err == nil && (isTracked || len(s.Namespaces) < maxNamespaces) {
		s.Namespaces[key.Namespace] = usage.addBlock(size)
	} else {
		s.Other = s.Other.addBlock(size)
	}
}

// Purge removes every key that starts with [kvstore.KeyPrefix]. removedCount is valid even
// if err is not nil.
func (s *Store) Purge(ctx context.Context, onProgress ProgressFunc) (removedCount int, err error) {
	err = s.scanKeys(ctx, onProgress, func(names []string) error {
		pageRemovedCount, err := s.unlinkKeys(ctx, names)
		removedCount += pageRemovedCount
		return err
	})
	return removedCount, err
}
