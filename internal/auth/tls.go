package auth

import (
	"bytes"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"slices"
	"sync"
	"unicode"

	"golang.org/x/text/runes"
	"golang.org/x/text/transform"

	"github.com/tiercel/tiercel/internal/config"
)

// certificates holds the server's TLS files. It reads them again at each handshake, which costs far less
// than the handshake, and works however the files are replaced.
type certificates struct {
	files config.TLS
	log   *slog.Logger

	mu          sync.Mutex
	content     [][]byte // what config was built from
	config      *tls.Config
	lastProblem string
}

func loadCertificates(files config.TLS, log *slog.Logger) (*certificates, error) {
	c := &certificates{files: files, log: log}
	_, err := c.reload()
	return c, err
}

func (c *certificates) serverConfig() *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS12, GetConfigForClient: c.current}
}

// current returns the TLS settings for a new connection. It keeps the last good files while the new ones
// are unusable, as they are between the writes of a certificate and its key.
func (c *certificates) current(*tls.ClientHelloInfo) (*tls.Config, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	switch changed, err := c.reload(); {
	case err != nil && err.Error() != c.lastProblem:
		c.lastProblem = err.Error()
		c.log.Warn("keeping the previous TLS certificates", "error", err)
	case changed:
		c.lastProblem = ""
		c.log.Info("reloaded the TLS certificates", "expires", c.config.Certificates[0].Leaf.NotAfter)
	}
	return c.config, nil
}

func (c *certificates) reload() (changed bool, err error) {
	cert, certErr := readPEM("tls.cert.file", c.files.CertFile)
	key, keyErr := readPEM("tls.key.file", c.files.KeyFile)
	ca, caErr := readPEM("tls.client.ca.file", c.files.ClientCAFile)
	content := [][]byte{cert, key, ca}
	if err := errors.Join(certErr, keyErr, caErr); err != nil || slices.EqualFunc(content, c.content, bytes.Equal) {
		return false, err
	}
	pair, err := keyPair(cert, key)
	if err != nil {
		return false, fmt.Errorf("tls.cert.file=%s with tls.key.file=%s: %w", c.files.CertFile, c.files.KeyFile, err)
	}
	// Without session tickets, every new connection is checked against the current files.
	next := &tls.Config{MinVersion: tls.VersionTLS12, Certificates: pair, SessionTicketsDisabled: true}
	if c.files.ClientCAFile != "" {
		// The policy refuses a client with no certificate, except for health checks.
		next.ClientAuth = tls.VerifyClientCertIfGiven
		next.ClientCAs, err = authorities(ca)
		if err != nil {
			return false, fmt.Errorf("tls.client.ca.file=%s: %w", c.files.ClientCAFile, err)
		}
	}
	c.content, c.config = content, next
	return true, nil
}

// ClientFiles names a client's PEM files. Each is optional.
type ClientFiles struct {
	CAFile            string // left out, the system's authorities
	CertFile, KeyFile string
}

// ClientTLS returns a client's TLS settings. Its certificate is read anew for
// each connection.
func ClientTLS(files ClientFiles) (*tls.Config, error) {
	c := &tls.Config{MinVersion: tls.VersionTLS12}
	if files.CAFile != "" {
		ca, err := readPEM("the CA file", files.CAFile)
		if err != nil {
			return nil, err
		}
		c.RootCAs, err = authorities(ca)
		if err != nil {
			return nil, fmt.Errorf("the CA file %s: %w", files.CAFile, err)
		}
	}
	if files.CertFile == "" && files.KeyFile == "" {
		return c, nil
	}
	if files.CertFile == "" || files.KeyFile == "" {
		return nil, errors.New("a client certificate and its key need each other")
	}
	c.GetClientCertificate = func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return files.certificate() }
	_, err := files.certificate()
	return c, err
}

func (files ClientFiles) certificate() (*tls.Certificate, error) {
	cert, certErr := readPEM("the client certificate", files.CertFile)
	key, keyErr := readPEM("the client key", files.KeyFile)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, err
	}
	pair, err := keyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("the client certificate %s with the key %s: %w", files.CertFile, files.KeyFile, err)
	}
	return &pair[0], nil
}

func readPEM(name, path string) ([]byte, error) {
	if path == "" {
		return nil, nil
	}
	content, err := os.ReadFile(path)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	// A byte-order mark would hide the block that follows it, and joining files leaves one mid-text.
	content, _, err = transform.Bytes(runes.Remove(runes.In(unicode.Cf)), content)
	return content, err
}

func keyPair(cert, key []byte) ([]tls.Certificate, error) {
	if bytes.Contains(key, []byte("ENCRYPTED PRIVATE KEY")) || bytes.Contains(key, []byte("4,ENCRYPTED")) {
		return nil, errors.New("the key has a passphrase; remove it with openssl pkey")
	}
	pair, err := tls.X509KeyPair(cert, key)
	return []tls.Certificate{pair}, err
}

func authorities(pem []byte) (*x509.CertPool, error) {
	pool := x509.NewCertPool()
	if !pool.AppendCertsFromPEM(pem) {
		return nil, errors.New("it holds no PEM certificate")
	}
	return pool, nil
}
