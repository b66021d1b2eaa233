package release_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestMetricsFollowTheWork(t *testing.T) {
	t.Parallel()
	const password = "a-password-under-an-unknown-key"
	store, proxy, settings := behindProxy(t)
	root, keyring := t.TempDir(), filepath.Join(t.TempDir(), "keyring")
	run(t, root, testenv.Binary(t), "keyring", "init", keyring)
	settings = append(settings, "metrics.listen=127.0.0.1:0", "segment.roots="+root, "fetch.max.bytes=25000",
		"store.encryption.keyring="+keyring, "logging.level=debug", "ssl.key.password="+password,
		"cache.read.ahead.bytes=0", "kafka.listen=127.0.0.1:0", "cluster.snapshot.interval.ms=500",
		"cluster.bootstrap.servers="+standInCluster(t))
	s := start(t, store, t.TempDir(), settings...)
	log := noisyBatches(0, 4, 10_000)
	size := len(log)

	// A broker's segments are copied, read in more than one call because of fetch.max.bytes, and deleted.
	var ids []*pb.RemoteLogSegmentId
	for offset := int64(0); offset < 12; offset += 4 {
		m, err := s.copy(brokerSegment(t, root, "broker", offset, noisyBatches(offset, 4, 10_000)))
		require.NoError(t, err)
		ids = append(ids, m.RemoteLogSegmentId)
	}
	_, err := s.read(ids[0])
	require.NoError(t, err)
	_, err = s.DeleteSegment(t.Context(), &pb.DeleteSegmentRequest{SegmentId: ids[0]})
	require.NoError(t, err)
	_, err = s.read(ids[0])
	require.Equal(t, codes.NotFound, status.Code(err))
	s.awaitMetrics(map[string]int{
		`remote_copy_requests_total{topic="broker"}`:                                       3,
		`remote_copy_bytes_total{topic="broker"}`:                                          3 * size,
		`remote_copy_errors_total{topic="broker"}`:                                         0,
		`remote_fetch_requests_total{topic="broker"}`:                                      2,
		`remote_fetch_bytes_total{topic="broker"}`:                                         size,
		`remote_fetch_errors_total{topic="broker"}`:                                        0,
		`remote_delete_requests_total{topic="broker"}`:                                     1,
		`remote_delete_bytes_total{topic="broker"}`:                                        size,
		`remote_log_size_bytes{topic="broker"}`:                                            2 * size,
		`remote_log_segments{topic="broker"}`:                                              2,
		`remote_segment_size_bytes_sum`:                                                    3 * size,
		`remote_segment_size_bytes_bucket{le="1.099511627776e+12"}`:                        3,
		`grpc_calls_total{code="NotFound",method="tiercel.v1.SegmentService/ReadSegment"}`: 1,
		`fetch_capped_total`:                                                               1,
		`cache_misses_total`:                                                               1,
		`cache_hits_total`:                                                                 1,
		`store_available`:                                                                  1,
	})

	// A hosted log is fetched from both tiers, and only the first fetch is capped.
	s.append("hosted", log)
	s.roll("hosted")
	s.alter("hosted", map[string]string{"local.retention.bytes": "0"})
	s.awaitLocalStart("hosted", 4)
	s.alter("hosted", map[string]string{"local.retention.bytes": "-1"})
	require.Len(t, s.fetch("hosted", 0), size/2)
	s.append("hosted", log[:size/4])
	require.Len(t, s.fetch("hosted", 4), size/4)
	s.awaitMetrics(map[string]int{
		`fetch_bytes_total{tier="remote"}`:         size / 2,
		`fetch_bytes_total{tier="local"}`:          size / 4,
		`remote_fetch_bytes_total{topic="hosted"}`: size / 2,
		`fetch_capped_total`:                       2,
		`log_rolls_total{reason="requested"}`:      1,
		`log_size_bytes{topic="hosted"}`:           size / 4,
		`remote_copy_lag_segments{topic="hosted"}`: 0,
	})

	// A Kafka client asks for a topic that does not exist.
	listening, err := s.GetStatus(t.Context(), &pb.GetStatusRequest{})
	require.NoError(t, err)
	kafka, err := kgo.NewClient(kgo.SeedBrokers(listening.KafkaListener.Address))
	require.NoError(t, err)
	_, err = kafka.Request(t.Context(),
		&kmsg.MetadataRequest{Topics: []kmsg.MetadataRequestTopic{{Topic: new("absent")}}})
	require.NoError(t, err)
	kafka.Close()
	s.awaitMetrics(map[string]int{
		`kafka_requests_total{request="Metadata"}`:                                 1,
		`kafka_errors_total{code="UNKNOWN_TOPIC_OR_PARTITION",request="Metadata"}`: 1,
		`kafka_connections`: 0,
	})

	// The store goes down.
	proxy.SetHook(func(testenv.Request) testenv.Fault { return testenv.SlowDown() })
	s.roll("hosted")
	late, copied := brokerSegment(t, root, "late", 0, log), make(chan error, 1)
	go func() { _, err := s.copy(late); copied <- err }()
	_, failure := s.read(ids[1])
	require.Equal(t, codes.Unavailable, status.Code(<-copied))
	require.Equal(t, codes.Unavailable, status.Code(failure))
	_, err = s.DeleteSegment(t.Context(), &pb.DeleteSegmentRequest{SegmentId: ids[2]})
	require.NoError(t, err)
	await(t, func(c *assert.CollectT) {
		now := s.scrape(c).values
		for _, series := range []string{
			`remote_copy_errors_total{topic="late"}`, `remote_copy_lag_seconds{topic="hosted"}`,
			`failing_partitions{topic="hosted"}`,
			`remote_delete_errors_total{topic="broker"}`, `store_requests_total{operation="get",result="unavailable"}`,
		} {
			assert.Positive(c, now["tiercel_"+series], series)
		}
	})
	outage := s.awaitMetrics(map[string]int{
		`store_available`: 0,
		`remote_fetch_errors_total{topic="broker"}`:  1,
		`remote_copy_lag_segments{topic="hosted"}`:   1,
		`remote_copy_lag_bytes{topic="hosted"}`:      size / 4,
		`remote_delete_lag_segments{topic="broker"}`: 1,
		`remote_delete_lag_bytes{topic="broker"}`:    size,
	})
	s.requireHealthy()
	described, err := s.DescribeConfigs(t.Context(), &pb.DescribeConfigsRequest{})
	require.NoError(t, err)
	state, err := s.GetStatus(t.Context(), &pb.GetStatusRequest{})
	require.NoError(t, err)

	proxy.SetHook(nil)
	healed := s.awaitMetrics(map[string]int{
		`store_available`:                            1,
		`remote_copy_lag_seconds{topic="hosted"}`:    0,
		`remote_copy_bytes_total{topic="hosted"}`:    size + size/4,
		`remote_delete_lag_segments{topic="broker"}`: 0,
		`remote_delete_bytes_total{topic="broker"}`:  2 * size,
		`failing_partitions{topic="hosted"}`:         0,
		`failing_partitions{topic="broker"}`:         0,
		`remote_copies_in_flight`:                    0,
		`data_loss_errors_total`:                     0,
	})

	keys := captures(`"key":\s*"([^"]+)"`, string(readFile(t, keyring)))
	require.NotEmpty(t, keys)
	shown := fmt.Sprintln(outage.text, s.log(), described, state, failure)
	for _, secret := range append(keys, store.SecretKey, password) {
		assert.False(t, strings.Contains(shown, secret), "%q shows", secret)
	}
	require.Equal(t, 404, s.statusOf(t, "/debug/pprof/"))

	t.Run("the released names remain", func(t *testing.T) { checkReleasedNames(t, "metrics", healed.names()) })
	t.Run("the manual has exactly these metrics", func(t *testing.T) { checkManual(t, healed) })
	t.Run("the alerts and the dashboard use only these", func(t *testing.T) { checkQueries(t, healed) })
}

