package fake

import (
	"context"
	"slices"

	"kvrelay/engine"
)

// EmitContinuation is [EmitTokens] with the ids that getNextIDs returns for the request. They follow its Generated tokens.
func EmitContinuation(getNextIDs func(engine.Request) []int32) Script {
	return func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
		EmitTokens(slices.Concat(req.Generated, getNextIDs(req))...)(ctx, req, yield)
	}
}
