// Package sidecar builds a sidecar's parts from its settings, runs them, and
// shuts them down. Its tests exercise a whole sidecar through gRPC.
package sidecar

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net"
	"os"
	"time"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/grpcapi"
	"github.com/tiercel/tiercel/internal/metrics"
	"github.com/tiercel/tiercel/internal/version"
	"github.com/tiercel/tiercel/store"
)

// Options are the arguments of Run.
type Options struct {
	Settings config.Sources
	// Log is where the sidecar logs; nil means standard error.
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

// Run serves until ctx ends, and then lets calls finish for up to
// shutdown.timeout.ms.
func Run(ctx context.Context, options Options) (err error) {
	static, err := config.Load(options.Settings)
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
	if err := s.serveKafka(guard); err != nil {
		return err
	}

	api, err := grpcapi.New(grpcapi.Options{
		Settings: s.settings, Logs: s.logs, Tier: s.tier, Reader: s.reader, Budget: s.budget, Guard: guard,
		SidecarID: s.id, SpoolDir: s.spoolDir, ReadableFormats: readableFormats, Log: log, Metrics: s.metrics, Stopping: ctx,
		KafkaStatus: s.kafkaStatus, Snapshots: s.snapshots, Recorder: s.recorder,
	})
	if err != nil {
		return err
	}
	s.ready.Store(true)
	failed := make(chan error, 1)
	go func() { failed <- api.Serve(listener) }()
	log.Info("serving", "address", listener.Addr().String(), "version", version.String())
	if options.OnReady != nil {
		options.OnReady(listener.Addr())
	}
	err = s.tick(ctx, failed)
	log.Info("shutting down")
	s.ready.Store(false)
	api.Shutdown(settings.ShutdownTimeout)
	return err
}

// tick starts the background passes at each interval, until ctx ends or the server fails.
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
