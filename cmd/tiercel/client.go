package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strings"
	"time"

	"github.com/cenkalti/backoff/v5"
	"github.com/spf13/cobra"
	"google.golang.org/grpc"
	grpcbackoff "google.golang.org/grpc/backoff"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	tiercelclient "github.com/tiercel/tiercel/client"
	"github.com/tiercel/tiercel/internal/auth"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const defaultServer = "127.0.0.1:7405"

// client is a connection to a sidecar, and the flags that describe it.
type client struct {
	server   string
	useTLS   bool
	files    auth.ClientFiles
	retryFor time.Duration

	segments pb.SegmentServiceClient
	logs     pb.LogServiceClient
	admin    pb.AdminServiceClient
	adoption pb.AdoptionServiceClient
}

// register adds the connection flags to cmd, and makes it connect and then call run.
func (c *client) register(cmd *cobra.Command, run func(ctx context.Context, args []string) error) {
	flags := cmd.Flags()
	flags.StringVar(&c.server, "server", cmp.Or(os.Getenv("TIERCEL_SERVER"), defaultServer), "the sidecar's `address`, host:port or unix:///path; also $TIERCEL_SERVER")
	flags.BoolVar(&c.useTLS, "tls", false, "use TLS, which the other --tls flags imply")
	flags.StringVar(&c.files.CAFile, "tls-ca", os.Getenv("TIERCEL_CLI_TLS_CA"), "PEM `file` of the sidecar's authority, if the system does not trust it; also $TIERCEL_CLI_TLS_CA")
	flags.StringVar(&c.files.CertFile, "tls-cert", os.Getenv("TIERCEL_CLI_TLS_CERT"), "PEM `file` of the client certificate; also $TIERCEL_CLI_TLS_CERT")
	flags.StringVar(&c.files.KeyFile, "tls-key", os.Getenv("TIERCEL_CLI_TLS_KEY"), "PEM `file` of its key; also $TIERCEL_CLI_TLS_KEY")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		conn, err := c.dial()
		if err != nil {
			return err
		}
		defer conn.Close()
		c.segments, c.logs, c.admin = pb.NewSegmentServiceClient(conn), pb.NewLogServiceClient(conn), pb.NewAdminServiceClient(conn)
		c.adoption = pb.NewAdoptionServiceClient(conn)
		return c.explain(run(cmd.Context(), args))
	}
}

// registerRetry adds --retry-for, for commands that run long enough to see the sidecar restart.
func (c *client) registerRetry(cmd *cobra.Command) {
	addFlag(cmd, &c.retryFor, "retry-for", "duration", "30s", parseDuration, "how long to retry when the sidecar or its store becomes unavailable")
}

func (c *client) secure() bool { return c.useTLS || c.files != auth.ClientFiles{} }

func (c *client) dial() (*grpc.ClientConn, error) {
	network, address, authority := "tcp", c.server, c.server
	if path, ok := strings.CutPrefix(c.server, "unix://"); ok && path != "" {
		network, address, authority = "unix", path, "localhost"
	} else if host, port, err := net.SplitHostPort(c.server); err != nil || port == "" || strings.ContainsAny(c.server, "/,") {
		return nil, fmt.Errorf("--server %q: want one host:port, or unix:///path", c.server)
	} else if host == "" {
		authority = "localhost:" + port
	}
	transport := insecure.NewCredentials()
	if c.secure() {
		settings, err := auth.ClientTLS(c.files)
		if err != nil {
			return nil, err
		}
		transport = credentials.NewTLS(settings)
	}
	return grpc.NewClient("passthrough:///sidecar", append(tiercelclient.DialOptions(),
		grpc.WithAuthority(authority),
		grpc.WithContextDialer(func(ctx context.Context, _ string) (net.Conn, error) {
			return new(net.Dialer).DialContext(ctx, network, address)
		}),
		grpc.WithTransportCredentials(transport),
		// A page of segments can carry 64 MiB of custom metadata.
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(math.MaxInt32)),
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           grpcbackoff.Config{BaseDelay: 100 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: time.Second},
			MinConnectTimeout: 10 * time.Second,
		}))...)
}

