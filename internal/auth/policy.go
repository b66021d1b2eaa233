package auth

import (
	"context"
	"crypto/x509"
	"log/slog"
	"slices"
	"time"

	"golang.org/x/time/rate"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/config"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// right is what a client may do. Each includes those before it.
type right int

const (
	open right = iota
	read
	write
	admin
)

func (r right) String() string { return [...]string{"no", "read", "write", "admin"}[r] }

// anyone is the identity of every client with a trusted certificate.
const anyone = "*"

// needs has the right for each method. One that is missing is denied to all.
var needs = map[string]right{
	grpc_health_v1.Health_Check_FullMethodName: open,
	grpc_health_v1.Health_List_FullMethodName:  open,
	grpc_health_v1.Health_Watch_FullMethodName: open,

	grpc_reflection_v1.ServerReflection_ServerReflectionInfo_FullMethodName:      read,
	grpc_reflection_v1alpha.ServerReflection_ServerReflectionInfo_FullMethodName: read,

	pb.SegmentService_ReadSegment_FullMethodName:       read,
	pb.SegmentService_ReadIndex_FullMethodName:         read,
	pb.SegmentService_GetSegment_FullMethodName:        read,
	pb.SegmentService_ListSegments_FullMethodName:      read,
	pb.SegmentService_FindSegment_FullMethodName:       read,
	pb.SegmentService_DescribePartition_FullMethodName: read,
	pb.SegmentService_CopySegment_FullMethodName:       write,
	pb.SegmentService_UploadSegment_FullMethodName:     write,
	pb.SegmentService_DeleteSegment_FullMethodName:     write, // a broker's retention
	pb.SegmentService_DeletePartition_FullMethodName:   admin,

	pb.LogService_Fetch_FullMethodName:         read,
	pb.LogService_ListOffsets_FullMethodName:   read,
	pb.LogService_Append_FullMethodName:        write,
	pb.LogService_Roll_FullMethodName:          write,
	pb.LogService_DeleteRecords_FullMethodName: admin,
	pb.LogService_DeleteLog_FullMethodName:     admin,

	pb.AdminService_DescribeConfigs_FullMethodName: read,
	pb.AdminService_DescribeLogDirs_FullMethodName: read,
	pb.AdminService_GetStatus_FullMethodName:       read,
	pb.AdminService_AlterConfigs_FullMethodName:    admin,
	pb.AdminService_AdoptLog_FullMethodName:        admin,
}

type policy struct {
	rights  map[string]right // by identity
	log     *slog.Logger
	denials rate.Sometimes
}

func newPolicy(identities config.Auth, log *slog.Logger) *policy {
	p := &policy{rights: map[string]right{}, log: log, denials: rate.Sometimes{First: 10, Interval: time.Second}}
	for granted, names := range [][]string{read: identities.Read, write: identities.Write, admin: identities.Admin} {
		for _, name := range names {
			p.rights[name] = right(granted)
		}
	}
	if len(p.rights) == 0 {
		log.Warn("every client is denied: list identities in auth.read.identities, auth.write.identities or auth.admin.identities")
	}
	return p
}

func (p *policy) authorize(ctx context.Context, method string) error {
	needed, known := needs[method]
	if known && needed == open {
		return nil
	}
	certificate := verifiedCertificate(ctx)
	if certificate == nil {
		return p.deny(ctx, codes.Unauthenticated, "this sidecar needs a client certificate from an authority in its tls.client.ca.file")
	}
	// A connection can outlive the certificate that opened it.
	if time.Now().After(certificate.NotAfter) {
		return p.deny(ctx, codes.Unauthenticated, "the client certificate expired at %s; connect again with a new one", certificate.NotAfter.Format(time.RFC3339))
	}
	if !known {
		return p.deny(ctx, codes.PermissionDenied, "no right allows %.200q", method)
	}
	names := identities(certificate)
	if p.rights[anyone] >= needed || slices.ContainsFunc(names, func(name string) bool { return p.rights[name] >= needed }) {
		return nil
	}
	return p.deny(ctx, codes.PermissionDenied, "%s needs the %s right: add one of the certificate's identities %.200q to auth.%[2]s.identities", method, needed, names)
}

func (p *policy) deny(ctx context.Context, code codes.Code, format string, args ...any) error {
	denial := status.Newf(code, format, args...)
	p.denials.Do(func() {
		client, _ := peer.FromContext(ctx)
		p.log.Warn("denied a call", "client", client.Addr.String(), "reason", denial.Message())
	})
	return denial.Err()
}

func verifiedCertificate(ctx context.Context) *x509.Certificate {
	if client, ok := peer.FromContext(ctx); ok {
		if info, ok := client.AuthInfo.(credentials.TLSInfo); ok && len(info.State.VerifiedChains) > 0 {
			return info.State.VerifiedChains[0][0]
		}
	}
	return nil
}

// identities returns the common name, and the DNS, email and URI names.
func identities(certificate *x509.Certificate) []string {
	names := slices.Concat([]string{certificate.Subject.CommonName}, certificate.DNSNames, certificate.EmailAddresses)
	for _, uri := range certificate.URIs {
		names = append(names, uri.String())
	}
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
}
