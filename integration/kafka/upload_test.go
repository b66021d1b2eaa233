package kafka_test

import (
	"cmp"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
)

// archive is a prefix of the bucket that partition directories are uploaded to.
type archive struct {
	*sidecar
	// uploadedTwice says that it also gets each directory before the cleaner has run. It may then
	// keep records that the broker has since compacted away.
	uploadedTwice bool
}

// A broker writes directories with transactions, compaction and preallocation, and is killed. Tiercel
// uploads them, and what it reads back is compared with what that broker's own consumer reads.
//
// The seed fixes what is written, but not when the cleaner runs. So with TIERCEL_TEST_KAFKA_LOGS set,
// the directories are kept there as they were uploaded.
func TestKafkaDirectoriesAreUploadedAndReadBackAsKafkaReadsThem(t *testing.T) {
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("TIERCEL_TEST_KAFKA_SEED"), "1"), 10, 64)
	require.NoError(t, err)
	eachRelease(t, func(t *testing.T, r release) {
		t.Logf("TIERCEL_TEST_KAFKA_SEED=%d", seed)
		random := rand.New(rand.NewPCG(seed, 0))
		store, c := newBucket(t), newCluster(t, r)
		b := c.brokers[0]
		b.set("log.preallocate=true", "log.cleaner.backoff.ms=50")
		once, twice := newArchive(t, store, "once", false), newArchive(t, store, "twice", true)
		c.start()
		var workloads []*workload
		for _, topic := range []string{"uncompacted", "compacted-a", "compacted-b"} {
			c.create(topic, r.tinySegments(4096<<random.IntN(3)))
			workloads = append(workloads, newWorkload(c, topic, random))
		}
		compacted := workloads[1:]

		for _, w := range workloads {
			w.run(20)
			// This transaction spans segments, whatever the seed.
			w.produce(w.topic+"-0", 100)
			w.end(w.topic+"-0", false)
			w.run(20)
			w.awaitMarkers()
			keepCopy(t, b.partitionDir(w.topic), "before-cleaning")
			twice.upload(b.partitionDir(w.topic), random.IntN(2) == 0)
		}
		for _, w := range compacted {
			w.compact()
		}
		for _, w := range workloads {
			w.run(10)
			w.endAll()
			w.awaitMarkers()
			w.anchor()
			if w == workloads[0] || random.IntN(2) == 0 {
				w.produce(w.topic+"-left-open", 20)
				w.produce("", 3)
			}
			w.awaitMarkers()
		}
		restoredIDs := map[string]string{}
		for _, w := range workloads {
			for _, a := range []archive{once, twice} {
				restoredIDs[a.restoredName(w.topic)] = c.create(a.restoredName(w.topic))
			}
		}
		b.kill()

		for _, w := range workloads {
			dir := b.partitionDir(w.topic)
			keepCopy(t, dir, "after-the-kill")
			requirePreallocated(t, dir)
			for _, a := range []archive{once, twice} {
				a.upload(dir, true)
				name := a.restoredName(w.topic)
				a.restore(w.topic, restoredIDs[name], b.partitionDir(name))
			}
		}
		// The broker must show what its directories held when it was killed.
		b.set("log.cleaner.enable=false")
		c.start()
		for _, w := range workloads {
			for _, isolation := range []string{uncommitted, committed} {
				c.offsets(w.topic)
				shown, permitted := c.consume(w.topic, isolation, 0), w.permitted(isolation)
				t.Logf("%s, %s: the broker shows %d of %d records", w.topic, isolation, len(shown), len(permitted))
				requireSubsequence(t, shown, permitted, "the broker itself, against what was written")
				if isolation == uncommitted {
					require.Equal(t, slices.Contains(compacted, w), len(shown) < len(permitted), "compacted")
				}
				for _, a := range []archive{once, twice} {
					what := w.topic + ", " + isolation + ", uploaded " + a.name
					requireReadBack(a, printedValues(shown), printedValues(permitted), a.consume(w.topic, isolation),
						"tiercel consume of "+what)
					c.offsets(a.restoredName(w.topic))
					requireReadBack(a, shown, permitted, c.consume(a.restoredName(w.topic), isolation, 0),
						"Kafka's consumer on the restored "+what)
				}
			}
		}
		for _, a := range []archive{once, twice} {
			output(t, store.tiercel([]string{"verify", "--deep"}, a.settings...))
		}
	})
}

