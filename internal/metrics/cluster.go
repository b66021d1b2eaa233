package metrics

import (
	"errors"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tiercel/tiercel/internal/cluster"
)

// WatchCluster adds the metrics of a sidecar that records a Kafka cluster.
func (m *Metrics) WatchCluster(recorder *cluster.Recorder) {
	started := time.Now()
	m.Registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		s, health := scrape{out}, recorder.Health()
		if health.CheckedAt.IsZero() {
			health.CheckedAt = started
		}
		other := errors.Is(health.Err, cluster.ErrOtherCluster)
		s.gauge("tiercel_cluster_mismatch", "1 if the store's snapshots are of another cluster.", oneIf(other))
		s.gauge("tiercel_cluster_snapshot_age_seconds", "Time since the snapshot was last known to match the cluster.",
			int64(time.Since(health.CheckedAt).Seconds()))
		if !other {
			m.clusterLag(s, recorder.Stored.Last())
		}
	}))
}

func (m *Metrics) clusterLag(s scrape, snapshot *cluster.Snapshot) {
	type sum struct{ offsets, bytes, behindSeconds int64 }
	sums := map[string]sum{}
	for _, topic := range snapshot.AllTopics() {
		if !topic.Live() || !topic.Tiered {
			continue
		}
		label := m.label(topic.Name)
		total := sums[label]
		for number, p := range topic.Partitions {
			lag := topic.Lag(number)
			total.offsets, total.bytes = total.offsets+lag.Offsets, total.bytes+lag.Bytes
			if lag.Behind {
				total.behindSeconds = max(total.behindSeconds, int64(time.Since(time.UnixMilli(p.WaitingSinceMs)).Seconds()), 1)
			}
		}
		sums[label] = total
	}
	for topic, total := range sums {
		s.gauge("tiercel_cluster_lag_offsets", "Offsets that Kafka has not tiered.", total.offsets, "topic", topic)
		s.gauge("tiercel_cluster_lag_bytes", "An estimate of their bytes.", total.bytes, "topic", topic)
		s.gauge("tiercel_cluster_lag_seconds", "Time since a partition that has closed segments waiting was last tiered.",
			total.behindSeconds, "topic", topic)
	}
}
