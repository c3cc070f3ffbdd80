package testenv

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"
)

// CreateCertificate writes a new self-signed certificate for 127.0.0.1 and its key, and
// returns their paths.
func CreateCertificate(tb testing.TB) (certFile, keyFile string) {
	tb.Helper()
	assertNoError := func(err error) {
		if err != nil {
			tb.Fatal(err)
		}
	}
	publicKey, privateKey, err := ed25519.GenerateKey(nil)
	assertNoError(err)
	template := &x509.Certificate{
		NotAfter:    time.Now().Add(24 * time.Hour),
		IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
	}
	template.Subject.CommonName = "kvrelay test"
	certificateDER, err := x509.CreateCertificate(rand.Reader, template, template, publicKey, privateKey)
	assertNoError(err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(privateKey)
	assertNoError(err)

	directory := tb.TempDir()
	certFile, keyFile = filepath.Join(directory, "cert.pem"), filepath.Join(directory, "key.pem")
	assertNoError(os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certificateDER}), 0o600))
	assertNoError(os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600))
	return certFile, keyFile
}

// StartRedisTLS starts a server as [StartRedis] does, with an additional TLS port whose CA
// certificate is caFile. URL is the rediss:// URL of that port; Addr and Client use the
// plaintext port.
func StartRedisTLS(tb testing.TB, config ...string) (server *RedisServer, caFile string) {
	tb.Helper()
	caFile, keyFile := CreateCertificate(tb)
	port := FindFreePort(tb)
	server = StartRedis(tb, append([]string{
		fmt.Sprintf("tls-port %d\ntls-cert-file %q\ntls-key-file %q\ntls-auth-clients no", port, caFile, keyFile),
	}, config...)...)
	server.URL = "rediss://" + formatLoopbackAddress(port)
	return server, caFile
}
