package httpserver

import (
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"
)

func TestServerErrorsAreLoggedAsWarnings(t *testing.T) {
	var log strings.Builder
	newHTTPServer(nil, zerolog.New(&log)).ErrorLog.Print("accept failed")
	if expected := `{"level":"warn","message":"accept failed"}` + "\n"; log.String() != expected {
		t.Errorf("actual %q", &log)
	}
}

// The API sets the deadlines on bodies and on each write, and its tests cover them.
func TestTimeoutsAllowIdleConnectionsAndLongStreams(t *testing.T) {
	const balancerIdleTimeout = time.Minute // of nginx and ALB
	server := newHTTPServer(nil, zerolog.Nop())
	if server.IdleTimeout <= balancerIdleTimeout || server.ReadHeaderTimeout == 0 || server.ReadTimeout != 0 || server.WriteTimeout != 0 {
		t.Errorf("idle %v, headers %v, whole request %v, whole response %v", server.IdleTimeout, server.ReadHeaderTimeout, server.ReadTimeout, server.WriteTimeout)
	}
}
