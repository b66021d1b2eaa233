package metrics

import (
	"cmp"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/remote"
)

// Watch adds the metrics that are read from the sidecar at each scrape.
func (m *Metrics) Watch(logs *hosted.Logs, tier *remote.Tier, budget *limit.Budget, priority *limit.Priority) {
	m.Registry.MustRegister(prometheus.CollectorFunc(func(out chan<- prometheus.Metric) {
		s := scrape{out}
		s.local(logs)
		s.store(tier)
		s.gauge("tiercel_memory_budget_used_bytes", "Bytes of memory.budget.bytes in use.", budget.Used())
		s.send(prometheus.CounterValue, "tiercel_replay_rest_seconds_total",
			"Time for which replays were held back for live readers.", priority.Rested().Seconds(), nil)
		s.topics(m.sumTopics(logs, tier))
	}))
}

type scrape struct{ out chan<- prometheus.Metric }

// send emits one sample. label is empty, or has one label's name and value.
func (s scrape) send(kind prometheus.ValueType, name, help string, value float64, label []string) {
	half := len(label) / 2
	metric, err := prometheus.NewConstMetric(prometheus.NewDesc(name, help, label[:half], nil), kind, value, label[half:]...)
	if err == nil { // A directory's name need not be UTF-8.
		s.out <- metric
	}
}

func (s scrape) gauge(name, help string, value int64, label ...string) {
	s.send(prometheus.GaugeValue, name, help, float64(value), label)
}

func (s scrape) counter(name, help string, value int64, label ...string) {
	s.send(prometheus.CounterValue, name, help, float64(value), label)
}

func oneIf(condition bool) int64 {
	if condition {
		return 1
	}
	return 0
}

func (s scrape) local(logs *hosted.Logs) {
	stats := logs.Stats()
	for reason, count := range stats.Rolls {
		s.counter("tiercel_log_rolls_total", "Segments sealed.", count, "reason", string(reason))
	}
	s.gauge("tiercel_log_open_files", "Descriptors held by hosted logs.", stats.OpenFiles)
	s.counter("tiercel_log_syncs_total", "Syncs of hosted logs' files and directories.", stats.Syncs)
	s.counter("tiercel_log_written_bytes_total", "Bytes written to hosted logs and their indexes.", stats.BytesWritten)
	s.gauge("tiercel_log_producers", "Idempotent producers that hosted logs remember.", logs.Producers())
	s.gauge("tiercel_tail_failing", "1 if the journal of the tails cannot be written, checked or trimmed.", oneIf(logs.TailErr() != nil))
	var offline int64
	for _, dir := range logs.Dirs() {
		s.gauge("tiercel_log_dir_offline", "1 if the log directory has failed.", oneIf(dir.Err != nil), "dir", dir.Path)
		s.gauge("tiercel_log_dir_free_bytes", "Free space in the log directory.", dir.FreeBytes, "dir", dir.Path)
		s.gauge("tiercel_log_dir_capacity_bytes", "Size of the log directory's filesystem.", dir.TotalBytes, "dir", dir.Path)
		for _, log := range dir.Logs {
			offline += oneIf(log.Err != nil)
		}
	}
	s.gauge("tiercel_log_offline_partitions", "Hosted logs that are damaged, or whose disk has failed.", offline)
}

func (s scrape) store(tier *remote.Tier) {
	status := tier.Status()
	s.gauge("tiercel_store_available", "1 if the store passed its check, and answered the last request without refusing the credentials.", oneIf(status.Err == nil))
	s.gauge("tiercel_metadata_rebuilding", "1 while the metadata is being rebuilt from the store.", oneIf(status.Rebuilding))
	if !status.ViewTime.IsZero() {
		s.gauge("tiercel_metadata_view_age_seconds", "Time since the last whole comparison of the metadata with the store began.",
			int64(time.Since(status.ViewTime).Seconds()))
	}
	s.gauge("tiercel_remote_copies_in_flight", "Copies that are running or waiting.", int64(len(tier.Copies())))
	s.counter("tiercel_cache_hits_total", "Chunks that were in memory, or on their way, when asked for.", status.Cache.Hits)
	s.counter("tiercel_cache_misses_total", "Chunks that were neither in memory nor on their way when asked for.", status.Cache.Misses)
	s.counter("tiercel_cache_disk_hits_total", "Chunks read from the disk cache.", status.Cache.DiskHits)
	s.gauge("tiercel_cache_size_bytes", "Bytes in the cache.", status.Cache.MemoryBytes, "medium", "memory")
	s.gauge("tiercel_cache_size_bytes", "Bytes in the cache.", status.Cache.DiskBytes, "medium", "disk")
}

