package s3core

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
)

var (
	bucketName = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{1,61}[A-Za-z0-9]$`)
	regionName = regexp.MustCompile(`^[A-Za-z0-9_-]+$`)
)

// Session is a checked configuration with its credentials and connections.
type Session struct {
	// Config has its defaults filled in. Its Prefix is empty or ends in a slash.
	Config store.S3Config
	// FIPS and DualStack ask for those variants of AWS's endpoint. They are false if Config has an Endpoint.
	FIPS, DualStack bool

	credentials *credentialChain
	transport   *http.Transport
}

// NewSession reads the AWS configuration, and sends no request.
func NewSession(ctx context.Context, config store.S3Config) (*Session, error) {
	shared, err := loadAWSConfig(ctx, config.Region)
	if err != nil {
		return nil, err
	}
	config.Region = shared.Region
	config.CAFile = cmp.Or(config.CAFile, os.Getenv("AWS_CA_BUNDLE"))
	config.Endpoint = strings.TrimRight(cmp.Or(config.Endpoint, configuredEndpoint(ctx, shared)), "/")
	if config.Prefix = strings.Trim(config.Prefix, "/"); config.Prefix != "" {
		config.Prefix += "/"
	}
	if err := validate(config); err != nil {
		return nil, err
	}
	roots, err := loadRoots(config.CAFile)
	if err != nil {
		return nil, err
	}
	session := &Session{Config: config, credentials: newCredentialChain(shared), transport: newTransport(roots)}
	if err := session.chooseVariant(ctx, shared); err != nil {
		return nil, err
	}
	return session, nil
}

func validate(c store.S3Config) error {
	switch {
	case !bucketName.MatchString(c.Bucket) || strings.Contains(c.Bucket, ".."):
		return fmt.Errorf("invalid bucket name %q: it takes 3 to 63 letters, digits, dots and hyphens", c.Bucket)
	case !regionName.MatchString(c.Region):
		return fmt.Errorf("invalid region %q: it should look like eu-west-1", c.Region)
	case c.ServerSideEncryption != "" && c.ServerSideEncryption != "AES256" && c.ServerSideEncryption != "aws:kms":
		return fmt.Errorf("invalid server-side encryption %q: it must be AES256 or aws:kms", c.ServerSideEncryption)
	case c.KMSKeyID != "" && c.ServerSideEncryption != "aws:kms":
		return errors.New("a KMS key needs aws:kms server-side encryption")
	}
	if c.Endpoint != "" {
		// Not quoted, since it may hold a password.
		u, err := url.Parse(c.Endpoint)
		if err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "" ||
			u.User != nil || u.Path != "" || u.RawQuery != "" || u.Fragment != "" {
			return errors.New("invalid endpoint: it must be http://host[:port] or https://host[:port]")
		}
	}
	return rules.Prefix(c.Prefix)
}

func loadRoots(file string) (*x509.CertPool, error) {
	if file == "" {
		return nil, nil
	}
	pem, err := os.ReadFile(file)
	if err != nil {
		return nil, fmt.Errorf("read the CA file: %w", err)
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	if !roots.AppendCertsFromPEM(pem) {
		return nil, fmt.Errorf("the CA file %q holds no PEM certificate", file)
	}
	return roots, nil
}

// newTransport speaks HTTP/1.1, so that parallel parts get parallel connections.
func newTransport(roots *x509.CertPool) *http.Transport {
	dialer := net.Dialer{Timeout: 5 * time.Second}
	return &http.Transport{
		Proxy: http.ProxyFromEnvironment,
		DialContext: func(ctx context.Context, network, address string) (net.Conn, error) {
			c, err := dialer.DialContext(ctx, network, address)
			if tcp, ok := c.(*net.TCPConn); ok {
				return conn{tcp}, nil
			}
			return c, err
		},
		TLSClientConfig:     &tls.Config{RootCAs: roots, ClientSessionCache: tls.NewLRUClientSessionCache(0)},
		TLSHandshakeTimeout: 10 * time.Second,
		DisableCompression:  true,
		MaxIdleConnsPerHost: 128,
		// Shorter than servers' own limits, so that few requests meet a closing connection.
		IdleConnTimeout: 15 * time.Second,
		// Large reads and writes bypass these buffers.
		ReadBufferSize:  64 << 10,
		WriteBufferSize: 16 << 10,
	}
}
