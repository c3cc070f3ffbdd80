package redis

import (
	"context"
	"errors"
	"time"

	"kvrelay/internal/redisclient"
	"kvrelay/kvstore"

	goredis "github.com/redis/go-redis/v9"
)

const (
	// A call's timeout is [redisclient.BaseTimeout] plus the transfer time at
	// minBytesPerSecond, which is far below a healthy server's throughput.
	minBytesPerSecond = 10 << 20

	// Replies are buffered in the server's memory and count towards its maxmemory, so each
	// connection is limited to maxPipelineBytes. A larger value gets its own pipeline.
	maxPipelineBytes = 2 << 20

	// keyOverheadBytes is the size accounted for a key's commands, in addition to its value.
	// It also bounds the key count of a pipeline.
	keyOverheadBytes = 2 << 10
)

func getTransferTimeout(byteCount int) time.Duration {
	return redisclient.BaseTimeout + time.Duration(float64(byteCount)/minBytesPerSecond*float64(time.Second))
}

// A batch is an operation on keyCount keys, split into one or more pipelines.
type batch struct {
	keyCount int
	// getValueSize returns the size in bytes of key i's value. It is nil if no values are
	// transferred.
	getValueSize func(i int) int
	// queueCommands adds key i's commands to a pipeline.
	queueCommands func(ctx context.Context, pipeline goredis.Pipeliner, i int)
	// handleReplies processes key i's replies. An error aborts the batch.
	handleReplies func(i int) error
}

// runBatch executes batch and returns the number of keys whose replies were handled. Each
// pipeline, and the batch as a whole, has a timeout computed from its size.
func (s *Store) runBatch(ctx context.Context, batch batch) (handledCount int, err error) {
	startTime, totalBytes := time.Now(), 0
	for handledCount < batch.keyCount {
		endIndex, pipelineBytes := batch.findPipelineEnd(handledCount)
		totalBytes += pipelineBytes
		timeout := min(getTransferTimeout(pipelineBytes), getTransferTimeout(totalBytes)-time.Since(startTime))
		err := s.runOperation(ctx, timeout, func(ctx context.Context, session *redisclient.Session) error {
			pipeline := session.Pipeline()
			for i := handledCount; i < endIndex; i++ {
				batch.queueCommands(ctx, pipeline, i)
			}
			// Exec returns only the first error, which may affect a single key.
			commands, _ := pipeline.Exec(ctx)
			for _, command := range commands {
				if err := command.Err(); err != nil && !redisclient.IsReply(err) {
					return err
				}
			}
			return nil
		})
		if err != nil {
			return handledCount, err
		}
		for ; handledCount < endIndex; handledCount++ {
			if err := batch.handleReplies(handledCount); err != nil {
				return handledCount, err
			}
		}
	}
	return handledCount, nil
}

// findPipelineEnd returns the exclusive end index and the size of the pipeline that starts
// at startIndex.
func (b batch) findPipelineEnd(startIndex int) (endIndex, pipelineBytes int) {
	for endIndex = startIndex; endIndex < b.keyCount; endIndex++ {
		keyBytes := keyOverheadBytes
		if b.getValueSize != nil {
			keyBytes += b.getValueSize(endIndex)
		}
		if endIndex > startIndex && pipelineBytes+keyBytes > maxPipelineBytes {
			break
		}
		pipelineBytes += keyBytes
	}
	return endIndex, pipelineBytes
}

// runOperation calls [redisclient.Client.Attempt] and maps its ErrDown to
// [kvstore.ErrDown].
func (s *Store) runOperation(ctx context.Context, timeout time.Duration, operation func(context.Context, *redisclient.Session) error) error {
	err := s.client.Attempt(ctx, timeout, operation)
	if errors.Is(err, redisclient.ErrDown) {
		return kvstore.ErrDown
	}
	return err
}
