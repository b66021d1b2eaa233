package kafka_test

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv/testaiven"
)

// aivenPrefix has no slash at its end, as the plugin allows.
const aivenPrefix = "tiered/kafka-"

// aivenRelease is the newest that loads Aiven's plugin, which needs a class that Kafka 4.4 no longer has.
const aivenRelease = "4.0.2"

// `make test-aiven` runs this test. It follows the steps of docs/aiven.md.
func TestAivenUsersSwitchWithARestart(t *testing.T) {
	if os.Getenv("TIERCEL_TEST_KAFKA") != string(tested[0]) {
		t.Setenv("TIERCEL_TEST_KAFKA", aivenRelease)
	}
	eachRelease(t, func(t *testing.T, r release) {
		store, c, root := newBucket(t), newCluster(t, r), t.TempDir()
		b, h := c.brokers[0], history{}
		private, public := testaiven.KeyFiles(t)
		keys := "store.aiven.keys=first=" + private
		b.tierThroughAiven(root, private, public)

		for i, format := range []testaiven.Format{
			{ChunkBytes: 100_000}, {ChunkBytes: 700_000, Encrypted: true},
			{ChunkBytes: 2 << 20, Compressed: true, Encrypted: true},
		} {
			t.Logf("tiering with Aiven's plugin: %+v", format)
			b.set("rsm.config.chunk.size="+strconv.Itoa(format.ChunkBytes),
				"rsm.config.compression.enabled="+strconv.FormatBool(format.Compressed),
				"rsm.config.encryption.enabled="+strconv.FormatBool(format.Encrypted))
			c.restart(b)
			if i == 0 {
				c.createTiered("orders", "segment.bytes=3145728")
			}
			c.produceMixed("orders", h)
			c.awaitTiered(b, "orders")
		}
		// This transaction begins in a segment of Aiven's, and is aborted in one of Tiercel's.
		straddling := c.produce("orders", 10, 1000, "transaction=straddling")
		h.addAborted(straddling)
		h.add(c.produce("orders", 400, 10_000))
		c.do("abort", "straddling")
		h.add(c.produce("orders", 1, 10))
		c.awaitMarkers("orders", h)
		aivenEnd := c.awaitTiered(b, "orders").localStart
		require.Greater(t, aivenEnd, straddling[9].offset)
		c.do("alter", "orders", "remote.log.copy.disable=true", "local.retention.bytes=-2")
		written := testaiven.Files(t, root)
		requireFormats(t, written)

		t.Log("reading a copy of the bucket in MinIO, with no change to the cluster")
		requireReadableAlone(t, c, store, written, root, keys, history{
			uncommitted: below(h[uncommitted], aivenEnd), committed: below(h[committed], straddling[0].offset),
		})

		t.Log("switching, with copies turned off")
		s := newSidecarBeside(b, store, "store.aiven.url=file://"+root+"/"+aivenPrefix, keys, "fetch.max.bytes=300000")
		s.start()
		c.restart(b)
		c.produceMixed("orders", h)
		c.requireHistory("orders", h)
		require.Empty(t, store.keys("orders"), "up to here, Aiven's plugin could take over again")

		t.Log("tiering more")
		c.do("alter", "orders", "remote.log.copy.disable=false", "local.retention.bytes=1")
		c.tierAll("orders")
		require.NotEmpty(t, store.keys("orders"))
		c.requireHistory("orders", h)
		c.requireSeeks("orders", h[uncommitted])
		s.requireConsume("orders", h)
		require.Contains(t, output(t, store.tiercel([]string{"verify", "--deep"}, s.settings...)), "No damage")
		require.True(t, maps.Equal(written, testaiven.Files(t, root)), "Aiven's objects have changed")

		t.Log("retention removes the old segments")
		var newBytes int64
		for _, segment := range s.segments("orders") {
			if segment.StartOffset >= aivenEnd {
				newBytes += segment.SegmentSizeInBytes
			}
		}
		own := store.keys("orders")
		c.do("alter", "orders", "retention.bytes="+strconv.FormatInt(newBytes, 10))
		await(t, "Aiven's objects to be deleted", func() error {
			left := glob(t, root, aivenPrefix+"*/*/*")
			return errUnless(len(left) == 0, left)
		})
		c.awaitOffsets("orders", "the start to move", func(o offsets) bool { return o.start == aivenEnd })
		require.Equal(t, own, store.keys("orders"))
		rest := h[committed][len(below(h[committed], aivenEnd)):]
		requireSame(t, rest, c.consume("orders", committed, aivenEnd), "what retention left")

		t.Log("Aiven's plugin can neither read nor delete the new segments")
		b.tierThroughAiven(root, private, public)
		c.restart(b)
		c.awaitOffsets("orders", "the start to be known", func(o offsets) bool { return o.start == aivenEnd })
		fetch := kmsg.NewPtrFetchRequest()
		fetch.Version, fetch.MaxBytes, fetch.MinBytes = 12, 1<<20, 1
		fetch.Topics = []kmsg.FetchRequestTopic{
			{Topic: "orders", Partitions: []kmsg.FetchRequestTopicPartition{fetchPartition(0, aivenEnd, 1<<20)}},
		}
		await(t, "a fetch to fail in Aiven's plugin", func() error {
			answer := ask[*kmsg.FetchResponse](endpoint{t, b.address}, fetch).Topics[0].Partitions[0]
			require.Empty(t, answer.RecordBatches)
			return errUnless(answer.ErrorCode != 0 && strings.Contains(b.log(), "KeyNotFoundException"), answer)
		})
		c.do("alter", "orders", "retention.bytes=1")
		c.awaitOffsets("orders", "everything to expire", func(o offsets) bool { return o.start > aivenEnd })
		require.Equal(t, own, store.keys("orders"))
	})
}

