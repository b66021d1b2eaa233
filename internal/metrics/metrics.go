// Package metrics holds the Prometheus metrics. Their names are a public promise.
// Everything is safe for concurrent use.
package metrics

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/version"
	"github.com/tiercel/tiercel/store"
)

const (
	// maxTopics is how many topics get a label of their own.
	maxTopics = 200
	// Neither of these is a legal topic name.
	unknownTopic = "(unknown)"
	otherTopics  = "(other)"
)

// Metrics counts what a sidecar does.
type Metrics struct {
	Registry *prometheus.Registry

	copies, fetches, deletes       operation
	segmentSizes                   prometheus.Histogram
	fetchedBytes                   *prometheus.CounterVec
	cappedFetches, damage, missing prometheus.Counter
	storeRequests                  *prometheus.CounterVec
	storeBytes                     *prometheus.CounterVec
	storeSeconds                   *prometheus.HistogramVec
	calls                          *prometheus.CounterVec

	mu     sync.Mutex
	topics map[string]bool
}

type operation struct{ requests, errors, bytes *prometheus.CounterVec }

// New returns metrics in a registry of their own.
func New() *Metrics {
	m := &Metrics{Registry: prometheus.NewRegistry(), topics: map[string]bool{}}
	m.Registry.MustRegister(collectors.NewGoCollector(), collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory := promauto.With(m.Registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	newOperation := func(verb, what string) operation {
		return operation{
			counter("tiercel_remote_"+verb+"_requests_total", "Attempts to "+what+".", "topic"),
			counter("tiercel_remote_"+verb+"_errors_total", "Failed attempts to "+what+".", "topic"),
			counter("tiercel_remote_"+verb+"_bytes_total", "Bytes, before compression, of attempts to "+what+" that succeeded.", "topic"),
		}
	}
	m.copies, m.deletes = newOperation("copy", "copy a segment"), newOperation("delete", "delete a segment")
	m.fetches = newOperation("fetch", "read from the remote tier")
	m.missing = counter("tiercel_remote_fetch_missing_total", "Reads of a segment that the store does not have.").WithLabelValues()
	m.segmentSizes = factory.NewHistogram(prometheus.HistogramOpts{
		Name: "tiercel_remote_segment_size_bytes", Help: "Sizes of the segments copied.", Buckets: prometheus.ExponentialBuckets(1<<20, 2, 21),
	})
	m.fetchedBytes = counter("tiercel_fetch_bytes_total", "Bytes returned by Fetch.", "tier")
	m.cappedFetches = counter("tiercel_fetch_capped_total", "Calls of Fetch and ReadSegment that fetch.max.bytes cut short.").WithLabelValues()
	m.damage = counter("tiercel_data_loss_errors_total", "Calls, and partitions of a Fetch, that met damaged data.").WithLabelValues()
	m.storeRequests = counter("tiercel_store_requests_total", "Requests to the store, each retry included.", "operation", "result")
	m.storeBytes = counter("tiercel_store_bytes_total", "Bytes sent to or read from the store.", "operation")
	m.storeSeconds = factory.NewHistogramVec(prometheus.HistogramOpts{
		Name: "tiercel_store_request_duration_seconds", Help: "Time spent waiting for the store.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
	}, []string{"operation"})
	m.calls = counter("tiercel_grpc_calls_total", "Finished gRPC calls.", "method", "code")
	factory.NewGauge(prometheus.GaugeOpts{
		Name: "tiercel_build_info", Help: "Always 1.", ConstLabels: prometheus.Labels{"version": version.String()},
	}).Set(1)
	m.Fetched(0, 0)
	return m
}

func (m *Metrics) label(topic string) string {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.topics[topic] && len(m.topics) >= maxTopics {
		topic = otherTopics
	}
	if !m.topics[topic] {
		m.topics[topic] = true
		// Create each series at zero, or rate() would miss its first event.
		for _, o := range []operation{m.copies, m.fetches, m.deletes} {
			o.requests.WithLabelValues(topic)
			o.errors.WithLabelValues(topic)
			o.bytes.WithLabelValues(topic)
		}
	}
	return topic
}

func (o operation) count(topic string, bytes int64, err error) {
	o.requests.WithLabelValues(topic).Inc()
	if err == nil {
		o.bytes.WithLabelValues(topic).Add(float64(bytes))
	} else if !errors.Is(err, context.Canceled) {
		o.errors.WithLabelValues(topic).Inc()
	}
}

// Attempted counts an attempt to copy, read or delete a segment.
func (m *Metrics) Attempted(a remote.Attempt) {
	topic := m.label(cmp.Or(a.Segment.Topic, unknownTopic))
	switch a.Operation {
	case remote.Copying:
		m.copies.count(topic, a.Bytes, a.Err)
		if a.Err == nil {
			m.segmentSizes.Observe(float64(a.Bytes))
		}
	case remote.Reading:
		m.fetches.count(topic, a.Bytes, a.Err)
		if errkind.NotFound.Has(a.Err) || errors.Is(a.Err, catalog.ErrHole) {
			m.missing.Inc()
		}
	case remote.Deleting:
		m.deletes.count(topic, a.Bytes, a.Err)
	}
}

// Fetched counts the bytes of one call of Fetch.
func (m *Metrics) Fetched(local, remote int64) {
	m.fetchedBytes.WithLabelValues("local").Add(float64(local))
	m.fetchedBytes.WithLabelValues("remote").Add(float64(remote))
}

// Capped counts a call that fetch.max.bytes cut short.
func (m *Metrics) Capped() { m.cappedFetches.Inc() }

// Damaged counts a DATA_LOSS given to a client.
func (m *Metrics) Damaged() { m.damage.Inc() }

// Called counts a finished gRPC call.
func (m *Metrics) Called(method, code string) { m.calls.WithLabelValues(method, code).Inc() }

var storeResults = []struct {
	name   string
	causes []error
}{
	{"not_found", []error{store.ErrNotFound, store.ErrNoUpload}},
	{"exists", []error{store.ErrExists}},
	{"denied", []error{store.ErrDenied}},
	{"unavailable", []error{store.ErrUnavailable}},
	{"canceled", []error{context.Canceled, context.DeadlineExceeded}},
}

// StoreRequest counts one request to the store.
func (m *Metrics) StoreRequest(operation string, bytes int64, took time.Duration, err error) {
	m.storeRequests.WithLabelValues(operation, storeResult(err)).Inc()
	m.storeBytes.WithLabelValues(operation).Add(float64(bytes))
	m.storeSeconds.WithLabelValues(operation).Observe(took.Seconds())
}

func storeResult(err error) string {
	if err == nil {
		return "ok"
	}
	for _, result := range storeResults {
		for _, cause := range result.causes {
			if errors.Is(err, cause) {
				return result.name
			}
		}
	}
	return "error"
}
