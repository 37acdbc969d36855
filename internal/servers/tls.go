package servers

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"net"
	"os"
	"path/filepath"
	"time"
)

// A Secure is a server that also listens with TLS, under a certificate of its own.
type Secure struct {
	*Redis
	TLSAddr string
	Trust   *tls.Config // for clients
}

// Certificate writes a new self-signed certificate for 127.0.0.1, and its key, to a file. The pool trusts it.
func Certificate(file string) (*x509.CertPool, error) {
	public, private, _ := ed25519.GenerateKey(nil)
	template := &x509.Certificate{IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)}, NotAfter: time.Now().Add(time.Hour)}
	cert, certErr := x509.CreateCertificate(rand.Reader, template, template, public, private)
	key, keyErr := x509.MarshalPKCS8PrivateKey(private)
	text := append(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: key})...)
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM(text)
	return roots, errors.Join(certErr, keyErr, os.WriteFile(file, text, 0o600))
}

// StartSecure starts a server that keeps its certificate in dir. It asks clients for none, unless config says otherwise.
func StartSecure(dir string, config ...string) (*Secure, error) {
	file := filepath.Join(dir, "server.pem")
	roots, certErr := Certificate(file)
	port, portErr := FreePort()
	if err := errors.Join(certErr, portErr); err != nil {
		return nil, err
	}
	r, err := Start(append([]string{"tls-port " + port, "tls-cert-file " + file, "tls-key-file " + file, "tls-ca-cert-file " + file, "tls-auth-clients no"}, config...)...)
	if err != nil {
		return nil, err
	}
	s := &Secure{Redis: r, TLSAddr: "127.0.0.1:" + port, Trust: &tls.Config{RootCAs: roots}}
	return s, AwaitListener(s.TLSAddr)
}
