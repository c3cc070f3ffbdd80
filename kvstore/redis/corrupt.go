package redis

import (
	"context"

	"kvrelay/kvstore"

	goredis "github.com/redis/go-redis/v9"
)

// ReplaceWithSet replaces the value of key with a Redis set. The drill command uses it to
// inject a wrong-type fault, which Put cannot produce.
func (s *Store) ReplaceWithSet(ctx context.Context, key kvstore.Key) error {
	var addCommand *goredis.IntCmd
	_, err := s.runBatch(ctx, batch{
		keyCount: 1,
		queueCommands: func(ctx context.Context, pipeline goredis.Pipeliner, _ int) {
			pipeline.Unlink(ctx, key.String())
			addCommand = pipeline.SAdd(ctx, key.String(), "drill")
			pipeline.PExpire(ctx, key.String(), s.ttl)
		},
		handleReplies: func(int) error { return addCommand.Err() },
	})
	return err
}
