package redisclient

import (
	"cmp"
	"context"
	"errors"
	"time"

	goredis "github.com/redis/go-redis/v9"
)

// Eval runs a script that returns integers. Exceeding timeout marks the client as down, as
// in [Client.Attempt]. While the client is down, Eval returns the cause of the outage
// immediately.
func (c *Client) Eval(timeout time.Duration, script *goredis.Script, keys []string, args ...any) (reply []int64, _ error) {
	err := c.Attempt(context.Background(), timeout, func(ctx context.Context, session *Session) (err error) {
		reply, err = script.Run(ctx, session.client, keys, args...).Int64Slice()
		return err
	})
	if errors.Is(err, ErrDown) {
		err = cmp.Or(c.Err(), err)
	}
	return reply, err
}
