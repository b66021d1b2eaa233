package kafka_test

import (
	"os"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// Kafka tiers no compacted topic, but it does tier one that was compacted in the past.
func TestKafkaTiersAOnceCompactedTopicWithEmptySegments(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		store, c := newBucket(t), newCluster(t, r)
		b := c.brokers[0]
		s := newSidecarBeside(b, store)
		s.start()
		for _, sharedDisk := range []string{"true", "false"} {
			t.Log("shared.disk=" + sharedDisk)
			b.stop()
			b.set("rsm.config.shared.disk=" + sharedDisk)
			c.start()
			topic := "shared-disk-" + sharedDisk
			empty := c.compactOnce(topic)
			h := history{uncommitted: c.consume(topic, uncommitted, 0), committed: c.consume(topic, committed, 0)}

			c.do("alter", topic, "cleanup.policy=delete")
			c.do("alter", topic, "remote.storage.enable=true")
			c.tierAll(topic)
			var storedEmpty []int64
			var next int64
			for _, segment := range s.segments(topic) {
				require.Equal(t, next, segment.StartOffset, "the stored offset ranges have no gap")
				next = segment.EndOffset + 1
				if segment.SegmentSizeInBytes == 0 {
					storedEmpty = append(storedEmpty, segment.StartOffset)
				}
			}
			require.Equal(t, empty, storedEmpty)

			c.requireHistory(topic, h)
			for _, offset := range empty {
				first := slices.IndexFunc(h[committed], func(r record) bool { return r.offset >= offset })
				requireSame(t, h[committed][first:], c.consume(topic, committed, offset), "from an empty segment")
			}
			s.requireConsume(topic, h)
		}
		require.NotContains(t, b.log(), "Tiercel cannot copy")
		output(t, store.tiercel([]string{"verify", "--deep"}))
	})
}

// compactOnce makes a topic whose first segment is empty, as are some in the middle, and returns
// their base offsets. A second pass of the cleaner would merge them with their neighbours, so
// compaction is turned on only when everything has been written.
func (c *cluster) compactOnce(topic string) (empty []int64) {
	b := c.brokers[0]
	c.create(topic)
	c.produce(topic, 2500, 1000, "keys=100")
	c.produce(topic, 1200, 1000)
	c.produce(topic, 4500, 1000, "keys=100")
	c.produce(topic, 1200, 1000)
	c.produce(topic, 10, 1000, "transaction=aborted")
	c.do("abort", "aborted")
	c.awaitMarkers(topic, history{committed: c.produce(topic, 1, 10)})
	bases := b.baseOffsets(topic)
	c.do("alter", topic, "cleanup.policy=compact", "min.cleanable.dirty.ratio=0")
	b.awaitCleaner(topic, bases[len(bases)-1])

	bases = b.baseOffsets(topic)
	for i, name := range glob(c.t, b.partitionDir(topic), "*.log") {
		info, err := os.Stat(name)
		require.NoError(c.t, err)
		if info.Size() == 0 {
			empty = append(empty, bases[i])
		}
	}
	require.Contains(c.t, empty, int64(0), "the cleaner emptied the first segment")
	require.Greater(c.t, empty[len(empty)-1], int64(3700), "the cleaner emptied a segment in the middle")
	return empty
}
