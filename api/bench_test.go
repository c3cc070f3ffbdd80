package api

import (
	"context"
	"net/http/httptest"
	"strings"
	"testing"

	"kvrelay/engine"
	"kvrelay/internal/inference/fake"

	"github.com/rs/zerolog"
)

// BenchmarkStream streams a chat completion over TCP. One operation is one token.
// In paced mode each token has its own write; in burst mode tokens share writes.
func BenchmarkStream(b *testing.B) {
	for _, mode := range []string{"burst", "paced"} {
		b.Run(mode, func(b *testing.B) {
			event, received := fake.NewTokenEvent("a"), make(chan struct{}, 1)
			model := fake.NewModel(&fake.Engine{TB: b, Script: func(ctx context.Context, req engine.Request, yield func(*engine.Event, error) bool) {
				for range b.N {
					yield(&event, nil)
					if mode == "paced" {
						<-received
					}
				}
				fake.EmitTokens()(ctx, req, yield)
			}})
			handler := New(Config{Log: zerolog.Nop()})
			handler.SetModels(model)
			server := httptest.NewServer(handler)
			defer server.Close()

			b.ReportAllocs()
			b.ResetTimer()
			resp, err := server.Client().Post(server.URL+chatPath, "", strings.NewReader(`{`+helloMessages+`,"stream":true}`))
			if err != nil {
				b.Fatal(err)
			}
			defer resp.Body.Close()
			for buffer := make([]byte, 64<<10); ; {
				if _, err := resp.Body.Read(buffer); err != nil {
					break
				}
				select {
				case received <- struct{}{}:
				default:
				}
			}
		})
	}
}
