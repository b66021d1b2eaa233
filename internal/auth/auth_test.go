package auth

import (
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/health"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/reflect/protoreflect"
	"google.golang.org/protobuf/reflect/protoregistry"
	"google.golang.org/protobuf/types/known/emptypb"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/testenv/testcerts"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const getStatus = pb.AdminService_GetStatus_FullMethodName

var quiet = slog.New(slog.DiscardHandler)

// sidecar answers UNIMPLEMENTED to every call that its guard lets through.
type sidecar struct {
	address string
	ca      *testcerts.Authority
	files   config.TLS
}

func startSidecar(t *testing.T, mutual bool, identities config.Auth) *sidecar {
	s := &sidecar{ca: testcerts.NewAuthority(t)}
	s.files.CertFile, s.files.KeyFile = s.ca.IssueServer(t)
	if mutual {
		s.files.ClientCAFile = filepath.Join(t.TempDir(), "clients.pem")
		replace(t, s.files.ClientCAFile, s.ca.File)
	}
	guard, err := New(config.Config{Listen: "127.0.0.1:0", TLS: s.files, Auth: identities}, quiet)
	require.NoError(t, err)
	unknown := grpc.UnknownServiceHandler(func(any, grpc.ServerStream) error { return status.Error(codes.Unimplemented, "reached") })
	server := grpc.NewServer(append(guard.ServerOptions(), unknown)...)
	pb.RegisterSegmentServiceServer(server, pb.UnimplementedSegmentServiceServer{})
	pb.RegisterLogServiceServer(server, pb.UnimplementedLogServiceServer{})
	pb.RegisterAdminServiceServer(server, pb.UnimplementedAdminServiceServer{})
	pb.RegisterAdoptionServiceServer(server, pb.UnimplementedAdoptionServiceServer{})
	grpc_health_v1.RegisterHealthServer(server, health.NewServer())
	reflection.Register(server)
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	require.NoError(t, err)
	go func() { _ = server.Serve(listener) }()
	t.Cleanup(server.Stop)
	s.address = listener.Addr().String()
	return s
}

// replace adds a byte-order mark, as some editors do.
func replace(t *testing.T, path, with string) {
	content, err := os.ReadFile(with)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, append([]byte("\ufeff"), content...), 0o600))
}

func (s *sidecar) connect(t *testing.T, trust, issuer *testcerts.Authority, subject x509.Certificate) *grpc.ClientConn {
	files := ClientFiles{CAFile: trust.File}
	if issuer != nil {
		files.CertFile, files.KeyFile = issuer.Issue(t, subject)
	}
	settings, err := ClientTLS(files)
	require.NoError(t, err)
	return s.dial(t, credentials.NewTLS(settings))
}

func (s *sidecar) dial(t *testing.T, transport credentials.TransportCredentials) *grpc.ClientConn {
	conn, err := grpc.NewClient(s.address, grpc.WithTransportCredentials(transport))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	return conn
}

// call sends one empty message, which suits every kind of method.
func call(t *testing.T, conn *grpc.ClientConn, method string) codes.Code {
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	stream, err := conn.NewStream(ctx, &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}, method)
	if err == nil {
		_ = stream.SendMsg(&emptypb.Empty{})
		_ = stream.CloseSend()
		err = stream.RecvMsg(&emptypb.Empty{})
	}
	if errors.Is(err, io.EOF) {
		return codes.OK
	}
	return status.Code(err)
}