// ping fails at once if no sidecar answers, where retry would wait for one.
func (c *client) ping(ctx context.Context) error {
	_, err := c.admin.DescribeConfigs(ctx, &pb.DescribeConfigsRequest{})
	return err
}

// retry repeats call while it is UNAVAILABLE, for --retry-for from its first failure.
func (c *client) retry(ctx context.Context, call func() error) error {
	pauses := backoff.ExponentialBackOff{InitialInterval: 50 * time.Millisecond, RandomizationFactor: 0.5, Multiplier: 2, MaxInterval: time.Second}
	var giveUp time.Time
	for {
		err := call()
		if giveUp.IsZero() {
			giveUp = time.Now().Add(c.retryFor)
		}
		if status.Code(err) != codes.Unavailable || !time.Now().Before(giveUp) {
			return err
		}
		if err := pause(ctx, pauses.NextBackOff()); err != nil {
			return err
		}
	}
}

func pause(ctx context.Context, d time.Duration) error {
	select {
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(d):
		return nil
	}
}

// eachPage calls page with every page token, the empty one first.
func eachPage(page func(token string) (next string, err error)) error {
	for token := ""; ; {
		next, err := page(token)
		if err != nil || next == "" {
			return err
		}
		token = next
	}
}

type statusError interface {
	error
	GRPCStatus() *status.Status
}

// explain replaces gRPC's wording in err with the cause.
func (c *client) explain(err error) error {
	failure, ok := errors.AsType[statusError](err)
	if !ok {
		return err
	}
	return errors.New(strings.Replace(err.Error(), failure.Error(), c.cause(failure.GRPCStatus()), 1))
}

// cause explains a failed call. gRPC's own connection errors have the same codes as the sidecar's errors, so they can
// be recognized only by their text.
func (c *client) cause(s *status.Status) string {
	message := s.Message()
	starts := func(prefixes ...string) bool {
		for _, prefix := range prefixes {
			if strings.HasPrefix(message, prefix) {
				return true
			}
		}
		return false
	}
	// The innermost cause ends the message.
	detail := strings.Trim(message[strings.LastIndex(message, ": ")+1:], ` "\`)
	switch {
	case s.Code() == codes.Canceled && message == context.Canceled.Error():
		return "interrupted"
	case s.Code() == codes.Unimplemented:
		return fmt.Sprintf("%s is not a Tiercel sidecar, or is an older release: %s", c.server, message)
	case s.Code() != codes.Unavailable || !starts("connection error", "error reading from server", "closing transport", "transport is closing", "write "):
		return message
	case strings.Contains(message, "Error while dialing"):
		return fmt.Sprintf("no sidecar answers at %s (%s): start one with tiercel serve, or name another with --server", c.server, detail)
	case strings.Contains(message, "does not look like a TLS handshake"):
		return fmt.Sprintf("the sidecar at %s does not use TLS: leave out the --tls flags", c.server)
	case strings.Contains(message, "x509: "):
		return fmt.Sprintf("the certificate of the sidecar at %s is not trusted (%s): check --tls-ca, and the name in --server", c.server, detail)
	case strings.Contains(message, "remote error: tls"):
		return fmt.Sprintf("the sidecar at %s refused the client certificate (%s): check --tls-cert", c.server, detail)
	case starts("connection error", "write ") && c.secure():
		return fmt.Sprintf("%s closed the connection (%s): check that it trusts --tls-cert", c.server, detail)
	case starts("connection error", "write "):
		return fmt.Sprintf("%s does not answer as a sidecar would (%s): check the address, and pass --tls-ca if it uses TLS", c.server, detail)
	}
	return fmt.Sprintf("lost the connection to the sidecar at %s (%s)", c.server, detail)
}
