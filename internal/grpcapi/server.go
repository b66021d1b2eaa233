// Package grpcapi serves the gRPC services. It validates requests, calls the
// core packages, and gives their errors status codes.
package grpcapi

import (
	"context"
	"log/slog"
	"net"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/metrics"
	"github.com/tiercel/tiercel/internal/remote"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// livenessService is the name under which the health service reports that the
// process is alive. The empty name, and each service's own name, report readiness.
const livenessService = "liveness"

// Options are the parts of a sidecar that the services use.
type Options struct {
	Snapshots *cluster.Stored
	// Recorder is nil unless this sidecar records a cluster.
	Recorder *cluster.Recorder
	Settings *config.Live
	Logs     *hosted.Logs
	Tier     *remote.Tier
	Reader   *fetch.Reader
	Budget   *limit.Budget
	Guard    *auth.Guard
	Log      *slog.Logger
	Metrics  *metrics.Metrics

	SidecarID string
	// SpoolDir holds the indexes of uploads in progress.
	SpoolDir string
	// ReadableFormats has the newest version of each stored format, for GetStatus.
	ReadableFormats map[string]int32
	// Stopping ends when shutdown begins.
	Stopping context.Context
	// KafkaStatus describes the Kafka listener, and is nil without one.
	KafkaStatus func() *pb.KafkaListenerStatus
}

// Server is the gRPC server of one sidecar.
type Server struct {
	Options
	grpc   *grpc.Server
	health *health.Server
	// readiness has the names under which the health service reports readiness.
	readiness []string
	// overdue ends when shutdown has waited long enough for calls to finish.
	overdue    context.Context
	setOverdue context.CancelFunc

	// unary has the full names of the unary methods.
	unary map[string]bool
	// These count the calls that are running.
	unaryCalls, streams, healthChecks, watches atomic.Int64
}

// New returns a server that reports itself ready. It must be shut down.
func New(options Options) (*Server, error) {
	s := &Server{Options: options, health: health.NewServer(), readiness: []string{""}, unary: map[string]bool{}}
	s.grpc = grpc.NewServer(append(s.serverOptions(), options.Guard.ServerOptions()...)...)
	pb.RegisterSegmentServiceServer(registrar{s}, segmentService{Server: s})
	pb.RegisterLogServiceServer(registrar{s}, logService{Server: s})
	pb.RegisterAdminServiceServer(registrar{s}, adminService{Server: s})
	pb.RegisterAdoptionServiceServer(registrar{s}, adminService{Server: s})
	for name := range s.grpc.GetServiceInfo() {
		s.readiness = append(s.readiness, name)
	}
	healthpb.RegisterHealthServer(registrar{s}, s.health)
	if err := registerReflection(s.grpc); err != nil {
		return nil, err
	}
	s.health.SetServingStatus(livenessService, healthpb.HealthCheckResponse_SERVING)
	s.setReady(healthpb.HealthCheckResponse_SERVING)
	s.overdue, s.setOverdue = context.WithCancel(context.Background())
	return s, nil
}

// Serve answers calls until Shutdown, or until the listener fails.
func (s *Server) Serve(listener net.Listener) error {
	return s.grpc.Serve(trackingListener{listener, s.overdue})
}

// Shutdown refuses new calls, and lets the others finish for up to timeout.
func (s *Server) Shutdown(timeout time.Duration) {
	defer s.setOverdue()
	s.setReady(healthpb.HealthCheckResponse_NOT_SERVING)
	defer time.AfterFunc(timeout, func() { s.setOverdue(); s.grpc.Stop() }).Stop()
	s.grpc.GracefulStop()
}

func (s *Server) setReady(status healthpb.HealthCheckResponse_ServingStatus) {
	for _, name := range s.readiness {
		s.health.SetServingStatus(name, status)
	}
}
