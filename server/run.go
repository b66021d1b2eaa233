// Package server runs a sidecar, also inside another program.
//
// A sidecar may be killed at any moment: synced appends, finished copies and
// accepted deletes survive, and interrupted copies resume. Several may run in one
// process if their directories differ.
package server

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/metrics"
	"github.com/tiercel/tiercel/internal/version"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// Options are the arguments of Run. The zero value runs with the defaults.
type Options struct {
	// ConfigFile is a Java properties file.
	ConfigFile string
	// Environ, as from os.Environ, beats ConfigFile. It is read for settings only:
	// the store's credentials come from the process's own environment.
	Environ []string
	// Set holds key=value settings, which beat Environ.
	Set []string
	// Log gets the log; nil means standard error.
	Log io.Writer
	// OnReady, if set, is told the gRPC address once calls are served.
	OnReady func(net.Addr)

	faults faults
}

// faults lets tests fail or hold up any step.
type faults struct {
	wrapBucket          func(store.Bucket) store.Bucket
	aroundMetadataWrite func(write func() error) error
}

// livenessService is the name under which the health service says "alive". The
// empty name, and each service's own, say "ready".
const livenessService = "liveness"

// Run serves until ctx ends, and then lets calls finish for up to
// shutdown.timeout.ms.
func Run(ctx context.Context, options Options) (err error) {
	static, err := config.Load(config.Sources{File: options.ConfigFile, Environ: options.Environ, Set: options.Set})
	if err != nil {
		return err
	}
	settings := static.Config()
	log := newLogger(options.Log, settings)
	for _, warning := range static.Warnings() {
		log.Warn(warning)
	}
	guard, err := auth.New(settings, log)
	if err != nil {
		return err
	}
	s := &sidecar{log: log, metrics: metrics.New(), stopping: ctx}
	defer func() { err = errors.Join(err, s.close()) }()
	if err := s.open(static, options.faults); err != nil {
		return err
	}
	listener, err := listen(settings.Listen)
	if err != nil {
		return fmt.Errorf("listen=%s: %w", settings.Listen, err)
	}
	defer listener.Close()

	server := grpc.NewServer(append(s.serverOptions(), guard.ServerOptions()...)...)
	pb.RegisterSegmentServiceServer(server, segmentService{sidecar: s})
	pb.RegisterLogServiceServer(server, logService{sidecar: s})
	pb.RegisterAdminServiceServer(server, adminService{sidecar: s})
	checks := health.NewServer()
	services := []string{""}
	for name := range server.GetServiceInfo() {
		services = append(services, name)
	}
	setReady := func(status healthpb.HealthCheckResponse_ServingStatus) {
		s.ready.Store(status == healthpb.HealthCheckResponse_SERVING)
		for _, name := range services {
			checks.SetServingStatus(name, status)
		}
	}
	checks.SetServingStatus(livenessService, healthpb.HealthCheckResponse_SERVING)
	healthpb.RegisterHealthServer(server, checks)
	if err := registerReflection(server); err != nil {
		return err
	}

	setReady(healthpb.HealthCheckResponse_SERVING)
	failed := make(chan error, 1)
	deadline, expire := context.WithCancel(context.Background())
	defer expire()
	go func() { failed <- server.Serve(closingListener{listener, deadline}) }()
	log.Info("serving", "address", listener.Addr().String(), "version", version.String())
	if options.OnReady != nil {
		options.OnReady(listener.Addr())
	}
	err = s.tick(ctx, failed)
	log.Info("shutting down")
	setReady(healthpb.HealthCheckResponse_NOT_SERVING)
	defer time.AfterFunc(settings.ShutdownTimeout, func() { expire(); server.Stop() }).Stop()
	server.GracefulStop()
	return err
}

// tick starts the background passes until ctx ends or the server fails.
func (s *sidecar) tick(ctx context.Context, failed <-chan error) error {
	changed := make(chan struct{}, 1)
	s.settings.OnChange(func() {
		select {
		case changed <- struct{}{}:
		default:
		}
	})
	for {
		s.tier.Kick()
		s.logs.Kick()
		select {
		case <-time.After(s.settings.Config().TaskInterval):
		case <-changed:
		case <-ctx.Done():
			return nil
		case err := <-failed:
			return err
		}
	}
}

func newLogger(out io.Writer, settings config.Config) *slog.Logger {
	if out == nil {
		out = os.Stderr
	}
	options := &slog.HandlerOptions{Level: settings.LoggingLevel}
	if settings.LoggingFormat == "json" {
		return slog.New(slog.NewJSONHandler(out, options))
	}
	return slog.New(slog.NewTextHandler(out, options))
}
