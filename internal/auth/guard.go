// Package auth secures the gRPC listener: TLS, client certificates, and the
// right that each method needs.
//
// It keeps nothing on disk, and everything in it may run concurrently.
package auth

import (
	"context"
	"fmt"
	"log/slog"
	"net"
	"net/netip"
	"strings"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"

	"github.com/tiercel/tiercel/internal/config"
)

// Guard decides who may connect, and what they may call.
type Guard struct {
	certificates *certificates // nil without TLS
	policy       *policy       // nil without client authentication
}

// New checks that the listen address is safe, and loads the certificates.
func New(c config.Config, log *slog.Logger) (*Guard, error) {
	authenticated := c.TLS.ClientCAFile != ""
	if !authenticated && !isLocal(c.Listen) {
		if !c.ListenInsecure {
			return nil, fmt.Errorf("listen=%s is not a loopback address, and clients are not authenticated: "+
				"set tls.cert.file, tls.key.file and tls.client.ca.file, or accept the risk with listen.insecure=true", c.Listen)
		}
		log.Warn("listen.insecure is on: whoever can reach the address can read and delete every record", "listen", c.Listen)
	}
	g := &Guard{}
	if c.TLS.CertFile != "" {
		var err error
		if g.certificates, err = loadCertificates(c.TLS, log); err != nil {
			return nil, err
		}
	}
	if authenticated {
		g.policy = newPolicy(c.Auth, log)
	}
	return g, nil
}

// isLocal trusts no name but localhost, since others may resolve anywhere.
func isLocal(listen string) bool {
	if strings.HasPrefix(listen, "unix://") {
		return true
	}
	host, _, _ := net.SplitHostPort(listen)
	address, err := netip.ParseAddr(host)
	return strings.EqualFold(host, "localhost") || err == nil && address.IsLoopback()
}

// ServerOptions returns the credentials and the interceptors. Interceptors that
// later options chain see only the calls that were allowed.
func (g *Guard) ServerOptions() []grpc.ServerOption {
	var options []grpc.ServerOption
	if g.certificates != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(g.certificates.serverConfig())))
	}
	if g.policy != nil {
		options = append(options, grpc.ChainUnaryInterceptor(g.unary), grpc.ChainStreamInterceptor(g.stream))
	}
	return options
}

func (g *Guard) unary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	if err := g.policy.authorize(ctx, info.FullMethod); err != nil {
		return nil, err
	}
	return handler(ctx, request)
}

func (g *Guard) stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	if err := g.policy.authorize(stream.Context(), info.FullMethod); err != nil {
		return err
	}
	return handler(server, stream)
}
