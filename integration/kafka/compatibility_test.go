package kafka_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog"
)

func TestKafkaAndLocalogWriteTheSameBytes(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		d := newDriver(t, r, quickJVM)
		batches := randomBatches(2000)
		input := filepath.Join(t.TempDir(), "batches")
		require.NoError(t, os.WriteFile(input, slices.Concat(batches...), 0o600))
		for name, change := range map[string]func(*localog.Config){
			"rolled by size":       func(*localog.Config) {},
			"every batch indexed":  func(c *localog.Config) { c.IndexIntervalBytes = 0 },
			"no batch indexed":     func(c *localog.Config) { c.IndexIntervalBytes = 1 << 30 },
			"rolled by full index": func(c *localog.Config) { c.SegmentIndexBytes = 500 },
			"rolled by timestamps": func(c *localog.Config) { c.SegmentMs = 100_000 },
		} {
			config := smallSegments()
			change(&config)
			theirs := filepath.Join(t.TempDir(), "same-0")
			d.do("write-log", theirs, input, "1",
				fmt.Sprint("segment.bytes=", config.SegmentBytes), fmt.Sprint("segment.ms=", config.SegmentMs),
				fmt.Sprint("index.interval.bytes=", config.IndexIntervalBytes), fmt.Sprint("segment.index.bytes=", config.SegmentIndexBytes))
			ours := filepath.Join(t.TempDir(), "same-0")
			log := openLog(t, ours, config)
			for _, b := range batches {
				_, err := log.Append(b, localog.AppendOptions{Buffered: true})
				require.NoError(t, err)
			}
			require.NoError(t, log.Close())
			requireSameFiles(t, theirs, ours, name)
		}
	})
}

func TestKafkaWritesWhatLocalogOpens(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		c := newCluster(t, r)
		b := c.brokers[0]
		c.start()
		c.create("mixed")
		c.create("compacted", "cleanup.policy=compact", "min.cleanable.dirty.ratio=0")
		h := history{}
		c.produceMixed("mixed", h)
		c.produce("compacted", 1500, 1000, "keys=700", "codec=lz4")
		c.produce("compacted", 500, 1000, "keys=700", "transaction=doomed")
		c.do("abort", "doomed")
		c.produce("compacted", 500, 1000, "keys=700", "transaction=kept")
		c.do("commit", "kept")
		c.produce("compacted", 3000, 1000, "keys=300")
		await(t, "compaction", func() error {
			left := len(c.consume("compacted", uncommitted, 0))
			return errUnless(left < 2500, left)
		})
		b.stop()

		requireSame(t, h[uncommitted], readLog(t, copyDir(t, b.partitionDir("mixed"))), "cleanly stopped")
		compacted := parseRecords(t, c.do("read-log", copyDir(t, b.partitionDir("compacted"))))
		requireSame(t, compacted, readLog(t, copyDir(t, b.partitionDir("compacted"))), "compacted")
		requireFollowerWritesTheSame(t, b.partitionDir("mixed"))
		c.requireSameDumps(copyDir(t, b.partitionDir("mixed")))
		c.requireSameDumps(copyDir(t, b.partitionDir("compacted")))

		c.start()
		h.add(c.produce("mixed", 1500, 1000, "codec=zstd"))
		h.addAborted(c.produce("mixed", 100, 1000, "transaction=unfinished"))
		b.kill()
		requireSame(t, h[uncommitted], readLog(t, copyDir(t, b.partitionDir("mixed"))), "killed")
		c.requireSameDumps(copyDir(t, b.partitionDir("mixed")))
	})
}

func TestKafkaOpensWhatLocalogWrote(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		testenv.LargeDir(t, 6<<30)
		c := newCluster(t, r)
		b := c.brokers[0]
		c.start()
		_, err := c.try("create", "refused", "1", "segment.bytes=4294967296")
		require.ErrorContains(t, err, "Invalid value 4294967296 for configuration segment.bytes: Not a number of type INT")
		c.create("small")
		c.create("large")
		b.stop()

		small := writeLog(t, b.partitionDir("small"), smallSegments(), randomBatches(2000), 1)
		config := localog.DefaultConfig()
		config.SegmentBytes = 4 << 30
		large := writeLog(t, b.partitionDir("large"), config, [][]byte{uniformBatch(10, 100_000)}, 2200)
		require.Len(t, glob(t, b.partitionDir("large"), "*.index64"), 1)

		c.launch(b)
		receive(t, "the broker to give up", b.exited)
		require.Contains(t, b.log(), "is larger than the maximum allowed segment size of 2147483647")

		output(t, exec.Command(testenv.Binary(t), "downgrade", b.partitionDir("large")))
		c.start()
		for topic, want := range map[string][]record{"small": small, "large": large} {
			more := c.produce(topic, 10, 100)
			require.Equal(t, int64(len(want)), more[0].offset)
			requireSame(t, append(want, more...), c.consume(topic, uncommitted, 0), topic)
		}
		// These use the indexes that localog wrote.
		c.requireSeeks("small", small)
		middle := small[len(small)/2]
		require.Equal(t, middle, c.consume("small", uncommitted, middle.offset)[0])
	})
}

// requireFollowerWritesTheSame replicates a broker's log into localog.
func requireFollowerWritesTheSame(t *testing.T, leader string) {
	follower := filepath.Join(t.TempDir(), filepath.Base(leader))
	log := openLog(t, follower, smallSegments())
	for _, name := range glob(t, leader, "*.log") {
		content, err := os.ReadFile(name)
		require.NoError(t, err)
		for _, b := range splitBatches(t, content) {
			_, err := log.AppendAsFollower(b, localog.AppendOptions{Buffered: true})
			require.NoError(t, err)
		}
	}
	require.NoError(t, log.Close())
	requireSameFiles(t, leader, follower, "follower")
}

func (d *driver) requireSameDumps(dir string) {
	d.t.Helper()
	for _, args := range [][]string{
		{"*.log"}, {"*.log", "--deep-iteration"}, {"*.log", "--print-data-log"},
		{"*.index"}, {"*.timeindex"}, {"*.txnindex"},
	} {
		files := glob(d.t, dir, args[0])
		if len(files) == 0 && strings.HasPrefix(filepath.Base(dir), "compacted") {
			continue
		}
		command := append([]string{"dump-log", "--files", strings.Join(files, ",")}, args[1:]...)
		ours := output(d.t, exec.Command(testenv.Binary(d.t), command...))
		requireSame(d.t, d.do(command...), strings.Split(strings.TrimSuffix(ours, "\n"), "\n"), fmt.Sprint("dump-log ", dir, args))
	}
}

func requireSameFiles(t *testing.T, theirs, ours, what string) {
	t.Helper()
	for _, pattern := range []string{"*.log", "*.index", "*.timeindex"} {
		want, got := glob(t, theirs, pattern), glob(t, ours, pattern)
		require.Greater(t, len(want), 2, what)
		require.Len(t, got, len(want), what)
		for _, name := range want {
			a, err := os.ReadFile(name)
			require.NoError(t, err)
			b, err := os.ReadFile(filepath.Join(ours, filepath.Base(name)))
			require.NoError(t, err, what)
			require.True(t, bytes.Equal(a, b), "%s: %s differs: Kafka wrote %d bytes, localog %d", what, filepath.Base(name), len(a), len(b))
		}
	}
}

func copyDir(t testing.TB, dir string) string {
	copied := filepath.Join(t.TempDir(), filepath.Base(dir))
	require.NoError(t, os.CopyFS(copied, os.DirFS(dir)))
	return copied
}
