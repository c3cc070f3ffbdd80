package redisclient

import (
	"testing"
	"time"

	"kvrelay/internal/testenv"
)

func TestWriteAfterResetReportsTheCertificateAlert(t *testing.T) {
	trustedCertFile, _ := testenv.CreateCertificate(t)
	server, caFile := testenv.StartRedisTLS(t, "tls-auth-clients yes", "tls-ca-cert-file "+trustedCertFile)
	target, err := newTarget(Options{URL: server.URL, CAFile: caFile})
	if err != nil {
		t.Fatal(err)
	}
	conn, err := target.dialTLS(t.Context(), "tcp", target.addrs[0])
	if err != nil {
		t.Fatal(err)
	}
	defer conn.Close()
	for err = conn.SetDeadline(time.Now().Add(time.Minute)); err == nil; {
		_, err = conn.Write([]byte("PING\r\n"))
	}
	if !isClientCertificateAlert(err) {
		t.Errorf("actual error %v, expected the server's alert", err)
	}
}
