// Package testcerts issues certificates for tests, as PEM files that are removed
// when the test ends.
package testcerts

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// Authority signs certificates.
type Authority struct {
	// File holds its own certificate.
	File string

	certificate *x509.Certificate
	key         *ecdsa.PrivateKey
}

// NewAuthority returns an authority that no other trusts.
func NewAuthority(t testing.TB) *Authority {
	subject := Named(rand.Text())
	subject.IsCA, subject.BasicConstraintsValid, subject.KeyUsage = true, true, x509.KeyUsageCertSign
	a := &Authority{certificate: &subject, key: newKey(t)}
	a.File = a.sign(t, subject, a.key)
	return a
}

// Named returns a subject with this common name.
func Named(name string) x509.Certificate {
	return x509.Certificate{Subject: pkix.Name{CommonName: name}}
}

// Issue signs a certificate, which is valid for a day unless it says otherwise.
func (a *Authority) Issue(t testing.TB, subject x509.Certificate) (certFile, keyFile string) {
	key := newKey(t)
	der, err := x509.MarshalPKCS8PrivateKey(key)
	require.NoError(t, err)
	return a.sign(t, subject, key), writePEM(t, "PRIVATE KEY", der)
}

// IssueServer signs a certificate for localhost and 127.0.0.1.
func (a *Authority) IssueServer(t testing.TB) (certFile, keyFile string) {
	subject := Named("sidecar")
	subject.DNSNames, subject.IPAddresses = []string{"localhost"}, []net.IP{net.IPv4(127, 0, 0, 1)}
	return a.Issue(t, subject)
}

func (a *Authority) sign(t testing.TB, subject x509.Certificate, key *ecdsa.PrivateKey) string {
	subject.NotBefore = time.Now().Add(-time.Hour)
	if subject.NotAfter.IsZero() {
		subject.NotAfter = time.Now().Add(24 * time.Hour)
	}
	der, err := x509.CreateCertificate(rand.Reader, &subject, a.certificate, key.Public(), a.key)
	require.NoError(t, err)
	return writePEM(t, "CERTIFICATE", der)
}

func newKey(t testing.TB) *ecdsa.PrivateKey {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	return key
}

func writePEM(t testing.TB, kind string, der []byte) string {
	path := filepath.Join(t.TempDir(), "file.pem")
	require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
	return path
}
