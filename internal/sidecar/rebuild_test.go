package sidecar

import (
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestDamagedMetadataIsSetAsideAndRebuilt(t *testing.T) {
	t.Parallel()
	page := os.Getpagesize()
	for name, damage := range map[string]func(file []byte) []byte{
		"not a database": func([]byte) []byte { return []byte(strings.Repeat("text", 5000)) },
		"cut short":      func(file []byte) []byte { return file[:3*page] },
		"zeroed pages":   func(file []byte) []byte { clear(file[2*page:]); return file },
		"random pages":   func(file []byte) []byte { _, _ = rand.NewChaCha8([32]byte{}).Read(file[2*page:]); return file },
		"changed values": func(file []byte) []byte {
			return []byte(strings.ReplaceAll(string(file), `"segments":3`, `"segments":2`))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.fill("hosted", 0, 3)
			r.awaitOffsets("hosted", 0, 300, 300)
			r.handIn("t", hundred(0))
			r.stop()
			path := filepath.Join(r.dataDir, "metadata.db")
			file, err := os.ReadFile(path)
			require.NoError(t, err)
			require.NoError(t, os.WriteFile(path, damage(file), 0o600))
			r.start()
			r.eventually(func(c *assert.CollectT) {
				reply, err := r.DescribePartition(r.ctx, &pb.DescribePartitionRequest{Topic: "hosted"})
				if err != nil {
					requireCode(t, codes.Unavailable, err)
				}
				assert.EqualValues(c, 3, reply.GetSegmentCount())
			})
			r.requireRecords("hosted", 0, 0, 300)
			r.requireRecords("t", 0, 0, 100)
			assert.FileExists(t, path+".damaged")
		})
	}
}

func TestDuringARebuildNothingIsReportedMissing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	m := r.handIn("t", hundred(0))
	r.stop()
	require.NoError(t, os.Remove(filepath.Join(r.dataDir, "metadata.db")))
	r.steps.fail(errOutage, func(s step) bool { return s.op == "list" })
	r.start()
	asks := func(ctx context.Context) []error {
		return []error{
			errOf(r.ListSegments(ctx, &pb.ListSegmentsRequest{})), errOf(r.ListSegments(ctx, &pb.ListSegmentsRequest{Topic: "t"})),
			errOf(r.FindSegment(ctx, &pb.FindSegmentRequest{Topic: "t"})), errOf(r.DescribePartition(ctx, &pb.DescribePartitionRequest{Topic: "t"})),
			errOf(r.ListOffsets(ctx, &pb.ListOffsetsRequest{Topic: "t"})),
		}
	}
	for _, err := range asks(r.ctx) {
		requireCode(t, codes.Unavailable, err)
	}
	r.requireContent(m, hundred(0).Bytes())
	require.NoError(t, errOf(r.GetSegment(r.ctx, &pb.GetSegmentRequest{SegmentId: m.RemoteLogSegmentId})))
	state, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
	require.NoError(t, err)
	assert.True(t, state.Store.Rebuilding)

	arrived, release := r.steps.hold(func(s step) bool { return s.op == "list" })
	go func() {
		<-arrived
		release()
	}()
	r.eventually(func(t *assert.CollectT) { assert.Equal(t, make([]error, 5), asks(r.ctx)) })
}

func TestSidecarsShareABucket(t *testing.T) {
	t.Parallel()
	a := newRig(t)
	b := a.neighbour()
	requireCode(t, codes.NotFound, b.fetchOne(t, "t", 0, 0).err)
	first, second := a.handIn("t", hundred(0)), a.handIn("t", hundred(1))
	b.requireContent(second, hundred(1).Bytes())
	b.delete(first.RemoteLogSegmentId)
	b.eventually(func(t *assert.CollectT) { assert.NoDirExists(t, a.path(first, "")) })
	requireCode(t, codes.NotFound, errOf(a.GetSegment(a.ctx, &pb.GetSegmentRequest{SegmentId: first.RemoteLogSegmentId})))
	for _, sidecar := range []*rig{a, b} {
		sidecar.eventually(func(t *assert.CollectT) { assert.EqualValues(t, 100, sidecar.status(t, "t").GetRemoteStartOffset()) })
	}

	b.steps.set(nil)
	b.passes()
	assert.Zero(t, b.steps.count("get", "")+b.steps.count("metadata", ""), "a pass with nothing to do only lists")
}

func TestDamageInTheBucketIsNeverTheEndOfData(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		object string
		damage func(t *testing.T, path string)
		want   codes.Code
	}{
		"data flipped":     {segment.DataName, func(t *testing.T, path string) { flipByte(t, path, 500) }, codes.DataLoss},
		"data cut":         {segment.DataName, func(t *testing.T, path string) { require.NoError(t, os.Truncate(path, 500)) }, codes.DataLoss},
		"data missing":     {segment.DataName, func(t *testing.T, path string) { require.NoError(t, os.Remove(path)) }, codes.DataLoss},
		"table flipped":    {segment.IndexesName, func(t *testing.T, path string) { flipByte(t, path, 30) }, codes.DataLoss},
		"manifest flipped": {segment.ManifestName, func(t *testing.T, path string) { flipByte(t, path, 170) }, codes.DataLoss},
		"manifest newer": {segment.ManifestName, func(t *testing.T, path string) {
			require.NoError(t, os.WriteFile(path, []byte(`{"version":2,"crc32c":"elsewhere"}`), 0o600))
		}, codes.FailedPrecondition},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.handIn("t", hundred(0))
			m := r.handIn("t", hundred(1))
			c.damage(t, r.path(m, c.object))
			r.restartWithoutMetadata()
			requireCode(t, c.want, errOf(r.read(r.ctx, m, 0, nil)), dirOf(m)+c.object)
			requireCode(t, c.want, r.fetchOne(t, "t", 100, 0).err, dirOf(m)+c.object)
			if earlier := r.fetchOne(t, "t", 0, 0); c.object == segment.ManifestName {
				requireCode(t, c.want, earlier.err) // It might show those records to be from a lost epoch.
				require.NoError(t, errOf(r.FindSegment(r.ctx, &pb.FindSegmentRequest{Topic: "t", LeaderEpoch: new(int32(0))})))
			} else {
				assert.Equal(t, hundred(0).Bytes(), earlier.batches)
			}
			if c.want == codes.DataLoss {
				r.delete(m.RemoteLogSegmentId)
				r.awaitOffsets("t", 0, 100, 100)
			}
			r.damaged = c.want != codes.DataLoss
		})
	}
}