func TestEveryMethodAgainstEveryRight(t *testing.T) {
	s := startSidecar(t, true, config.Auth{Read: []string{"reader", "root"}, Write: []string{"writer"}, Admin: []string{"root"}})
	reads := []string{"ReadSegment", "ReadIndex", "GetSegment", "ListSegments", "FindSegment", "DescribePartition", "Fetch", "ListOffsets", "DescribeConfigs", "DescribeLogDirs", "GetStatus"}
	writes := slices.Concat(reads, []string{"CopySegment", "UploadSegment", "DeleteSegment", "Append", "Roll"})
	all := slices.Concat(writes, []string{"DeletePartition", "DeleteRecords", "DeleteLog", "AlterConfigs", "AdoptLog", "AdoptLogs"})

	methods := map[string]string{}
	protoregistry.GlobalFiles.RangeFilesByPackage("tiercel.v1", func(file protoreflect.FileDescriptor) bool {
		for i := range file.Services().Len() {
			service := file.Services().Get(i)
			for j := range service.Methods().Len() {
				name := string(service.Methods().Get(j).Name())
				methods[name] = fmt.Sprintf("/%s/%s", service.FullName(), name)
			}
		}
		return true
	})
	require.Len(t, methods, len(all), "give the new method a right")

	for identity, allowed := range map[string][]string{"": nil, "stranger": nil, "*": nil, "reader": reads, "writer": writes, "root": all} {
		issuer, denied := s.ca, codes.PermissionDenied
		if identity == "" {
			issuer, denied = nil, codes.Unauthenticated
		}
		conn := s.connect(t, s.ca, issuer, testcerts.Named(identity))
		want := func(allowed bool, code codes.Code) codes.Code {
			if allowed {
				return code
			}
			return denied
		}
		for name, method := range methods {
			assert.Equal(t, want(slices.Contains(allowed, name), codes.Unimplemented), call(t, conn, method), "%q calls %s", identity, name)
		}
		assert.Equal(t, denied, call(t, conn, "/tiercel.v1.AdminService/Future"), identity)
		assert.Equal(t, codes.OK, call(t, conn, grpc_health_v1.Health_Check_FullMethodName), identity)
		assert.Equal(t, codes.OK, call(t, conn, grpc_health_v1.Health_Watch_FullMethodName), identity)
		// Reflection refuses the empty message, once it is reached.
		assert.Equal(t, want(allowed != nil, codes.InvalidArgument), call(t, conn, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo"), identity)
	}
}

func TestIdentities(t *testing.T) {
	s := startSidecar(t, true, config.Auth{Read: []string{"*"}, Admin: []string{"broker.example", "ops@example.com", "spiffe://example/kafka"}})
	for i, subject := range []x509.Certificate{
		{DNSNames: []string{"other.example", "broker.example"}},
		{EmailAddresses: []string{"ops@example.com"}},
		{URIs: []*url.URL{{Scheme: "spiffe", Host: "example", Path: "/kafka"}}},
	} {
		assert.Equal(t, codes.Unimplemented, call(t, s.connect(t, s.ca, s.ca, subject), pb.AdminService_AdoptLog_FullMethodName), i)
	}
	anybody := s.connect(t, s.ca, s.ca, x509.Certificate{DNSNames: []string{"*.example"}})
	assert.Equal(t, codes.Unimplemented, call(t, anybody, getStatus))
	assert.Equal(t, codes.PermissionDenied, call(t, anybody, pb.LogService_Append_FullMethodName))
}

func TestUntrustedClientsDoNotConnect(t *testing.T) {
	s := startSidecar(t, true, config.Auth{Admin: []string{"root"}})
	expired := testcerts.Named("root")
	expired.NotAfter = time.Now().Add(-time.Minute)
	assert.Equal(t, codes.Unavailable, call(t, s.connect(t, s.ca, testcerts.NewAuthority(t), testcerts.Named("root")), getStatus))
	assert.Equal(t, codes.Unavailable, call(t, s.connect(t, s.ca, s.ca, expired), getStatus))
	assert.Equal(t, codes.Unavailable, call(t, s.dial(t, insecure.NewCredentials()), getStatus))
}

func TestACertificateThatExpiresOnAnOpenConnection(t *testing.T) {
	certificate := testcerts.Named("root")
	var info credentials.TLSInfo
	info.State.VerifiedChains = [][]*x509.Certificate{{&certificate}}
	ctx := peer.NewContext(t.Context(), &peer.Peer{Addr: &net.TCPAddr{}, AuthInfo: info})
	p, err := newPolicy(config.Auth{Admin: []string{"root"}})
	require.NoError(t, err)
	guard := &Guard{policy: p, log: quiet}
	certificate.NotAfter = time.Now().Add(time.Hour)
	_, err = guard.authorize(ctx, getStatus)
	assert.NoError(t, err)
	certificate.NotAfter = time.Now().Add(-time.Second)
	_, err = guard.authorize(ctx, getStatus)
	assert.Equal(t, codes.Unauthenticated, status.Code(err))
}

func TestTLSAloneAdmitsEveryone(t *testing.T) {
	s := startSidecar(t, false, config.Auth{})
	assert.Equal(t, codes.Unimplemented, call(t, s.connect(t, s.ca, nil, x509.Certificate{}), pb.LogService_DeleteLog_FullMethodName))
	assert.Equal(t, codes.Unavailable, call(t, s.dial(t, insecure.NewCredentials()), getStatus))
}

func TestCertificatesAreReloaded(t *testing.T) {
	s := startSidecar(t, true, config.Auth{Admin: []string{"root"}})
	old, fresh := s.ca, testcerts.NewAuthority(t)
	works := func(trust, issuer *testcerts.Authority) bool {
		return call(t, s.connect(t, trust, issuer, testcerts.Named("root")), getStatus) == codes.Unimplemented
	}
	established := s.connect(t, old, old, testcerts.Named("root"))
	require.Equal(t, codes.Unimplemented, call(t, established, getStatus))

	cert, key := fresh.IssueServer(t)
	replace(t, s.files.CertFile, cert)
	assert.True(t, works(old, old), "while the key is still the old one")
	replace(t, s.files.KeyFile, key)
	assert.True(t, works(fresh, old))
	assert.False(t, works(old, old))

	require.NoError(t, os.WriteFile(s.files.ClientCAFile, nil, 0o600))
	assert.True(t, works(fresh, old), "while the CA file is empty")
	assert.False(t, works(fresh, fresh), "while the CA file is empty")
	replace(t, s.files.ClientCAFile, fresh.File)
	assert.True(t, works(fresh, fresh))
	assert.False(t, works(fresh, old))
	assert.Equal(t, codes.Unimplemented, call(t, established, getStatus))
}

// New only judges the address; nothing here listens.
func TestAReachableAddressNeedsClientAuthentication(t *testing.T) {
	ca := testcerts.NewAuthority(t)
	cert, key := ca.IssueServer(t)
	accepts := func(c config.Config) bool {
		_, err := New(c, quiet)
		return err == nil
	}
	for _, listen := range []string{"127.0.0.1:7405", "127.0.0.2:0", "[::1]:7405", "localhost:7405", "unix:///run/tiercel.sock"} {
		assert.True(t, accepts(config.Config{Listen: listen}), listen)
	}
	for _, listen := range []string{":7405", "0.0.0.0:7405", "[::]:7405", "192.0.2.1:7405", "localhost.example:7405"} {
		_, err := New(config.Config{Listen: listen}, quiet)
		assert.ErrorContains(t, err, "listen.insecure=true", listen)
		assert.False(t, accepts(config.Config{Listen: listen, TLS: config.TLS{CertFile: cert, KeyFile: key}}), listen)
		assert.True(t, accepts(config.Config{Listen: listen, TLS: config.TLS{CertFile: cert, KeyFile: key, ClientCAFile: ca.File}}), listen)
		assert.True(t, accepts(config.Config{Listen: listen, ListenInsecure: true}), listen)
	}
}

func TestBadFilesAreNamed(t *testing.T) {
	ca := testcerts.NewAuthority(t)
	cert, key := ca.IssueServer(t)
	_, otherKey := ca.IssueServer(t)
	for want, files := range map[string]config.TLS{
		"tls.cert.file: open":         {CertFile: cert + ".missing", KeyFile: key},
		"does not match":              {CertFile: cert, KeyFile: otherKey},
		"it holds no PEM certificate": {CertFile: cert, KeyFile: key, ClientCAFile: key},
	} {
		_, err := New(config.Config{Listen: "127.0.0.1:0", TLS: files}, quiet)
		assert.ErrorContains(t, err, want)
	}
	_, err := ClientTLS(ClientFiles{CertFile: cert})
	assert.ErrorContains(t, err, "need each other")
}
