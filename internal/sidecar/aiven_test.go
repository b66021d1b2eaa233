package sidecar

import (
	"crypto/sha256"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/testenv/testaiven"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/internal/testenv/testskip"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// aivenBucket is a directory with Aiven's segments of partition 0 of the topic "t".
type aivenBucket struct {
	t   *testing.T
	dir string
}

func (a aivenBucket) write(format string, s testaiven.Segment) testaiven.Written {
	s.Format = testaiven.Formats(1000)[format]
	s.Partition, _ = ids.ParsePartition("t", topicID, 0)
	return s.Write(a.t, a.dir+"/")
}

func (a aivenBucket) start(settings ...string) *rig {
	r := newRig(a.t, append(settings, "store.aiven.url=file://"+a.dir+"/")...)
	r.damaged = true // The rig's last check knows only Tiercel's own objects.
	return r
}

func epochLog(epoch int32, from, until int64) testlog.Log {
	return testlog.Log{Start: from, Batches: int(until - from), Epoch: epoch, ValueSize: 100}
}

func metadataOf(w testaiven.Written) *pb.RemoteLogSegmentMetadata {
	return &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: w.Proto()}
}

func TestAPartitionHoldsAivensSegmentsAndOurs(t *testing.T) {
	a := aivenBucket{t, t.TempDir()}
	old := a.write("compressed and encrypted", testaiven.Segment{Log: hundred(0).Bytes()})
	a.write("plain", testaiven.Segment{Log: hundred(1).Bytes()})
	unfinished := a.write("plain", testaiven.Segment{Log: hundred(2).Bytes()})
	require.NoError(t, os.Remove(unfinished.Path+".rsm-manifest"))
	before := testaiven.Files(t, a.dir)

	// The metadata was complete before the setting was added.
	r := newRig(t, quiet)
	r.damaged = true
	ours := r.handIn("t", hundred(2))
	r.awaitRebuilt()
	r.restart("store.aiven.url=file://"+a.dir+"/", testaiven.KeysSetting(t))
	r.requireContent(metadataOf(old), hundred(0).Bytes())
	r.requireRecords("t", 0, 0, 300)
	r.delete(ours.RemoteLogSegmentId)
	r.handIn("t", hundred(2))
	require.Len(t, r.list(t, "t"), 3)
	require.Equal(t, before, testaiven.Files(t, a.dir))

	// Retention needs no key.
	r.restart("store.aiven.keys=")
	_, err := r.read(r.ctx, metadataOf(old), 0, nil)
	requireCode(t, codes.FailedPrecondition, err, testaiven.KeyID, "store.aiven.keys")
	require.Contains(t, r.status(t, "t").LastError, "store.aiven.keys")
	r.delete(old.Proto())
	r.eventually(func(c *assert.CollectT) { assert.Len(c, testaiven.Files(t, a.dir), 5) })
	require.Equal(t, [3]int64{100, 300, 300}, r.offsets(t, "t"))

	_, err = r.DeletePartition(r.ctx, &pb.DeletePartitionRequest{Topic: "t", TopicId: topicID})
	require.NoError(t, err)
	r.eventually(func(c *assert.CollectT) {
		left, _ := filepath.Glob(a.dir + "/*")
		assert.Empty(c, slices.Concat(left, r.objects()))
	})
}

