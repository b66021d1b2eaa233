package release_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// cluster is a prefix in a MinIO bucket that the released binary and the current one share.
type cluster struct {
	t                 *testing.T
	released, current string
	coding            string
	store             testenv.S3
	proxy             *testenv.Proxy
	settings          []string
}

// eachCoding runs a parallel subtest for each way of storing a segment, with a cluster of its own.
func eachCoding(t *testing.T, test func(c *cluster)) {
	if testing.Short() {
		t.Skip("builds the released commit: run without -short")
	}
	released := testenv.ReleasedBinary(t)
	for _, coding := range []string{"plain", "zstd", "encrypted"} {
		t.Run(coding, func(t *testing.T) {
			t.Parallel()
			c := &cluster{t: t, released: released, current: testenv.Binary(t), coding: coding}
			c.store, c.proxy, c.settings = behindProxy(t)
			switch coding {
			case "zstd":
				c.settings = append(c.settings, "store.compression=zstd")
			case "encrypted":
				// Each binary writes one of the keys.
				keyring := filepath.Join(t.TempDir(), "keyring")
				run(t, "", c.released, "keyring", "init", keyring)
				run(t, "", c.current, "keyring", "rotate", keyring)
				c.settings = append(c.settings, "store.encryption.keyring="+keyring)
			}
			test(c)
		})
	}
}

func (c *cluster) start(binary, dataDir string, settings ...string) *sidecar {
	c.t.Helper()
	return startBinary(c.t, binary, c.store, dataDir, slices.Concat(c.settings, settings)...)
}

// onStore runs verify, gc or restore, which must succeed, and returns its output.
func (c *cluster) onStore(binary string, args ...string) string {
	c.t.Helper()
	for _, setting := range c.settings {
		args = append(args, "--set", setting)
	}
	return runWithStore(c.t, c.store, c.t.TempDir(), append([]string{binary}, args...)...)
}

// verify checks every byte, and returns the number of segments.
func (c *cluster) verify(binary string) int {
	c.t.Helper()
	var report struct{ Segments int }
	require.NoError(c.t, json.Unmarshal([]byte(c.onStore(binary, "verify", "--deep", "--json")), &report))
	return report.Segments
}

// requireRestores restores partition 0 of a topic, and compares its records.
func (c *cluster) requireRestores(binary, topic string, want []batch.Record) {
	c.t.Helper()
	to := c.t.TempDir()
	c.onStore(binary, "restore", "--topic", topic, "--to", to)
	paths, err := filepath.Glob(filepath.Join(to, topic+"-0", "*.log"))
	require.NoError(c.t, err)
	var records []batch.Record
	for _, path := range paths {
		for batches := readFile(c.t, path); len(batches) > 0; batches = batches[batchSize(c.t, batches):] {
			for record, err := range batch.Records(batches[:batchSize(c.t, batches)]) {
				require.NoError(c.t, err)
				records = append(records, record)
			}
		}
	}
	require.NotEmpty(c.t, records)
	require.Equal(c.t, spanOf(topic, want), spanOf(topic, records))
}

// objects returns the ETag of each object by its key, as a plain S3 client sees them.
func (c *cluster) objects(t require.TestingT) map[string]string {
	objects, options := map[string]string{}, minio.ListObjectsOptions{Recursive: true}
	for object := range c.store.Client(c.t).ListObjects(c.t.Context(), c.store.Bucket, options) {
		require.NoError(t, object.Err)
		objects[object.Key] = object.ETag
	}
	return objects
}

// awaitRemoval waits until no object of these segments is left.
func (c *cluster) awaitRemoval(segments ...*pb.RemoteLogSegmentMetadata) {
	c.t.Helper()
	await(c.t, func(t *assert.CollectT) {
		for key := range c.objects(t) {
			for _, m := range segments {
				require.NotEqual(t, m.RemoteLogSegmentId.Id, path.Base(path.Dir(key)), "%s is left", key)
			}
		}
	})
}

// requireGCRemovesOnlyALeftover adds the data of a failed copy, so that gc has something to do.
func (c *cluster) requireGCRemovesOnlyALeftover(binary string) {
	c.t.Helper()
	const leftover = "cluster/failed/dGllcmNlbC1maXh0dXJlcw/0/AAAAAAAAAAAAAAAAAAAABw/segment.log"
	before := c.objects(c.t)
	_, err := c.store.Client(c.t).PutObject(c.t.Context(), c.store.Bucket, leftover, strings.NewReader("data"), 4,
		minio.PutObjectOptions{DisableContentSha256: true})
	require.NoError(c.t, err)
	c.onStore(binary, "gc", "--grace", "0", "--delete")
	require.Equal(c.t, before, c.objects(c.t))
}

// textRecords returns count records from an offset on. Their values are lines of about 300 kB that compress by half,
// so that four of them fill more than one chunk. Each starts with author.
func textRecords(author string, offset int64, count int) (records []batch.Record) {
	for end := offset + int64(count); offset < end; offset++ {
		value := fmt.Appendf(nil, "%s %d %x", author, offset, noise(int(offset), 150_000))
		records = append(records, batch.Record{Offset: offset, Timestamp: 1_700_000_000_000 + offset, Value: value})
	}
	return records
}

// call runs a command of a binary against the sidecar, and returns its output.
func (s *sidecar) call(binary string, args ...string) string {
	s.t.Helper()
	return run(s.t, "", slices.Concat([]string{binary, "--server=" + s.target}, args)...)
}

// requireConsumes compares everything that consume prints for partition 0 of a topic.
func (s *sidecar) requireConsumes(binary, topic string, want []batch.Record) {
	s.t.Helper()
	var lines bytes.Buffer
	for _, record := range want {
		lines.Write(record.Value)
		lines.WriteByte('\n')
	}
	got := s.call(binary, "consume", "--topic", topic)
	if got != lines.String() {
		const beginning = `(?m)^(\w+ \d+) `
		s.t.Fatalf("%s has other records\nwant %q\ngot  %q", topic, captures(beginning, lines.String()),
			captures(beginning, got))
	}
}

// tier appends records to a hosted log as a segment of their own, and waits until the bucket's state has them.
func (s *sidecar) tier(topic string, records []batch.Record) {
	s.t.Helper()
	s.alter(topic, map[string]string{"local.retention.bytes": "0"})
	s.append(topic, encode(records...))
	s.roll(topic)
	s.awaitLocalStart(topic, records[len(records)-1].Offset+1)
}

func (s *sidecar) segments(topic string) []*pb.RemoteLogSegmentMetadata {
	s.t.Helper()
	listed, err := s.ListSegments(s.t.Context(), &pb.ListSegmentsRequest{Topic: topic, Partition: new(int32(0))})
	require.NoError(s.t, err)
	return listed.Segments
}

// partitionDir writes a broker's directory for partition 0, with a segment for each list of records.
func partitionDir(t *testing.T, topic string, segments ...[]batch.Record) string {
	root := t.TempDir()
	for _, records := range segments {
		brokerSegment(t, root, topic, records[0].Offset, encode(records...))
	}
	return filepath.Join(root, topic+"-0")
}
