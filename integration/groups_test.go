package integration

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	groupPartitions = 4
	groupWait       = 2 * time.Minute
)

// appendToEach adds a record to each partition.
func (s *sidecar) appendToEach(t *testing.T, topic string) {
	for partition := range int32(groupPartitions) {
		_, err := s.Append(t.Context(), &pb.AppendRequest{Topic: topic, Partition: partition, Records: []*pb.Record{{}}})
		require.NoError(t, err)
	}
}

// groupWatch records what the consumers of one group own and read.
type groupWatch struct {
	t              *testing.T
	address, topic string

	mu     sync.Mutex
	owners map[int32]string
	// reads counts the deliveries of each record, and revoked the partitions that each consumer gave up.
	reads   map[[2]int64]int
	revoked map[string]int
}

// start runs a consumer that commits whatever it reads.
func (w *groupWatch) start(name string, options ...kgo.Opt) (stop func()) {
	assign := func(_ context.Context, _ *kgo.Client, topics map[string][]int32) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, partition := range topics[w.topic] {
			assert.Empty(w.t, w.owners[partition], "partition %d has two owners", partition)
			w.owners[partition] = name
		}
	}
	revoke := func(_ context.Context, _ *kgo.Client, topics map[string][]int32) {
		w.mu.Lock()
		defer w.mu.Unlock()
		for _, partition := range topics[w.topic] {
			delete(w.owners, partition)
			w.revoked[name]++
		}
	}
	client, err := kgo.NewClient(append(options,
		kgo.SeedBrokers(w.address), kgo.ConsumerGroup(w.topic), kgo.ConsumeTopics(w.topic), kgo.DisableAutoCommit(),
		kgo.HeartbeatInterval(100*time.Millisecond), kgo.SessionTimeout(2*groupWait), kgo.BlockRebalanceOnPoll(),
		kgo.FetchMaxWait(100*time.Millisecond),
		kgo.OnPartitionsAssigned(assign), kgo.OnPartitionsRevoked(revoke), kgo.OnPartitionsLost(revoke))...)
	require.NoError(w.t, err)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for ctx.Err() == nil {
			records := client.PollFetches(ctx).Records()
			assert.NoError(w.t, client.CommitRecords(context.Background(), records...))
			w.mu.Lock()
			for _, record := range records {
				w.reads[[2]int64{int64(record.Partition), record.Offset}]++
			}
			w.mu.Unlock()
			client.AllowRebalance()
		}
	})
	stop = sync.OnceFunc(func() {
		cancel()
		running.Wait()
		client.CloseAllowingRebalance()
	})
	w.t.Cleanup(stop)
	return stop
}

// await waits until the partitions have these owners, in any order, and each has had its records read once.
func (w *groupWatch) await(records int, owners ...string) {
	w.t.Helper()
	require.EventuallyWithT(w.t, func(t *assert.CollectT) {
		w.mu.Lock()
		defer w.mu.Unlock()
		assert.ElementsMatch(t, owners, slices.Collect(maps.Values(w.owners)))
		assert.Equal(t, slices.Repeat([]int{1}, records*groupPartitions), slices.Collect(maps.Values(w.reads)))
	}, groupWait, 10*time.Millisecond)
}

func (w *groupWatch) revokedFrom(name string) int {
	w.mu.Lock()
	defer w.mu.Unlock()
	return w.revoked[name]
}