func (s *sidecar) requireHealthy() {
	s.t.Helper()
	require.Equal(s.t, 200, s.statusOf(s.t, "/healthz"))
	require.Equal(s.t, 200, s.statusOf(s.t, "/readyz"))
	for _, service := range []string{"liveness", "", "tiercel.v1.SegmentService"} {
		reply, err := healthpb.NewHealthClient(s.conn).Check(s.t.Context(),
			&healthpb.HealthCheckRequest{Service: service})
		require.NoError(s.t, err)
		require.Equal(s.t, healthpb.HealthCheckResponse_SERVING, reply.Status, service)
	}
}

func TestStartsHealthyWithTheStoreDown(t *testing.T) {
	t.Parallel()
	store, proxy, settings := behindProxy(t)
	proxy.SetHook(func(testenv.Request) testenv.Fault { return testenv.Fault{Reset: true} })
	s := start(t, store, t.TempDir(), append(settings, "metrics.listen=127.0.0.1:0")...)
	s.requireHealthy()
	s.awaitMetrics(map[string]int{"store_available": 0})
	proxy.SetHook(nil)
	s.awaitMetrics(map[string]int{"store_available": 1})
}

func TestPprofWhenAskedFor(t *testing.T) {
	t.Parallel()
	s := start(t, noStore, t.TempDir(), "metrics.listen=127.0.0.1:0", "metrics.pprof.enable=true")
	code, stacks := s.get(t, "/debug/pprof/goroutine?debug=1")
	require.Equal(t, 200, code)
	require.Contains(t, stacks, "tiercel/server.Run")
}

