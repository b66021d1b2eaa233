package kafka_test

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

// With both settings, a segment is uploaded in three parts.
const multipart, largeSegments = "store.upload.part.bytes=5MiB", "segment.bytes=12582912"

func TestKafkaReadsTieredHistory(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		store, c := newBucket(t), newCluster(t, r)
		b := c.brokers[0]
		// Less than Kafka reads in a fetch, so that every stream has to continue.
		s := newSidecarBeside(b, store, "fetch.max.bytes=300000")
		c.start()
		topicID := c.createTiered("history")
		h := history{}
		c.produceMixed("history", h)

		// The broker has started without a sidecar. The first sidecar to start has no store.url.
		storeless := newProcess(t, "sidecar-without-a-store")
		serve := store.tiercel(nil)
		serve.Args = []string{serve.Path, "serve", "--set", "listen=" + s.address, "--set", "segment.roots=" + b.dir}
		storeless.run(serve)
		b.awaitLog("the sidecar is on its default store")
		require.Zero(t, c.offsets("history").localStart)
		storeless.stop()
		s.start()

		// This transaction starts in a remote segment and aborts in the local one.
		straddling := c.produce("history", 10, 1000, "transaction=straddling")
		h.addAborted(straddling)
		h.add(c.produce("history", 2500, 1000))
		c.do("abort", "straddling")
		h.add(c.produce("history", 1, 10))
		c.awaitMarkers("history", h)
		local := c.awaitTiered(b, "history")
		require.Greater(t, local.localStart, straddling[9].offset)
		require.Len(t, glob(t, b.partitionDir("history"), "*.txnindex"), 1, "the abort is local")
		c.requireHistory("history", h)

		c.requireSeeks("history", h[uncommitted])
		middle := h[committed][len(h[committed])/3:]
		requireSame(t, middle, c.consume("history", committed, middle[0].offset), "from the middle")

		c.tierAll("history")
		c.requireHistory("history", h)
		s.requireConsume("history", h)

		var listed []string
		var next int64
		for _, segment := range s.segments("history") {
			require.Equal(t, "REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED", segment.State)
			require.Equal(t, topicID, segment.RemoteLogSegmentID.TopicID)
			require.Equal(t, next, segment.StartOffset)
			next = segment.EndOffset + 1
			listed = append(listed, segment.RemoteLogSegmentID.ID)
		}
		require.Equal(t, local.end, next)
		requireSame(t, b.copiedSegments(), listed, "the broker's segments and grpcurl's")
	})
}

func TestKafkaTiersThroughCrashesAndOutages(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		store, c := newBucket(t), newCluster(t, r)
		b := c.brokers[0]
		s := newSidecarBeside(b, store, multipart)
		b.set("rsm.config.request.timeout.ms=5000", "rsm.config.copy.timeout.ms=15000")
		s.start()
		c.start()
		c.createTiered("faults", largeSegments)

		t.Log("kill -9 during a copy")
		copying := store.stall(laterParts)
		want := c.produce("faults", 2600, 10_000)
		interrupted := segmentOf(receive(t, "a copy", copying))
		s.kill()
		store.stall(nil)
		s.start()
		c.awaitTiered(b, "faults")
		require.Equal(t, interrupted, b.copiedSegments()[0], "the copy keeps its id")

		t.Log("kill -9 during a read")
		second := b.copiedSegments()[1]
		reading := store.stall(func(r testenv.Request) bool {
			return r.Operation == "Get" && strings.HasSuffix(r.Key, second+"/segment.log")
		})
		consumed := c.consumeInBackground("faults")
		receive(t, "a read", reading)
		s.kill()
		store.stall(nil)
		s.start()
		requireSame(t, want, consumed(), "read through a crash")

		t.Log("an outage of the store that outlasts the plugin's timeouts")
		before := c.offsets("faults").localStart
		s.stop()
		s.start()
		store.Stop()
		want = append(want, c.produce("faults", 1300, 10_000)...)
		consumed = c.consumeInBackground("faults")
		b.awaitLog("Tiercel cannot read")
		b.awaitLog("Tiercel cannot copy")
		require.Len(t, glob(t, b.partitionDir("faults"), "*.log"), 2, "what is not tiered stays")
		store.Start()
		requireSame(t, want, consumed(), "read through an outage")
		require.Greater(t, c.awaitTiered(b, "faults").localStart, before)
		requireSame(t, want, c.consume("faults", uncommitted, 0), "after the outage")

		await(t, "the failed copy to be cleared away", func() error {
			keys, uploads := store.keys("faults"), store.unfinishedUploads()
			return errUnless(len(keys) == 3*len(b.copiedSegments()) && len(uploads) == 0, append(keys, uploads...))
		})
	})
}

