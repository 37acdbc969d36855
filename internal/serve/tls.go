package serve

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"time"
)

// certificateAge is how long a certificate is used before its files are read again.
const certificateAge = 10 * time.Second

// LoadTLS returns a configuration that follows the renewal of its certificate. If clientCAFile is
// not empty, every client must have a certificate from an authority in it.
func LoadTLS(certFile, keyFile, clientCAFile string, log *slog.Logger) (*tls.Config, error) {
	if certFile == "" || keyFile == "" {
		return nil, errors.New("TLS needs both a certificate and its key")
	}
	cert, err := tls.LoadX509KeyPair(certFile, keyFile)
	if err != nil {
		return nil, fmt.Errorf("cannot load the TLS certificate: %w", err)
	}
	var mu sync.Mutex
	read := time.Now()
	config := &tls.Config{GetCertificate: func(*tls.ClientHelloInfo) (*tls.Certificate, error) {
		mu.Lock()
		defer mu.Unlock()
		if time.Since(read) > certificateAge {
			read = time.Now()
			if renewed, err := tls.LoadX509KeyPair(certFile, keyFile); err == nil {
				cert = renewed
			} else {
				log.Error("keeping the old TLS certificate", "error", err.Error())
			}
		}
		return new(cert), nil
	}}
	if clientCAFile == "" {
		return config, nil
	}
	authorities, err := os.ReadFile(clientCAFile) //nolint:gosec // the operator names it
	if err != nil {
		return nil, err
	}
	if config.ClientAuth, config.ClientCAs = tls.RequireAndVerifyClientCert, x509.NewCertPool(); !config.ClientCAs.AppendCertsFromPEM(authorities) {
		return nil, fmt.Errorf("%s has no certificate in PEM form", clientCAFile)
	}
	return config, nil
}
