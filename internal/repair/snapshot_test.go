package repair

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/batch"
)

func (r *rig) putSnapshot(number int64, topics ...cluster.Topic) {
	key := fmt.Sprintf("%s%020d.json", cluster.Prefix, number)
	require.NoError(r.t, cluster.Format.Put(r.t.Context(), r.writable, key, cluster.Snapshot{IntervalMs: 1, Topics: topics}))
}

func tieredEvents(partitions ...cluster.Partition) cluster.Topic {
	return cluster.Topic{Name: events.Topic, ID: events.TopicID, Tiered: true, Partitions: partitions}
}

func TestVerifyFindsWhatKafkaBelievesToBeTiered(t *testing.T) {
	r := newRig(t)
	r.put(batches(0, 10, 20))
	verify := func() (messages []string) {
		report, err := r.Verify(t.Context(), VerifyOptions{})
		require.NoError(t, err)
		for _, f := range slices.Concat(report.Damaged, report.Unchecked) {
			messages = append(messages, f.Message[:len("Kafka believes that offsets 20 to 29 of events-0")])
		}
		return messages
	}
	r.putSnapshot(1, tieredEvents(cluster.Partition{Start: 12, TieredEnd: 20, End: 99}, cluster.Partition{Start: 5, End: 9}))
	assert.Empty(t, verify())
	r.putSnapshot(2, tieredEvents(cluster.Partition{Start: 4, TieredEnd: 30}, cluster.Partition{Start: 10, LocalStart: 15}))
	assert.Equal(t, []string{
		"Kafka believes that offsets 4 to 9 of events-0 a", "Kafka believes that offsets 20 to 29 of events-0",
		"Kafka believes that offsets 10 to 14 of events-1",
	}, verify())
}

func TestOnlyKafkasOwnHistoryOfADeletedTopicIsAnOrphan(t *testing.T) {
	r := newRig(t)
	put := func(id ids.ID, base int64) ids.SegmentID {
		src, segmentID := sourceOf(events, batches(0, base, base+10))
		segmentID.ID = id
		src.Metadata.RemoteLogSegmentId = segmentID.Proto()
		require.NoError(t, r.copy(t.Context(), r.writable, src))
		return segmentID
	}
	gc := func(options GCOptions) []Topic {
		report, err := r.GC(t.Context(), options)
		require.NoError(t, err)
		return report.Orphans
	}
	put(ids.ID{6: 0x40, 8: 0x80}, 0)
	uploaded := put(ids.ID{1}, 10)
	require.ErrorContains(t, r.CheckDeletable(t.Context(), Topic{State: Unknown}, false), "no snapshot knows")
	topic := tieredEvents(cluster.Partition{})
	r.putSnapshot(1, topic)
	listed, err := r.Topics(t.Context(), "")
	require.NoError(t, err)
	assert.Equal(t, [3]any{Live, int64(2), int64(2 * len(batches(0, 0, 10)))},
		[3]any{listed[0].State, listed[0].Segments, listed[0].LogicalBytes})
	require.ErrorContains(t, r.CheckDeletable(t.Context(), listed[0], false), "--force")

	topic.DeletedMs = 1
	r.putSnapshot(2, topic)
	assert.Empty(t, gc(GCOptions{DeleteOrphans: true}))
	r.delete(uploaded)
	assert.False(t, gc(GCOptions{Delete: true})[0].Removed)
	assert.True(t, gc(GCOptions{DeleteOrphans: true})[0].Removed)
	assert.Len(t, r.keys(), 2, "only the snapshots are left")
}

func TestABrokersEmptyDirectoryIsFilledOnce(t *testing.T) {
	r, dir := newRig(t), t.TempDir()
	r.put(batches(3, 0, 10))
	r.put(slices.Concat(batches(3, 10, 20), transactional(20, 7, false)))
	r.putSnapshot(1, tieredEvents(cluster.Partition{Start: 10}))
	partition := filepath.Join(dir, "events-0")
	require.NoError(t, os.Mkdir(partition, 0o700))
	for path, content := range map[string][]byte{
		filepath.Join(dir, ".lock"): nil, filepath.Join(partition, kafkafile.Name(0, kafkafile.Log)): make([]byte, 100),
		filepath.Join(partition, kafkafile.PartitionMetadata): kafkafile.FormatTopicID(ids.ID{1}.String()),
	} {
		require.NoError(t, os.WriteFile(path, content, 0o600))
	}
	recovery, err := r.Recovery(t.Context(), RecoveryOptions{})
	require.NoError(t, err)
	broker, err := durable.Disk.Lock(filepath.Join(dir, ".lock"), true)
	require.NoError(t, err)
	_, err = recovery.RestoreDirs(t.Context(), []string{dir})
	require.ErrorContains(t, err, "stop it first")
	require.NoError(t, broker.Close())

	// This is how a run leaves it that is killed between its two renames.
	work := workspaceOf(dir, events)
	require.NoError(t, os.Mkdir(work.dir, 0o700))
	require.NoError(t, os.Rename(partition, work.replacedPath()))
	for _, note := range []string{"is aborted", "has records already"} {
		report, err := recovery.RestoreDirs(t.Context(), []string{dir})
		require.NoError(t, err)
		require.Empty(t, report.Failed)
		assert.Contains(t, report.Notes[0].Message, note)
	}
	starts, err := os.ReadFile(filepath.Join(dir, "log-start-offset-checkpoint"))
	require.NoError(t, err)
	assert.Equal(t, "0\n1\nevents 0 10\n", string(starts))
	assert.NoFileExists(t, filepath.Join(partition, kafkafile.Name(0, kafkafile.Log)))
	content, err := os.ReadFile(filepath.Join(partition, kafkafile.Name(21, kafkafile.Log)))
	require.NoError(t, err)
	marker, err := batch.Verify(content)
	require.NoError(t, err)
	assert.Equal(t, [3]any{true, int64(21), int64(7 + retiredProducers)}, [3]any{marker.IsControl(), marker.BaseOffset, marker.ProducerID})
}