// tierThroughAiven loads Aiven's plugin, with its store in a directory.
func (b *broker) tierThroughAiven(root, privateKey, publicKey string) {
	require.NoError(b.t, remake(javaPath("target", "aiven", "resolved"), []string{javaPath("aiven", "pom.xml")},
		"mvn", "--batch-mode", "--quiet", "--file", javaPath("aiven")))
	b.tierThrough("127.0.0.1:1")
	b.set("remote.log.storage.manager.class.name=io.aiven.kafka.tieredstorage.RemoteStorageManager",
		"remote.log.storage.manager.class.path="+javaPath("target", "aiven", "libs", "*"),
		"rsm.config.storage.backend.class=io.aiven.kafka.tieredstorage.storage.filesystem.FileSystemStorage",
		"rsm.config.storage.root="+root, "rsm.config.key.prefix="+aivenPrefix,
		"rsm.config.encryption.key.pair.id=first", "rsm.config.encryption.key.pairs=first",
		"rsm.config.encryption.key.pairs.first.private.key.file="+privateKey,
		"rsm.config.encryption.key.pairs.first.public.key.file="+publicKey)
}

func (c *cluster) restart(b *broker) {
	if b.running() {
		b.stop()
	}
	c.start()
}

func below(records []record, offset int64) []record {
	return slices.DeleteFunc(slices.Clone(records), func(r record) bool { return r.offset >= offset })
}

// requireFormats checks that the plugin wrote what the test is meant to cover.
func requireFormats(t *testing.T, files map[string]string) {
	var manifests string
	for path, content := range files {
		if strings.HasSuffix(path, ".rsm-manifest") {
			manifests += content + "\n"
		}
	}
	for _, pattern := range []string{
		`"transformedChunkSize":100000,`, `"fixed".*"dataKey"`, `"variable".*"dataKey"`,
		`"segmentLeaderEpochs":\{[^}]*,`, `"transaction":\{`,
	} {
		require.Regexp(t, pattern, manifests)
	}
}

// requireReadableAlone uploads the plugin's objects, since Maven does not have its module for S3, and reads them
// through a read-only sidecar and the repair tools.
func requireReadableAlone(t *testing.T, c *cluster, store *bucket, files map[string]string, root, keys string, h history) {
	for path := range files {
		_, err := store.Client(t).FPutObject(t.Context(), store.Bucket, strings.TrimPrefix(path, root+"/"), path,
			minio.PutObjectOptions{})
		require.NoError(t, err)
	}
	settings := []string{"store.aiven.url=s3://" + store.Bucket + "/" + aivenPrefix, keys}
	s, listener := startListener(t, store, "reader", settings...)
	s.requireConsume("orders", h)
	c.do("connect", listener.address)
	c.requireHistory("orders", h)
	c.requireSeeks("orders", h[uncommitted])
	c.do("connect", c.brokers[0].address)
	s.stop()

	require.Contains(t, output(t, store.tiercel([]string{"verify", "--deep"}, settings...)), "No damage")
	dir := t.TempDir()
	output(t, store.tiercel([]string{"restore", "--topic", "orders", "--partition", "0", "--to", dir}, settings...))
	requireSame(t, h[uncommitted], parseRecords(t, c.do("read-log", filepath.Join(dir, "orders-0"))), "the restored log")
}
