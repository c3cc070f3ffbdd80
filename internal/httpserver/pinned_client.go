package httpserver

import (
	"bytes"
	"crypto/tls"
	"encoding/pem"
	"fmt"
	"os"
)

// NewPinnedClientConfig returns a client configuration that accepts only a server with the first certificate
// in certFile. It authenticates a server at a local address, which that certificate does not name.
func NewPinnedClientConfig(certFile string) (*tls.Config, error) {
	data, err := os.ReadFile(certFile)
	if err != nil {
		return nil, err
	}
	block, remainder := pem.Decode(bytes.TrimPrefix(data, []byte("\uFEFF")))
	for block != nil && block.Type != "CERTIFICATE" {
		block, remainder = pem.Decode(remainder)
	}
	if block == nil {
		return nil, fmt.Errorf("%s contains no PEM certificate", certFile)
	}
	return &tls.Config{InsecureSkipVerify: true, VerifyConnection: func(state tls.ConnectionState) error {
		if !bytes.Equal(state.PeerCertificates[0].Raw, block.Bytes) {
			return fmt.Errorf("the server's certificate is not the one in %s", certFile)
		}
		return nil
	}}, nil
}
