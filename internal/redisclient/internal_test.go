package redisclient

import (
	"slices"
	"testing"
	"time"
)

func TestParseURLNormalizesSupportedForms(t *testing.T) {
	for rawURL, expected := range map[string]string{
		"redis://cache":                                   "redis://cache:6379",
		"REDIS://cache:7000/":                             "redis://cache:7000",
		"redis://cache/0":                                 "redis://cache:6379",
		"rediss://user:p@ss@cache/2/":                     "rediss://cache:6379/2",
		"redis://[::1],[::1]:7001, c":                     "redis://[::1]:6379,[::1]:7001,c:6379",
		"redis+sentinel://:pw@a,b:1/main":                 "redis+sentinel://a:26379,b:1/main",
		"rediss+sentinel://a/main/3?sentinel_password=pw": "rediss+sentinel://a:26379/main/3",
	} {
		if target, err := parseURL(rawURL, defaultFlagName); err != nil || target.String() != expected {
			t.Errorf("parseURL(%s) returned %v, %v, expected %s", rawURL, target, err, expected)
		}
	}
}

func TestBackoffDoublesAndResets(t *testing.T) {
	var backoff backoff
	var delaySeconds []int
	now := time.Now()
	for range 7 {
		delay := backoff.computeNextDelay(now)
		delaySeconds = append(delaySeconds, int(delay.Seconds()))
		now = now.Add(delay + BaseTimeout)
	}
	delaySeconds = append(delaySeconds, int(backoff.computeNextDelay(now.Add(time.Minute)).Seconds()))
	if expected := []int{1, 2, 4, 8, 16, 30, 30, 1}; !slices.Equal(delaySeconds, expected) {
		t.Errorf("delays in seconds: actual %v, expected %v", delaySeconds, expected)
	}
}
