package hosted

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
)

func (r *rig) topic() Topic {
	r.t.Helper()
	topic, err := r.Topic(r.ctx, "t")
	require.NoError(r.t, err)
	return topic
}

func (r *rig) requireTopic(id ids.ID, partitions int64) {
	r.t.Helper()
	for _, l := range r.All() {
		require.NoError(r.t, l.pass(r.ctx))
		require.Equal(r.t, id, l.Status().Identity, l.Partition)
	}
	topic := r.neighbour().topic()
	require.Equal(r.t, []any{id, partitions}, []any{topic.ID, topic.Partitions})
}

func TestAPartitionThatIsCreatedAgainHasNewKeysInTheSameTopic(t *testing.T) {
	r := newRig(t)
	r.append(t0, "a")
	r.append(partition(1), "a")
	id, used := r.topic().ID, map[ids.ID]bool{}
	for range 35 { // more deletes than a state remembers
		require.NotContains(t, used, r.find(t0).Partition.TopicID)
		used[r.find(t0).Partition.TopicID] = true
		require.NoError(t, r.Delete(r.ctx, t0))
		r.append(t0, "a")
	}
	r.requireTopic(id, 2)
}

func TestATopicLastsUntilItsLastLogIsDeleted(t *testing.T) {
	r := newRig(t)
	for number := range int32(10) {
		r.append(partition(number), "a")
	}
	id := r.topic().ID
	for number := range int32(8) {
		require.NoError(t, r.Delete(r.ctx, partition(number)))
	}
	other := r.neighbour()
	other.append(partition(10), "a")
	assert.Equal(t, id, other.find(partition(10)).Partition.TopicID)
	require.NoError(t, r.Delete(r.ctx, partition(8)))
	require.NoError(t, r.Delete(r.ctx, partition(9)))
	r.adopt(partition(10))
	r.requireTopic(id, 11)

	require.NoError(t, r.Delete(r.ctx, partition(10)))
	assert.Equal(t, errkind.NotFound, errkind.KindOf(errOf(r.Topic(r.ctx, "t"))))
	r.append(t0, "a")
	r.append(partition(1), "a")
	require.NotEqual(t, id, r.topic().ID)
	r.requireTopic(r.find(t0).Partition.TopicID, 2)
	assert.Equal(t, r.topic().ID, r.find(partition(1)).Partition.TopicID)
}

func TestSidecarsThatCreateATopicAtOnceAgreeOnIt(t *testing.T) {
	r := newRig(t)
	other := r.neighbour()
	r.bucket.once("put", "/hosted/topic/", func() { other.append(t0, "a") })
	r.append(partition(1), "a")
	r.requireTopic(other.find(t0).Status().Identity, 2)
}

func TestPartitionsCreatedAtOnceShareATopicID(t *testing.T) {
	r := newRig(t)
	var appends errgroup.Group
	for i := range int32(12) {
		appends.Go(func() error { return r.tryAppend(partition(i%4), "a") })
	}
	require.NoError(t, appends.Wait())
	for _, l := range r.All() {
		assert.Equal(t, []any{r.topic().ID, int64(3)}, []any{l.Partition.TopicID, l.Offsets().End})
	}
	r.requireTopic(r.topic().ID, 4)
}

func TestATopicOfAnEarlierReleaseGetsOneIdentity(t *testing.T) {
	r := newRig(t)
	for _, number := range []int32{2, 10} {
		p := partition(number)
		p.TopicID = ids.NewID()
		r.append(p, "a")
		require.NoError(t, r.find(p.Name()).lockAndChange(r.ctx, func(s logstate.State) logstate.State {
			s.Identity = ids.ID{}
			return s
		}))
	}
	require.NoError(t, os.RemoveAll(filepath.Join(r.storeDir, "t/hosted/topic")))
	r.restart()
	lowest := r.find(partition(2)).Partition.TopicID
	assert.Equal(t, Topic{ID: lowest, Partitions: 11}, r.neighbour().topic())
	r.requireTopic(lowest, 11)
	require.NoError(t, r.Delete(r.ctx, partition(2)))
	r.requireTopic(lowest, 11)
}

func TestWhatATopicCostsDoesNotGrowWithItsPartitions(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.catalog.Refresh(r.ctx))
	for number := range int32(30) {
		r.bucket.hook(nil)
		r.append(partition(number), "a")
		require.NoError(t, r.pass(partition(number)))
		if number > 1 {
			require.Equal(t, 7, r.bucket.count("", "/hosted/topic/"), "two reads and one write of the record")
		}
	}
	r.restart()
	r.bucket.hook(nil)
	require.NoError(t, r.pass(t0))
	assert.Zero(t, r.bucket.count("", "/hosted/topic/"))
}