func TestDamageIsCounted(t *testing.T) {
	t.Parallel()
	dataDir, root := t.TempDir(), t.TempDir()
	s := start(t, noStore, dataDir, "metrics.listen=127.0.0.1:0", "segment.roots="+root)
	m, err := s.copy(brokerSegment(t, root, "events", 0, noisyBatches(0, 2, 1000)))
	require.NoError(t, err)
	id := m.RemoteLogSegmentId
	path := filepath.Join(dataDir, "remote", id.Topic, id.TopicId, "0", id.Id, "segment.log")
	stored := readFile(t, path)
	stored[500]++
	require.NoError(t, os.WriteFile(path, stored, 0o600))

	_, err = s.read(id)
	require.Equal(t, codes.DataLoss, status.Code(err))
	// Fetch itself succeeds, and reports the damage for the partition.
	_, err = receiveAll(s.Fetch(t.Context(), &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "events"}}}))
	require.NoError(t, err)
	s.awaitMetrics(map[string]int{"data_loss_errors_total": 2, `remote_fetch_errors_total{topic="events"}`: 2})
}

func TestRefusedCopiesAndMissingSegmentsAreCounted(t *testing.T) {
	t.Parallel()
	s := start(t, noStore, t.TempDir(), "metrics.listen=127.0.0.1:0")
	_, err := s.copy(brokerSegment(t, t.TempDir(), "refused", 0, noisyBatches(0, 1, 10)))
	require.Equal(t, codes.PermissionDenied, status.Code(err))
	_, err = s.read(&pb.RemoteLogSegmentId{Topic: "absent", TopicId: "dGllcmNlbC1maXh0dXJlcw", Id: "dGllcmNlbC1maXh0dXJlcw"})
	require.Equal(t, codes.NotFound, status.Code(err))
	_, err = s.read(nil)
	require.Equal(t, codes.InvalidArgument, status.Code(err))
	s.awaitMetrics(map[string]int{
		`remote_copy_errors_total{topic="refused"}`:    1,
		`failing_partitions{topic="refused"}`:          1,
		`remote_fetch_errors_total{topic="absent"}`:    1,
		`failing_partitions{topic="absent"}`:           1,
		`remote_fetch_missing_total`:                   1,
		`remote_fetch_errors_total{topic="(unknown)"}`: 1,
		`failing_partitions{topic="(unknown)"}`:        1,
	})
}

func TestLabelsAreBounded(t *testing.T) {
	t.Parallel()
	const labelled, topics = 200, 210
	s := start(t, noStore, t.TempDir(), "metrics.listen=127.0.0.1:0", "remote.log.manager.task.interval.ms=30000")
	// A method that does not exist must not become a label.
	require.Error(t, s.conn.Invoke(t.Context(), "/absent/Method", &pb.RollRequest{}, &pb.RollResponse{}))
	record := noisyBatches(0, 1, 10)
	for i := range topics {
		s.append(fmt.Sprint("topic", i), record)
	}
	now := s.awaitMetrics(map[string]int{`log_size_bytes{topic="(other)"}`: (topics - labelled) * len(record)})
	require.NotContains(t, now.text, "absent")
	require.Len(t, slices.Compact(slices.Sorted(slices.Values(captures(`topic="([^"]*)"`, now.text)))), labelled+1)
	for name, labels := range now.labels() {
		for label := range labels {
			if strings.HasPrefix(name, "tiercel_") {
				assert.Contains(t,
					strings.Fields("topic dir tier medium reason operation result method code le version"), label, name)
			}
		}
	}
}
