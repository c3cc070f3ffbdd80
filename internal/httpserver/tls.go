package httpserver

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"os"
	"strings"
)

// loadCertificate returns nil if both paths are empty, which disables TLS.
func loadCertificate(certFile, keyFile string) (*tls.Certificate, error) {
	if (certFile == "") != (keyFile == "") {
		return nil, errors.New("give both --tls-cert and --tls-key, or neither")
	}
	if certFile == "" {
		return nil, nil
	}
	certificate, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		return nil, fmt.Errorf("--tls-cert and --tls-key: %w", err)
	}
	return &certificate, nil
}

// LoadCAConfig returns a client configuration that trusts only the PEM certificates
// at path. If path is empty it returns nil, which selects the system's roots.
func LoadCAConfig(path string) (*tls.Config, error) {
	if path == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	roots := x509.NewCertPool()
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("%s contains no PEM certificate", path)
	}
	return &tls.Config{RootCAs: roots}, nil
}

// ToHTTPS replaces the http scheme of url by https.
func ToHTTPS(url string) string { return strings.Replace(url, "http://", "https://", 1) }
