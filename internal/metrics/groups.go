package metrics

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/tiercel/tiercel/internal/groups"
)

// WatchGroups adds the metrics of consumer groups. None has a group's id as a label, since clients choose those.
func (m *Metrics) WatchGroups(coordinator *groups.Coordinator) {
	m.Registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		s, stats := scrape{out}, coordinator.Stats()
		s.gauge("tiercel_kafka_groups", "Consumer groups, with or without members.", stats.Groups)
		s.gauge("tiercel_kafka_group_members", "Members of all consumer groups.", stats.Members)
		s.counter("tiercel_kafka_group_rebalances_total", "Generations that consumer groups started.", stats.Rebalances)
		s.counter("tiercel_kafka_offset_commits_total", "Commits of offsets that were synced.", stats.Commits)
		s.counter("tiercel_kafka_offset_commit_errors_total",
			"Commits of offsets that met a limit, or could not be written.", stats.FailedCommits)
	}))
}
