package release_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	createdTopic, doomedTopic, recordedTopic, groupName = "created", "doomed", "recorded", "group"
	// summarized is enough segments for a partition to have a summary.
	summarized = 40
	// The first segment of brokerTopic has a transaction that the second aborts.
	abortedProducer = 7
)

// listenerData is the contents.json of listener.tar.zst. That archive holds a data directory that Kafka clients
// have used, with the tail on and a cluster's snapshot.
type listenerData struct {
	TopicID string
	// Records are those of createdTopic. The first is tiered, the last is in the journal, and others are in a piece.
	Records span
	// Committed is groupName's offset.
	Committed int64
	ClusterID string
}

// kafkaSidecar is a sidecar with a listener, and a client of that.
type kafkaSidecar struct {
	*sidecar
	address string
	client  *kgo.Client
	admin   *kadm.Client
}

func startKafka(t *testing.T, dataDir string, settings ...string) kafkaSidecar {
	address := testenv.ReserveAddress(t)
	s := start(t, noStore, dataDir,
		append(settings, "kafka.listen="+address, "metrics.listen=127.0.0.1:0", "offsets.retention.minutes=2000000000")...)
	client, err := kgo.NewClient(kgo.SeedBrokers(address))
	require.NoError(t, err)
	t.Cleanup(client.Close)
	return kafkaSidecar{s, address, client, kadm.NewClient(client)}
}

// produce sends one record of an idempotent producer, and returns its offset.
func (s kafkaSidecar) produce(producerID int64, sequence int32, value []byte) int64 {
	request := testlog.Produce(createdTopic, 0, testlog.Sequenced(producerID, 0, sequence, value))
	reply, err := s.client.SeedBrokers()[0].Request(s.t.Context(), request)
	require.NoError(s.t, err)
	answer := reply.(*kmsg.ProduceResponse).Topics[0].Partitions[0]
	require.Zero(s.t, answer.ErrorCode)
	return answer.BaseOffset
}

func (s kafkaSidecar) create(topic string, settings map[string]*string) (id string) {
	created, err := s.admin.CreateTopic(s.t.Context(), 3, 1, settings, topic)
	require.NoError(s.t, err)
	return created.ID.String()
}

func TestFixturesOfTheListenerAndTheTail(t *testing.T) {
	const name = "listener.tar.zst"
	t.Parallel()
	if *writeFixtures != "" {
		dir := t.TempDir()
		writeArchive(t, name, dir, writeListenerData(t, dir))
	}
	eachArchive(t, name, func(t *testing.T, dir string, want listenerData) {
		s := startKafka(t, filepath.Join(dir, "data"))
		s.checkListenerData(want)
		await(t, func(c *assert.CollectT) {
			topics, err := s.admin.ListTopics(t.Context())
			require.NoError(c, err)
			require.NotContains(c, topics.Names(), doomedTopic)
		})
	})
	eachArchive(t, name, func(t *testing.T, dir string, want listenerData) {
		s := startKafka(t, t.TempDir(), "store.url=file://"+filepath.Join(dir, "data/remote"))
		s.fetch(brokerTopic, summarized-1)
		gets := s.scrape(t).values[`tiercel_store_requests_total{operation="get",result="ok"}`]
		assert.Positive(t, gets)
		assert.Less(t, gets, float64(summarized), "the summary saves reading each manifest")
		s.call(testenv.Binary(t), "adopt", "--all", "--topic", createdTopic)
		s.checkListenerData(want)
	})
}

func (s kafkaSidecar) checkListenerData(want listenerData) {
	t, ctx := s.t, s.t.Context()
	s.checkRecords(want.Records)
	assert.Equal(t, want.Records.End, s.produce(3, 0, nil))
	// Producers are forgotten after a day, so only the lack of a warning can show that their snapshot was read.
	assert.NotRegexp(t, `"level":"WARN","msg":"[^"]*snapshot`, s.log())

	topics, err := s.admin.ListTopics(ctx)
	require.NoError(t, err)
	assert.Equal(t, want.TopicID, topics[createdTopic].ID.String())
	assert.Len(t, topics[createdTopic].Partitions, 3)
	assert.Len(t, topics[recordedTopic].Partitions, 3, "only the cluster's snapshot has this topic")
	assert.Contains(t, s.call(testenv.Binary(t), "configs", "--describe", "--topic", createdTopic), "123456789")
	offsets, err := s.admin.FetchOffsets(ctx, groupName)
	require.NoError(t, err)
	assert.Equal(t, want.Committed, offsets[createdTopic][0].At)

	status, err := s.GetStatus(ctx, &pb.GetStatusRequest{})
	require.NoError(t, err)
	assert.Equal(t, want.ClusterID, status.Cluster.ClusterId)
	replies, err := receiveAll(s.Fetch(ctx, &pb.FetchRequest{
		Partitions: []*pb.FetchPartition{{Topic: brokerTopic}}, IsolationLevel: pb.IsolationLevel_ISOLATION_LEVEL_READ_COMMITTED,
	}))
	require.NoError(t, err)
	require.Len(t, replies[0].AbortedTransactions, 1)
	assert.EqualValues(t, abortedProducer, replies[0].AbortedTransactions[0].ProducerId)
}

