package auth

import (
	"context"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/reflection/grpc_reflection_v1"
	"google.golang.org/grpc/reflection/grpc_reflection_v1alpha"
	"google.golang.org/grpc/status"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// requiredRights has the right that each method needs. A method that is not listed is denied to everyone.
var requiredRights = map[string]Operation{
	grpc_health_v1.Health_Check_FullMethodName: public,
	grpc_health_v1.Health_List_FullMethodName:  public,
	grpc_health_v1.Health_Watch_FullMethodName: public,

	grpc_reflection_v1.ServerReflection_ServerReflectionInfo_FullMethodName:      Read,
	grpc_reflection_v1alpha.ServerReflection_ServerReflectionInfo_FullMethodName: Read,

	pb.SegmentService_ReadSegment_FullMethodName:       Read,
	pb.SegmentService_ReadIndex_FullMethodName:         Read,
	pb.SegmentService_GetSegment_FullMethodName:        Read,
	pb.SegmentService_ListSegments_FullMethodName:      Read,
	pb.SegmentService_FindSegment_FullMethodName:       Read,
	pb.SegmentService_DescribePartition_FullMethodName: Read,
	pb.SegmentService_CopySegment_FullMethodName:       Write,
	pb.SegmentService_UploadSegment_FullMethodName:     Write,
	pb.SegmentService_DeleteSegment_FullMethodName:     Write, // a broker's retention
	pb.SegmentService_DeletePartition_FullMethodName:   Admin,

	pb.LogService_Fetch_FullMethodName:         Read,
	pb.LogService_ListOffsets_FullMethodName:   Read,
	pb.LogService_Append_FullMethodName:        Write,
	pb.LogService_Roll_FullMethodName:          Write,
	pb.LogService_DeleteRecords_FullMethodName: Admin,
	pb.LogService_DeleteLog_FullMethodName:     Admin,

	pb.AdminService_DescribeConfigs_FullMethodName: Read,
	pb.AdminService_DescribeLogDirs_FullMethodName: Read,
	pb.AdminService_GetStatus_FullMethodName:       Read,
	pb.AdminService_AlterConfigs_FullMethodName:    Admin,
	pb.AdminService_AdoptLog_FullMethodName:        Admin,
	pb.AdoptionService_AdoptLogs_FullMethodName:    Admin,
}

// ServerOptions returns the credentials and the interceptors. Interceptors that
// later options chain see only the calls that were allowed.
func (g *Guard) ServerOptions() []grpc.ServerOption {
	var options []grpc.ServerOption
	if settings := g.TLSConfig(); settings != nil {
		options = append(options, grpc.Creds(credentials.NewTLS(settings)))
	}
	if g.policy != nil {
		options = append(options, grpc.ChainUnaryInterceptor(g.unary), grpc.ChainStreamInterceptor(g.stream))
	}
	return options
}

// FromContext returns the rights of a gRPC call's client.
func FromContext(ctx context.Context) Rights {
	if c, ok := ctx.Value(callKey{}).(*guardedCall); ok {
		return c.rights
	}
	return everything
}

// CheckTopic fails unless the client has the right that its call requires for a topic. It is for topics
// that a handler discovers: the interceptors have already checked those that the request names.
func CheckTopic(ctx context.Context, topic string) error {
	c, ok := ctx.Value(callKey{}).(*guardedCall)
	if !ok || c.rights.Topic(c.operation, topic) {
		return nil
	}
	if topic == "" {
		return c.deny(codes.PermissionDenied, "this call is for no one topic, and auth.topic.prefixes limits %.200q to some", c.rights.names)
	}
	return c.deny(codes.PermissionDenied, "auth.topic.prefixes does not give %.200q the topic %.260q", c.rights.names, topic)
}

type callKey struct{}

// guardedCall is a call that has passed the check of its method.
type guardedCall struct {
	grpc.ServerStream
	ctx       context.Context
	guard     *Guard
	rights    Rights
	operation Operation
}

func (g *Guard) authorize(ctx context.Context, method string) (*guardedCall, error) {
	operation, known := requiredRights[method]
	c := &guardedCall{guard: g, operation: operation}
	c.ctx = context.WithValue(ctx, callKey{}, c)
	if known && operation == public {
		return c, nil
	}
	client, _ := peer.FromContext(ctx)
	info, _ := client.AuthInfo.(credentials.TLSInfo)
	var err error
	c.rights, err = g.RightsOf(&info.State)
	switch {
	case err != nil:
		return nil, c.deny(codes.Unauthenticated, "%v", err)
	case !known:
		return nil, c.deny(codes.PermissionDenied, "no right allows %.200q", method)
	case c.rights.highest < operation:
		return nil, c.deny(codes.PermissionDenied,
			"%s needs the %s right: add one of the certificate's identities %.200q to auth.%[2]s.identities", method, operation, c.rights.names)
	}
	return c, nil
}

func (c *guardedCall) deny(code codes.Code, format string, args ...any) error {
	denial := status.Newf(code, format, args...)
	client, _ := peer.FromContext(c.ctx)
	c.guard.LogDenial(client.Addr, denial.Message())
	return denial.Err()
}

func (g *Guard) unary(ctx context.Context, request any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (any, error) {
	c, err := g.authorize(ctx, info.FullMethod)
	if err == nil {
		err = c.checkTopics(request)
	}
	if err != nil {
		return nil, err
	}
	return handler(c.ctx, request)
}

func (g *Guard) stream(server any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	c, err := g.authorize(stream.Context(), info.FullMethod)
	if err != nil {
		return err
	}
	c.ServerStream = stream
	return handler(server, c)
}

func (c *guardedCall) Context() context.Context { return c.ctx }

func (c *guardedCall) RecvMsg(request any) error {
	if err := c.ServerStream.RecvMsg(request); err != nil {
		return err
	}
	return c.checkTopics(request)
}

func (c *guardedCall) checkTopics(request any) error {
	for _, topic := range topicsOf(request) {
		// A read that names no topic is a listing, whose handler leaves out what the client may not see.
		if topic == "" && c.operation <= Read {
			continue
		}
		if err := CheckTopic(c.ctx, topic); err != nil {
			return err
		}
	}
	return nil
}

// topicsOf returns the topics that a request names, with "" for a request that is not about one topic.
func topicsOf(request any) (topics []string) {
	switch r := request.(type) {
	case interface{ GetTopic() string }:
		return []string{r.GetTopic()}
	case interface{ GetSegmentId() *pb.RemoteLogSegmentId }:
		return []string{r.GetSegmentId().GetTopic()}
	case interface {
		GetMetadata() *pb.RemoteLogSegmentMetadata
	}:
		// A copy by path may omit its topic, which then comes from the directory. Its handler checks that
		// topic.
		if topic := r.GetMetadata().GetRemoteLogSegmentId().GetTopic(); topic != "" {
			return []string{topic}
		}
		return nil
	case *pb.DescribeLogDirsRequest:
		return r.Topics
	case *pb.FetchRequest:
		for _, p := range r.Partitions {
			topics = append(topics, p.Topic)
		}
		return topics
	}
	return []string{""}
}
