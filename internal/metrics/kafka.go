package metrics

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// DropReason says why the Kafka listener closed a connection.
type DropReason string

// The reasons.
const (
	BadRequest         DropReason = "bad_request"
	Unauthenticated    DropReason = "unauthenticated"
	Stalled            DropReason = "stalled"
	TooManyConnections DropReason = "too_many_connections"
	NoMemory           DropReason = "no_memory"
	StoreFailed        DropReason = "store_failed"
	InternalError      DropReason = "internal_error"
)

var dropReasons = []DropReason{
	BadRequest, Unauthenticated, Stalled, TooManyConnections, NoMemory, StoreFailed, InternalError,
}

// Kafka counts what the Kafka listener does.
type Kafka struct {
	*Metrics
	connections                       prometheus.Gauge
	requests, errors, failures, drops *prometheus.CounterVec
}

// NewKafka adds the listener's metrics, which a sidecar without one does not have.
func (m *Metrics) NewKafka() *Kafka {
	factory := promauto.With(m.Registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	k := &Kafka{
		Metrics: m,
		connections: factory.NewGauge(prometheus.GaugeOpts{
			Name: "tiercel_kafka_connections", Help: "Open connections of Kafka clients.",
		}),
		requests: counter("tiercel_kafka_requests_total", "Requests of Kafka clients.", "request"),
		errors: counter("tiercel_kafka_errors_total",
			"Topics and partitions of Kafka requests that were answered with an error code.", "request", "code"),
		failures: counter("tiercel_kafka_failures_total",
			"Topics and partitions of Kafka requests that met damage or an outage.", "cause"),
		drops: counter("tiercel_kafka_dropped_connections_total",
			"Connections of Kafka clients that the listener refused or closed for a fault.", "reason"),
	}
	// A series must be seen at zero for its first event to show as a rise.
	k.failures.WithLabelValues("damage")
	k.failures.WithLabelValues("outage")
	for _, reason := range dropReasons {
		k.drops.WithLabelValues(string(reason))
	}
	return k
}

// Connected counts connections that opened or, if negative, closed.
func (k *Kafka) Connected(change int) { k.connections.Add(float64(change)) }

// Requested counts a request.
func (k *Kafka) Requested(name string) { k.requests.WithLabelValues(name).Inc() }

// Dropped counts a connection that was closed for a fault.
func (k *Kafka) Dropped(reason DropReason) { k.drops.WithLabelValues(string(reason)).Inc() }

// Answered counts an error code in a reply.
func (k *Kafka) Answered(request, code string) { k.errors.WithLabelValues(request, code).Inc() }

// Failed counts an error that is not the client's doing.
func (k *Kafka) Failed(damage bool) {
	if damage {
		k.Damaged()
		k.failures.WithLabelValues("damage").Inc()
	} else {
		k.failures.WithLabelValues("outage").Inc()
	}
}