func TestTheListenerServesAivensBucketAsOneLog(t *testing.T) {
	a := aivenBucket{t, t.TempDir()}
	a.write("plain", testaiven.Segment{Log: epochLog(0, 0, 50).Bytes()})
	a.write("compressed", testaiven.Segment{Log: epochLog(0, 0, 50).Bytes()})
	a.write("plain", testaiven.Segment{StartOffset: 50, EndOffset: 59})
	a.write("encrypted", testaiven.Segment{Log: epochLog(0, 60, 130).Bytes()})
	// Epoch 1 was lost. Only the checkpoint of the last segment says that epoch 2 followed epoch 0.
	a.write("plain", testaiven.Segment{Log: slices.Concat(epochLog(0, 70, 80).Bytes(), epochLog(1, 80, 100).Bytes())})
	newest := a.write("encrypted", testaiven.Segment{Log: epochLog(2, 100, 150).Bytes(), Earlier: ids.History{{}}})
	before := testaiven.Files(t, a.dir)

	r := a.start(withListener, "store.read.only=true", testaiven.KeysSetting(t))
	require.Len(t, r.wire().metadata()["t"].Partitions, 1)
	client := r.franz(kgo.ConsumeTopics("t"), kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	require.Equal(t, r.recordsOf(epochLog(0, 0, 50), epochLog(0, 60, 100), epochLog(2, 100, 150)), r.poll(client, 140))
	require.Equal(t, int64(125), r.wire().listOffset("t", 0, testlog.FirstTimestamp+1250).Offset)
	_, err := r.DeleteSegment(r.ctx, &pb.DeleteSegmentRequest{SegmentId: newest.Proto()})
	requireCode(t, codes.FailedPrecondition, err, "store.read.only")
	require.Equal(t, before, testaiven.Files(t, a.dir))

	// The cluster goes on tiering with Aiven's plugin.
	a.write("compressed", testaiven.Segment{Log: epochLog(2, 150, 160).Bytes()})
	require.Equal(t, r.recordsOf(epochLog(2, 150, 160)), r.poll(client, 10))
}

func TestDamageInAivensBucketIsNeverTheEndOfTheLog(t *testing.T) {
	a := aivenBucket{t, t.TempDir()}
	first := a.write("plain", testaiven.Segment{Log: hundred(0).Bytes()})
	first.Flip(t, ".log", int(hundredBytes)-10)
	r := a.start(quiet)
	f := r.fetchOne(t, "t", 0, mib)
	requireCode(t, codes.DataLoss, f.err, first.Path+".log")
	_, err := r.read(r.ctx, metadataOf(first), hundredBytes-20, nil)
	requireCode(t, codes.DataLoss, err)

	a.write("plain", testaiven.Segment{Log: hundred(1).Bytes()}).EditManifest(t, func(m map[string]any) { m["version"] = "2" })
	r.restart()
	_, err = r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "t"})
	requireCode(t, codes.FailedPrecondition, err, `version "2"`)
}

// TestAivenSamples reads buckets that are not part of the project. TIERCEL_TEST_AIVEN_SAMPLES is a pattern for
// directories with the prefix "tiered/", each beside a listing of the topic "orders" named <directory>.expected.tsv.
func TestAivenSamples(t *testing.T) {
	pattern := os.Getenv("TIERCEL_TEST_AIVEN_SAMPLES")
	if pattern == "" {
		testskip.Skip(t, "samples that Aiven's plugin wrote, in TIERCEL_TEST_AIVEN_SAMPLES")
	}
	dirs, err := filepath.Glob(pattern)
	require.NoError(t, err)
	require.NotEmpty(t, dirs)
	for _, dir := range dirs {
		listing, err := os.ReadFile(dir + ".expected.tsv")
		require.NoError(t, err)
		r := aivenBucket{t, dir + "/tiered"}.start(withListener, "store.read.only=true")
		for status, level := range map[string]kgo.IsolationLevel{"": kgo.ReadUncommitted(), "\tcommitted": kgo.ReadCommitted()} {
			var want, got []string
			for _, line := range strings.Split(strings.TrimSpace(string(listing)), "\n")[1:] {
				if strings.HasSuffix(line, status) {
					want = append(want, line[:strings.LastIndexByte(line, '\t')])
				}
			}
			client := r.franz(kgo.ConsumeTopics("orders"), kgo.FetchIsolationLevel(level))
			for len(got) < len(want) {
				fetches := client.PollFetches(r.ctx)
				require.NoError(t, fetches.Err())
				fetches.EachRecord(func(k *kgo.Record) {
					got = append(got, fmt.Sprintf("%d\t%d\t%s\t%x", k.Partition, k.Offset, k.Key, sha256.Sum256(k.Value)))
				})
			}
			require.ElementsMatch(t, want, got)
			t.Logf("%s: %d records", dir, len(got))
		}
	}
}