type topicSum struct {
	localBytes, remoteBytes, remoteSegments int64
	lagBytes, lagSegments, lagSeconds       int64
	deleteBytes, deleteSegments             int64
	failing                                 int64
	tailAge, tailOverdue                    time.Duration
}

// sumTopics adds up each topic's partitions. It ignores errors from the metadata, which mean that it is
// being rebuilt; another gauge shows that.
func (m *Metrics) sumTopics(logs *hosted.Logs, tier *remote.Tier) map[string]*topicSum {
	sums := map[string]*topicSum{}
	of := func(topic string) *topicSum {
		label := m.label(topic)
		if sums[label] == nil {
			sums[label] = &topicSum{}
		}
		return sums[label]
	}
	failing := map[ids.Partition]bool{{}: tier.Failure(ids.Partition{}) != nil}
	for _, l := range logs.All() {
		status, sum := l.Status(), of(l.Partition.Topic)
		sum.localBytes += status.LocalBytes
		sum.lagBytes += status.LagBytes
		sum.lagSegments += status.LagSegments
		sum.lagSeconds = max(sum.lagSeconds, int64(status.Lag.Seconds()))
		sum.tailAge, sum.tailOverdue = max(sum.tailAge, status.TailAge), max(sum.tailOverdue, status.Overdue)
		failing[l.Partition] = status.Err != nil
	}
	partitions, _ := tier.Partitions("")
	for p, isHosted := range partitions {
		if recorded, err := tier.Catalog.Recorded(p, isHosted); err == nil {
			sum := of(p.Topic)
			sum.remoteBytes += recorded.Bytes
			sum.remoteSegments += recorded.Segments
		}
		failing[p] = failing[p] || tier.Failure(p) != nil
	}
	for p, fails := range failing {
		if fails {
			of(cmp.Or(p.Topic, unknownTopic)).failing++
		}
	}
	deleting, _ := tier.Catalog.Deleting()
	for _, segment := range deleting {
		sum := of(segment.Metadata.RemoteLogSegmentId.Topic)
		sum.deleteBytes += segment.Metadata.SegmentSizeInBytes
		sum.deleteSegments++
	}
	return sums
}

func (s scrape) topics(sums map[string]*topicSum) {
	for topic, sum := range sums {
		gauge := func(name, help string, value int64) { s.gauge(name, help, value, "topic", topic) }
		gauge("tiercel_log_size_bytes", "Bytes of hosted logs on the disk.", sum.localBytes)
		gauge("tiercel_remote_log_size_bytes", "Bytes of finished remote segments, before compression.", sum.remoteBytes)
		gauge("tiercel_remote_log_segments", "Finished remote segments.", sum.remoteSegments)
		gauge("tiercel_remote_copy_lag_bytes", "Bytes of hosted logs' sealed segments that are not yet copied.", sum.lagBytes)
		gauge("tiercel_remote_copy_lag_segments", "Hosted logs' sealed segments that are not yet copied.", sum.lagSegments)
		gauge("tiercel_remote_copy_lag_seconds", "How long the oldest sealed segment has waited to be copied.", sum.lagSeconds)
		seconds := func(name, help string, d time.Duration) {
			s.send(prometheus.GaugeValue, name, help, d.Seconds(), []string{"topic", topic})
		}
		seconds("tiercel_tail_age_seconds", "The age of the oldest record of a hosted log that is on one disk only.", sum.tailAge)
		seconds("tiercel_tail_overdue_seconds", "How far that age is past remote.tail.ms.", sum.tailOverdue)
		gauge("tiercel_remote_delete_lag_bytes", "Bytes of segments whose delete is not yet carried out.", sum.deleteBytes)
		gauge("tiercel_remote_delete_lag_segments", "Segments whose delete is not yet carried out.", sum.deleteSegments)
		gauge("tiercel_failing_partitions", "Partitions for which `tiercel status` shows an error.", sum.failing)
	}
}