func TestKafkaDeletesLeaveNothing(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		store, c := newBucket(t), newCluster(t, r)
		b := c.brokers[0]
		s := newSidecarBeside(b, store, multipart)
		s.address = "unix://" + socketPath(t)
		b.set("rsm.config.address=" + s.address)
		s.start()
		c.start()
		records := map[string][]record{}
		for _, topic := range []string{"expired", "deleted", "turned-off", "kept"} {
			c.createTiered(topic)
			records[topic] = c.produce(topic, 600, 10_000)
		}
		for topic := range records {
			c.awaitTiered(b, topic)
			require.NotEmpty(t, store.keys(topic))
		}

		t.Log("retention by size, then by time")
		whole := len(store.keys("expired"))
		c.do("alter", "expired", "retention.bytes=3145728")
		await(t, "segments to expire", func() error {
			left := store.keys("expired")
			return errUnless(len(left) <= whole-2*3, left)
		})
		start := c.awaitOffsets("expired", "the start to move", func(o offsets) bool { return o.start > 0 }).start
		requireSame(t, records["expired"][start:], c.consume("expired", uncommitted, start), "what retention left")
		c.do("alter", "expired", "retention.ms=1000")
		store.awaitEmpty("expired")

		t.Log("deleting a topic, and turning its tiering off")
		c.do("delete", "deleted")
		store.awaitEmpty("deleted")
		c.do("alter", "turned-off", "remote.storage.enable=false", "remote.log.delete.on.disable=true")
		store.awaitEmpty("turned-off")

		t.Log("deleting a topic with a copy in flight and the store down")
		c.createTiered("unlucky", largeSegments)
		c.produce("unlucky", 2600, 10_000)
		c.awaitTiered(b, "unlucky")
		copying := store.stall(laterParts)
		c.produce("unlucky", 1300, 10_000)
		receive(t, "a copy", copying)
		require.NotEmpty(t, store.unfinishedUploads())
		store.Stop()
		store.stall(nil)
		c.do("delete", "unlucky")
		// The broker deletes on the thread that applies metadata, so it is done once it knows this topic.
		c.create("later")
		s.kill()
		s.start()
		store.Start()
		store.awaitEmpty("unlucky")

		requireSame(t, records["kept"], c.consume("kept", uncommitted, 0), "a topic that was left alone")
	})
}

func (b *broker) awaitLog(text string) {
	b.t.Helper()
	await(b.t, b.name+" to log "+text, func() error {
		return errUnless(strings.Contains(b.log(), text), "no such line")
	})
}

var copiedLine = regexp.MustCompile(`Copied \d+\.log to remote storage with segment-id: .*\bid=([\w-]{22})`)

// copiedSegments returns the ids of the copies that the broker has recorded as finished.
func (b *broker) copiedSegments() (ids []string) {
	for _, match := range copiedLine.FindAllStringSubmatch(b.log(), -1) {
		ids = append(ids, match[1])
	}
	return ids
}

// consumeInBackground starts a consumer, as inBackground does.
func (d *driver) consumeInBackground(topic string) (wait func() []record) {
	lines := d.inBackground("consume", topic, uncommitted, "0")
	return func() []record { return parseRecords(d.t, lines()) }
}

// socketPath returns a path within the length limit for Unix sockets, which t.TempDir may exceed.
func socketPath(t testing.TB) string {
	dir, err := os.MkdirTemp("", "tiercel")
	require.NoError(t, err)
	t.Cleanup(func() { os.RemoveAll(dir) })
	return dir + "/socket"
}
