package httpserver

import (
	"testing"

	"kvrelay/internal/testenv"
)

func TestResolveAddressSyntaxVariants(t *testing.T) {
	for address, expected := range map[string]struct {
		url        string
		isLoopback bool
	}{
		"8000":                   {"http://127.0.0.1:8000", true},
		"localhost:8000":         {"http://127.0.0.1:8000", true},
		"http://127.0.0.2:8000/": {"http://127.0.0.2:8000", true},
		"[::1]:8000":             {"http://[::1]:8000", true},
		":8000":                  {"http://127.0.0.1:8000", false},
		"0.0.0.0:8000":           {"http://127.0.0.1:8000", false},
		"[::]:8000":              {"http://127.0.0.1:8000", false},
		"192.0.2.1:8000":         {"http://192.0.2.1:8000", false},
	} {
		addr, err := ResolveAddress(address)
		if err != nil {
			t.Fatalf("%s: %v", address, err)
		}
		if url, isAllowed := FormatLocalURL(addr), (ExposurePolicy{}).CheckAddress(addr) == nil; url != expected.url || isAllowed != expected.isLoopback {
			t.Errorf("%s: actual %s, allowed with no key: %t", address, url, isAllowed)
		}
	}
	for _, address := range []string{"", "localhost", "0.0.0.0", "127.0.0.1:", "70000", ":-1", ":http", "::1", "https://localhost:8000"} {
		_, err := Listen("--admin-listen", address, ExposurePolicy{})
		testenv.AssertError(t, err, "--admin-listen", "write HOST:PORT")
	}
}

func TestListenReportsPortInUse(t *testing.T) {
	listener, err := Listen("--listen", "0", ExposurePolicy{})
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	if !listener.IsLoopback {
		t.Error("an address without a host is not bound to loopback")
	}
	_, err = Listen("--listen", listener.Addr().String(), ExposurePolicy{})
	testenv.AssertError(t, err, "--listen", listener.Addr().String(), "the port is already in use")
}
