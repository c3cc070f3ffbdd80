package main

import (
	"cmp"
	"net"
	"strings"
	"testing"

	"kvrelay/internal/httpserver"
	"kvrelay/internal/testenv"
)

// The test calls the exposure policies directly and binds no socket.
func TestNonLoopbackListenerRequiresItsOwnKey(t *testing.T) {
	const (
		noError  = ""
		apiErr   = "set --api-key, or --no-auth api"
		adminErr = "set --admin-key, or --no-auth admin"
	)
	for flags, expected := range map[string][2]string{
		"":                              {apiErr, adminErr},
		"--api-key=s3cret":              {noError, adminErr},
		"--admin-key=s3cret":            {apiErr, noError},
		"--no-auth api":                 {noError, adminErr},
		"--no-auth admin":               {apiErr, noError},
		"--no-auth api --no-auth admin": {noError, noError},
	} {
		access := mustParse(t, strings.Fields("serve "+flags)...).Serve.toAccessConfig()
		for i, policy := range []httpserver.ExposurePolicy{access.GetAPIPolicy(), access.GetAdminPolicy()} {
			if err := policy.CheckAddress(&net.TCPAddr{IP: net.IPv4zero}); err != nil || expected[i] != noError {
				testenv.AssertError(t, err, cmp.Or(expected[i], "no error"))
			}
		}
	}
	for _, keys := range []string{",s3cret", "", " "} {
		_, err := parseArgs(&cli{}, []string{"serve", "--api-key", keys})
		testenv.AssertError(t, err, "--api-key", "is empty")
	}
}

func TestNonLoopbackWorkerRequiresSecret(t *testing.T) {
	for flags, isAllowed := range map[string]bool{"": false, "--no-auth api": false, "--no-auth worker": true, "--worker-secret s3cret": true} {
		var root cli
		if _, err := parseArgs(&root, strings.Fields("worker "+flags)); err != nil {
			t.Fatal(err)
		}
		if err := root.Worker.getExposurePolicy().CheckAddress(&net.TCPAddr{IP: net.IPv4(192, 0, 2, 1)}); (err == nil) != isAllowed {
			t.Errorf("%q: %v", flags, err)
		}
	}
}