// compact turns compaction on, and writes on through several passes of the cleaner. It takes one
// pass to drop a transaction's records, another to set its marker's expiry, and a third to drop that.
func (w *workload) compact() {
	b := w.cluster.brokers[0]
	w.cluster.do("alter", w.topic, "cleanup.policy=compact", "min.cleanable.dirty.ratio=0", "delete.retention.ms=0")
	for range 4 {
		w.run(6)
		w.endAll()
		end := w.written[len(w.written)-1].offset
		for slices.Max(b.baseOffsets(w.topic)) <= end {
			w.produce("", 8)
		}
		b.awaitCleaner(w.topic, end)
	}
}

func newArchive(t *testing.T, store *bucket, name string, uploadedTwice bool) archive {
	s := newSidecar(t, store, name, "store.url=s3://"+store.Bucket+"/"+name)
	s.start()
	return archive{s, uploadedTwice}
}

func (a archive) upload(dir string, all bool) {
	a.t.Helper()
	output(a.t, a.client("upload", "--all="+strconv.FormatBool(all), dir))
}

func (a archive) restoredName(topic string) string { return topic + "-restored-" + a.name }

// restore replaces the directory of a stopped broker's empty topic, which has that id.
func (a archive) restore(topic, asTopicID, dir string) {
	a.t.Helper()
	parent := filepath.Join(filepath.Dir(filepath.Dir(dir)), "restoring")
	require.NoError(a.t, os.MkdirAll(parent, 0o750))
	args := []string{"restore", "--topic", topic, "--to", parent, "--as-topic-id=" + asTopicID}
	output(a.t, a.bucket.tiercel(args, a.settings...))
	require.NoError(a.t, os.RemoveAll(dir))
	require.NoError(a.t, os.Rename(filepath.Join(parent, topic+"-0"), dir))
}

// requireReadBack checks what a reader got from an archive against what the broker shows.
func requireReadBack[T comparable](a archive, shown, permitted, got []T, what string) {
	a.t.Helper()
	if !a.uploadedTwice {
		requireSame(a.t, shown, got, what)
		return
	}
	requireSubsequence(a.t, shown, got, what+" lacks a record that the broker shows")
	requireSubsequence(a.t, got, permitted, what+" has a record that is aborted, repeated or out of order")
}

// requireSubsequence checks that every item of part is in whole, in the same order.
func requireSubsequence[T comparable](t testing.TB, part, whole []T, what string) {
	t.Helper()
	require.NotEmpty(t, part, what)
	for i, item := range part {
		at := slices.Index(whole, item)
		if at < 0 {
			t.Fatalf("%s: item %d of %d, %+v", what, i, len(part), item)
		}
		whole = whole[at+1:]
	}
}

// requirePreallocated checks that the newest segment has kept the size that it was created with.
func requirePreallocated(t testing.TB, dir string) {
	t.Helper()
	info, err := os.Stat(slices.Max(glob(t, dir, "*.log")))
	require.NoError(t, err)
	require.Contains(t, []int64{4096, 8192, 16384}, info.Size(), "the size of %s", info.Name())
}

// keepCopy copies a partition directory to TIERCEL_TEST_KAFKA_LOGS, if that is set.
func keepCopy(t testing.TB, dir, stage string) {
	if kept := os.Getenv("TIERCEL_TEST_KAFKA_LOGS"); kept != "" {
		target := filepath.Join(kept, t.Name(), stage, filepath.Base(dir))
		require.NoError(t, os.RemoveAll(target))
		require.NoError(t, os.CopyFS(target, os.DirFS(dir)))
	}
}