func writeListenerData(t *testing.T, dir string) (want listenerData) {
	ctx, dataDir, root := t.Context(), filepath.Join(dir, "data"), t.TempDir()
	broker := startKafka(t, t.TempDir())
	broker.create(recordedTopic, map[string]*string{"remote.storage.enable": new("true")})
	s := startKafka(t, dataDir, "segment.roots="+root, "cluster.bootstrap.servers="+broker.address)
	// Nothing may depend on the day on which the archive is opened.
	s.alter("", map[string]string{"log.remote.tail.ms": "100"})
	want.TopicID = s.create(createdTopic, map[string]*string{
		"segment.bytes": new("123456789"), "segment.ms": new("3153600000000"), "retention.ms": new("-1"), "remote.tail.ack": new("true"),
	})

	for offset := range int64(summarized) {
		log := testlog.Batch(offset, 0, 0, []byte("plain"))
		if offset < 2 {
			log = [][]byte{testlog.Transactional(0, 0, abortedProducer, nil), testlog.Marker(1, 0, abortedProducer, false)}[offset]
		}
		_, err := s.copy(brokerSegment(t, root, brokerTopic, offset, log))
		require.NoError(t, err)
	}

	s.produce(1, 0, []byte("tiered"))
	s.roll(createdTopic)
	s.awaitSegment(createdTopic, 0)
	want.Committed = 2
	commit := kadm.Offsets{}
	commit.AddOffset(createdTopic, 0, want.Committed, -1)
	require.NoError(t, s.admin.CommitAllOffsets(ctx, groupName, commit))
	for sequence := range int32(10) {
		s.produce(2, sequence, make([]byte, 1_000_000))
	}
	awaitFile(t, dataDir, "remote/!tail/*/pieces/*/*/0/*/*")
	s.append(createdTopic, testlog.Batch(0, 0, testlog.FirstTimestamp+1, []byte("in the journal")))
	var records []batch.Record
	for batches := s.fetch(createdTopic, 0); len(batches) > 0; batches = batches[batchSize(t, batches):] {
		for record, err := range batch.Records(batches[:batchSize(t, batches)]) {
			require.NoError(t, err)
			records = append(records, record)
		}
	}
	require.Len(t, records, 12)
	want.Records = spanOf(createdTopic, records)

	awaitFile(t, dataDir, "remote/!cluster/*")
	status, err := s.GetStatus(ctx, &pb.GetStatusRequest{})
	require.NoError(t, err)
	want.ClusterID = status.Cluster.ClusterId
	require.NotEmpty(t, want.ClusterID)
	s.stop()
	for _, pattern := range []string{"remote/!summary/*/*/0/*", "group-offsets", "logs/*/*.snapshot"} {
		awaitFile(t, dataDir, pattern)
	}
	leaveTopicHalfDeleted(t, dataDir)
	return want
}

// leaveTopicHalfDeleted kills a sidecar whose delete cannot finish, because the store cannot be written.
func leaveTopicHalfDeleted(t *testing.T, dataDir string) {
	s := startKafka(t, dataDir)
	s.create(doomedTopic, nil)
	staging := filepath.Join(dataDir, "remote", "!staging")
	require.NoError(t, os.RemoveAll(staging))
	require.NoError(t, os.WriteFile(staging, nil, 0o600))
	_, err := s.admin.DeleteTopic(t.Context(), doomedTopic)
	require.NoError(t, err)
	s.kill()
	require.NoError(t, os.Remove(staging))
	require.Contains(t, string(readFile(t, dataDir, "deleting-topics.json")), doomedTopic)
}

func awaitFile(t *testing.T, dir, pattern string) {
	await(t, func(c *assert.CollectT) {
		found, _ := filepath.Glob(filepath.Join(dir, pattern))
		require.NotEmpty(c, found, pattern)
	})
}
