package redisclient_test

import (
	"context"
	"errors"
	"net"
	"slices"
	"testing"
	"time"

	"kvrelay/internal/redisclient"
	"kvrelay/internal/testenv"

	goredis "github.com/redis/go-redis/v9"
	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	goleak.VerifyTestMain(m)
}

func TestOnlyTimeoutMarksClientDown(t *testing.T) {
	server := testenv.StartRedis(t)
	client, err := redisclient.Open(t.Context(), redisclient.Options{URL: server.URL})
	if err != nil {
		t.Fatal(err)
	}
	defer client.Close()
	script := goredis.NewScript("return {ARGV[1] + 1}")

	if _, err := client.Eval(time.Minute, script, nil, "text"); !redisclient.IsReply(err) || !client.IsUp() {
		t.Errorf("a failing script returned %v, and Err is %v", err, client.Err())
	}
	if reply, err := client.Eval(time.Minute, script, nil, 41); err != nil || !slices.Equal(reply, []int64{42}) {
		t.Errorf("actual %v, %v, expected [42]", reply, err)
	}

	server.Suspend()
	for range 2 { // the second call gets the cause of the outage
		_, err := client.Eval(10*time.Millisecond, script, nil, 41)
		if netErr, ok := errors.AsType[net.Error](err); !ok || !netErr.Timeout() || client.GetSession() != nil {
			t.Errorf("actual %v, expected a timeout and no session", err)
		}
	}
	err = client.Attempt(t.Context(), time.Minute, func(context.Context, *redisclient.Session) error { return nil })
	if !errors.Is(err, redisclient.ErrDown) {
		t.Errorf("Attempt returned %v, expected ErrDown", err)
	}
}