func TestConsumersShareATopicAndReadEachRecordOnce(t *testing.T) {
	t.Parallel()
	address := testenv.ReserveAddress(t)
	s := startSidecar(t, testenv.MinIO(t), t.TempDir(), "kafka.listen="+address)
	watch := func(t *testing.T, topic string) *groupWatch {
		s.appendToEach(t, topic)
		return &groupWatch{
			t: t, address: address, topic: topic,
			owners: map[int32]string{}, reads: map[[2]int64]int{}, revoked: map[string]int{},
		}
	}
	for _, c := range []struct {
		name     string
		balancer kgo.GroupBalancer
		revoked  int
	}{{"eager", kgo.RangeBalancer(), 4}, {"cooperative", kgo.CooperativeStickyBalancer(), 2}} {
		t.Run(c.name, func(t *testing.T) {
			w := watch(t, c.name)
			stopFirst := w.start("a", kgo.Balancers(c.balancer))
			w.await(1, "a", "a", "a", "a")
			w.start("b", kgo.Balancers(c.balancer))
			s.appendToEach(t, c.name)
			w.await(2, "a", "a", "b", "b")
			require.Equal(t, c.revoked, w.revokedFrom("a"))
			stopFirst()
			s.appendToEach(t, c.name)
			w.await(3, "b", "b", "b", "b")
		})
	}
	t.Run("static", func(t *testing.T) {
		w := watch(t, "static")
		eager := kgo.Balancers(kgo.RangeBalancer())
		stopLeader := w.start("a", eager, kgo.InstanceID("a"))
		w.await(1, "a", "a", "a", "a")
		w.start("b", eager, kgo.InstanceID("b"))
		w.await(1, "a", "a", "b", "b")
		stopLeader()
		s.appendToEach(t, "static")
		w.start("a again", eager, kgo.InstanceID("a"))
		w.await(2, "a again", "a again", "b", "b")
		require.Zero(t, w.revokedFrom("b"), "the group rebalanced")
	})
}

func TestAcknowledgedOffsetsSurviveKillsOfAReadOnlySidecar(t *testing.T) {
	t.Parallel()
	s3, dir, address := testenv.MinIO(t), t.TempDir(), testenv.ReserveAddress(t)
	startSidecar(t, s3, t.TempDir()).appendToEach(t, "t")
	settings := []string{"kafka.listen=" + address, "store.read.only=true"}

	// Each group commits rising offsets, one at a time, so it must have the last one acknowledged or the one after.
	var acknowledged [8]int64
	for life := range 6 {
		s := startSidecar(t, s3, dir, settings...)
		ctx, cancel := context.WithTimeout(t.Context(), groupWait)
		var commits atomic.Int64
		var committers sync.WaitGroup
		for i := range acknowledged {
			client, err := kgo.NewClient(kgo.SeedBrokers(address))
			require.NoError(t, err)
			group := fmt.Sprint("group ", i)
			if life > 0 {
				found := fetchOffsets(ctx, t, client, group)
				require.Contains(t, []int64{acknowledged[i], acknowledged[i] + 1}, found[0])
				require.Equal(t, slices.Repeat(found[:1], groupPartitions), found)
				acknowledged[i] = found[0]
			}
			require.NoError(t, commitOffsets(ctx, client, group, acknowledged[i]))
			committers.Go(func() {
				defer client.Close()
				for commitOffsets(ctx, client, group, acknowledged[i]+1) == nil {
					acknowledged[i]++
					commits.Add(1)
				}
			})
		}
		require.Eventually(t, func() bool { return commits.Load() > 100 }, groupWait, time.Millisecond)
		s.kill()
		cancel()
		committers.Wait()
		require.NoError(t, os.Remove(filepath.Join(dir, "metadata.db")))
	}
}

func commitOffsets(ctx context.Context, client *kgo.Client, group string, offset int64) error {
	topic := kmsg.OffsetCommitRequestTopic{Topic: "t"}
	for partition := range int32(groupPartitions) {
		topic.Partitions = append(topic.Partitions, kmsg.OffsetCommitRequestTopicPartition{
			Partition: partition, Offset: offset,
		})
	}
	request := &kmsg.OffsetCommitRequest{Group: group, Generation: -1, Topics: []kmsg.OffsetCommitRequestTopic{topic}}
	reply, err := request.RequestWith(ctx, client)
	if err != nil {
		return err
	}
	return kerr.ErrorForCode(reply.Topics[0].Partitions[0].ErrorCode)
}

func fetchOffsets(ctx context.Context, t *testing.T, client *kgo.Client, group string) (offsets []int64) {
	reply, err := (&kmsg.OffsetFetchRequest{Group: group}).RequestWith(ctx, client)
	require.NoError(t, err)
	require.Len(t, reply.Topics, 1)
	for _, partition := range reply.Topics[0].Partitions {
		offsets = append(offsets, partition.Offset)
	}
	return offsets
}
