package metrics

import (
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
)

// Kafka counts what the Kafka listener does.
type Kafka struct {
	*Metrics
	connections     prometheus.Gauge
	requests, drops *prometheus.CounterVec
}

// NewKafka adds the listener's metrics, which a sidecar without one does not have.
func (m *Metrics) NewKafka() *Kafka {
	factory := promauto.With(m.Registry)
	counter := func(name, help string, labels ...string) *prometheus.CounterVec {
		return factory.NewCounterVec(prometheus.CounterOpts{Name: name, Help: help}, labels)
	}
	return &Kafka{
		Metrics: m,
		connections: factory.NewGauge(prometheus.GaugeOpts{
			Name: "tiercel_kafka_connections", Help: "Open connections of Kafka clients.",
		}),
		requests: counter("tiercel_kafka_requests_total", "Requests of Kafka clients.", "request"),
		drops: counter("tiercel_kafka_dropped_connections_total",
			"Connections of Kafka clients that the listener refused or closed for a fault.", "reason"),
	}
}

// Connected counts connections that opened or, if negative, closed.
func (k *Kafka) Connected(change int) { k.connections.Add(float64(change)) }

// Requested counts a request.
func (k *Kafka) Requested(name string) { k.requests.WithLabelValues(name).Inc() }

// Dropped counts a connection that was closed for a fault.
func (k *Kafka) Dropped(reason string) { k.drops.WithLabelValues(reason).Inc() }
