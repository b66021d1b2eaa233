// Package kafkaapi is the Kafka listener. It presents a sidecar as a cluster of one
// broker, and only validates and translates requests.
//
// It keeps nothing on disk. Connections are served at once, and the requests of one
// connection in order. Only Produce requests overlap: see pipeline.
package kafkaapi

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/groups"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/metrics"
	"github.com/tiercel/tiercel/internal/remote"
)

const (
	// nodeID is the id of the one broker.
	nodeID = 0

	maxConnections = 4096
	// acceptPause is the wait after a failure to accept, such as having no descriptor left.
	acceptPause = 100 * time.Millisecond
)

// Options are the parts that the listener calls.
type Options struct {
	Settings  *config.Live
	Logs      *hosted.Logs
	Tier      *remote.Tier
	Reader    *fetch.Reader
	Groups    *groups.Coordinator
	Snapshots *cluster.Stored
	Budget    *limit.Budget
	Guard     *auth.Guard
	Log       *slog.Logger
	Metrics   *metrics.Kafka
	// Host and Port are the address that clients are told to connect to.
	Host string
	Port int32
	// ClusterID names the cluster of one broker.
	ClusterID string
}

// Server is a Kafka listener.
type Server struct {
	Options

	// stopping ends when shutdown begins, and running when its timeout has passed.
	stopping, running context.Context
	stop, abort       context.CancelFunc
	workers           sync.WaitGroup

	decoding, waits *semaphore.Weighted
	directory       directory
	connections     atomic.Int64
	// refusals counts the batches that were left out of replies for lack of memory.
	refusals atomic.Int64
	problem  atomic.Pointer[Problem]
	// warnings keeps a faulty client from filling the log.
	warnings rate.Sometimes
}

// Start serves the listener's connections until Shutdown, which closes it.
func Start(listener net.Listener, options Options) *Server {
	s := &Server{Options: options, warnings: rate.Sometimes{First: 10, Interval: time.Second}}
	s.decoding, s.waits = semaphore.NewWeighted(decodingBytes), semaphore.NewWeighted(parallelWaits)
	s.directory = directory{s.Tier.Catalog.NewDirectory(s.owns), s.Snapshots}
	s.running, s.abort = context.WithCancel(context.Background())
	s.stopping, s.stop = context.WithCancel(s.running)
	context.AfterFunc(s.stopping, func() { _ = listener.Close() })
	s.workers.Go(func() { s.accept(listener) })
	return s
}

// Shutdown ends waiting requests at once, and lets the others finish for up to timeout.
func (s *Server) Shutdown(timeout time.Duration) {
	s.stop()
	defer s.abort()
	defer time.AfterFunc(timeout, s.abort).Stop()
	s.workers.Wait()
}

func (s *Server) accept(listener net.Listener) {
	for {
		socket, err := listener.Accept()
		switch {
		case errors.Is(err, net.ErrClosed):
			return
		case err != nil:
			s.noteProblem("cannot accept a Kafka connection", err)
			time.Sleep(acceptPause)
		case s.connections.Load() >= maxConnections:
			s.dropped(socket,
				faultf(metrics.TooManyConnections, "the listener serves at most %d connections", maxConnections))
			_ = socket.Close()
		default:
			s.connections.Add(1)
			s.Metrics.Connected(1)
			s.workers.Go(func() {
				s.serve(socket)
				s.connections.Add(-1)
				s.Metrics.Connected(-1)
			})
		}
	}
}
