// Package auth secures the listeners: TLS, client certificates, and each client's
// rights by operation, topic and group.
//
// It keeps nothing on disk, and everything in it may run concurrently.
package auth

import (
	"crypto/tls"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"
	"time"

	"golang.org/x/time/rate"

	"github.com/tiercel/tiercel/internal/config"
)

// Guard decides who may connect, and what they may call.
type Guard struct {
	certificates *certificates // nil without TLS
	policy       *policy       // nil without client authentication
	log          *slog.Logger
	denials      rate.Sometimes
}

// New checks that the listen addresses are safe, and loads the certificates.
func New(c config.Config, log *slog.Logger) (*Guard, error) {
	authenticated := c.TLS.ClientCAFile != ""
	for _, l := range []struct{ key, address string }{{"listen", c.Listen}, {"kafka.listen", c.Kafka.Listen}} {
		if authenticated || l.address == "" || isLocal(l.address) {
			continue
		}
		if !c.ListenInsecure {
			return nil, fmt.Errorf("%s=%s is not a loopback address, and clients are not authenticated: "+
				"set tls.cert.file, tls.key.file and tls.client.ca.file, or accept the risk with listen.insecure=true", l.key, l.address)
		}
		log.Warn("listen.insecure is on: whoever can reach the address can read and delete every record", l.key, l.address)
	}
	g := &Guard{log: log, denials: rate.Sometimes{First: 10, Interval: time.Second}}
	if c.TLS.CertFile != "" {
		var err error
		g.certificates, err = loadCertificates(c.TLS, log)
		if err != nil {
			return nil, err
		}
	}
	if !authenticated {
		return g, nil
	}
	if len(c.Auth.Read)+len(c.Auth.Write)+len(c.Auth.Admin) == 0 {
		log.Warn("every client is denied: list identities in auth.read.identities, auth.write.identities or auth.admin.identities")
	}
	var err error
	g.policy, err = newPolicy(c.Auth)
	return g, err
}

// isLocal reports whether only this machine can reach an address. It trusts no host name but localhost,
// since others may resolve anywhere.
func isLocal(listen string) bool {
	if strings.HasPrefix(listen, "unix://") {
		return true
	}
	host, _, _ := net.SplitHostPort(listen)
	address, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && address.IsLoopback()
}

// TLSConfig returns a listener's TLS settings, or nil without TLS.
func (g *Guard) TLSConfig() *tls.Config {
	if g.certificates == nil {
		return nil
	}
	return g.certificates.serverConfig()
}

// LogDenial logs that a client was refused: the first ten times, and then at most once a second.
func (g *Guard) LogDenial(client net.Addr, reason string) {
	g.denials.Do(func() { g.log.Warn("denied a call", "client", client.String(), "reason", reason) })
}
