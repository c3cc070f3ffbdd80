package redisclient

import (
	"bytes"
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"syscall"

	goredis "github.com/redis/go-redis/v9"
)

// The files are read for each new connection, not for each session. Redis keeps authenticated
// connections after a rotation, so a session stays up while its pool opens further ones.

// readCredentials returns the user and password of the data nodes.
func (t *target) readCredentials(context.Context) (username, password string, _ error) {
	if t.passwordFile == "" {
		return t.credentials.username, t.credentials.password, nil
	}
	content, err := t.readTextFile("password-file", t.passwordFile)
	if password = strings.TrimRight(string(content), "\r\n"); err == nil && password == "" {
		err = t.flagName.newSetupError("--store-password-file: %s is empty: it must contain the password", t.passwordFile)
	}
	return t.credentials.username, password, err
}

// readTLSConfig returns a copy of tlsConfig with the current certificates.
func (t *target) readTLSConfig() (*tls.Config, error) {
	tlsConfig := t.tlsConfig.Clone()
	if t.caFile != "" {
		content, err := t.readTextFile("ca", t.caFile)
		if err != nil {
			return nil, err
		}
		if tlsConfig.RootCAs = x509.NewCertPool(); !tlsConfig.RootCAs.AppendCertsFromPEM(content) {
			return nil, t.flagName.newSetupError("--store-ca: %s contains no certificate: specify a PEM file", t.caFile)
		}
	}
	if t.certFile != "" {
		certPEM, certErr := t.readTextFile("cert", t.certFile)
		keyPEM, keyErr := t.readTextFile("key", t.keyFile)
		if err := cmp.Or(certErr, keyErr); err != nil {
			return nil, err
		}
		certificate, err := tls.X509KeyPair(certPEM, keyPEM)
		if err != nil {
			return nil, t.flagName.newSetupError("--store-cert and --store-key must be a PEM certificate and its unencrypted key (%v)", err)
		}
		// With Certificates, crypto/tls sends none if the server lists other CAs, and the server's alert hides the cause.
		tlsConfig.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return &certificate, nil }
	}
	return tlsConfig, nil
}

// readTextFile returns the content at path without a byte order mark. Its error names the flag that ends in flagSuffix.
func (t *target) readTextFile(flagSuffix, path string) ([]byte, error) {
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, t.flagName.newSetupError("--store-%s: %v", flagSuffix, err)
	}
	return bytes.TrimPrefix(content, []byte("\uFEFF")), nil
}

// dialTLS connects to a data node or a Sentinel.
func (t *target) dialTLS(ctx context.Context, network, addr string) (net.Conn, error) {
	tlsConfig, err := t.readTLSConfig()
	if err != nil {
		return nil, err
	}
	conn, err := goredis.NewDialer(&goredis.Options{DialTimeout: BaseTimeout, TLSConfig: tlsConfig})(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	return alertConn{conn.(*tls.Conn)}, nil
}

// An alertConn reports the server's alert in place of a failed write. In TLS 1.3, the server rejects a client
// certificate after the client's handshake has returned, so the first write races with the connection's reset.
type alertConn struct{ *tls.Conn }

func (c alertConn) Write(data []byte) (int, error) {
	byteCount, err := c.Conn.Write(data)
	if errors.Is(err, syscall.ECONNRESET) || errors.Is(err, syscall.EPIPE) {
		if _, readErr := c.Read(make([]byte, 1)); isClientCertificateAlert(readErr) {
			err = readErr
		}
	}
	return byteCount, err
}

// isClientCertificateAlert reports whether err is the server's rejection of a client certificate, or of its absence.
// crypto/tls does not export the type of a received alert. In TLS 1.2, a missing certificate is a handshake failure.
func isClientCertificateAlert(err error) bool {
	opErr, ok := errors.AsType[*net.OpError](err)
	return ok && opErr.Op == "remote error" &&
		slices.ContainsFunc([]string{"certificate", "handshake failure", "error decrypting message"}, func(text string) bool { return strings.Contains(opErr.Error(), text) })
}
