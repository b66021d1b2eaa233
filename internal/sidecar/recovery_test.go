package sidecar

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// removeLocal removes files of the log t-0, and the checkpoint that knows of them.
func (r *rig) removeLocal(patterns ...string) {
	for _, pattern := range append(patterns, "tiercel.checkpoint") {
		paths, _ := filepath.Glob(filepath.Join(r.dataDir, "logs/t-0", pattern))
		require.NotEmpty(r.t, paths)
		for _, path := range paths {
			require.NoError(r.t, os.Remove(path))
		}
	}
}

func TestALogThatLostItsTailNeverReusesTieredOffsets(t *testing.T) {
	t.Parallel()
	for _, lost := range [][]string{{"*200.*"}, {"*100.*", "*200.*"}} {
		r := newRig(t, keepLocal)
		r.fill("t", 0, 2)
		r.awaitTiered("t", 2)
		r.stop()
		r.removeLocal(lost...)
		r.start("log.local.retention.bytes=0")
		r.fill("t", 2, 3)
		r.awaitOffsets("t", 0, 300, 300)
		r.requireRecords("t", 0, 0, 300)
	}
}

func TestAnEmptiedSegmentIsNoHoleAndALostOneIs(t *testing.T) {
	t.Parallel()
	r := newRig(t, "remote.storage.enable=false")
	r.damaged = true
	r.fill("t", 0, 4)
	r.stop()
	require.NoError(t, os.Truncate(filepath.Join(r.dataDir, "logs/t-0/00000000000000000100.log"), 0))
	r.removeLocal()
	r.start("remote.storage.enable=true")
	r.awaitOffsets("t", 0, 400, 400)
	for offset, want := range map[int64]int{0: 300, 150: 200} {
		f := r.fetchOne(t, "t", offset, 0)
		require.NoError(t, f.err)
		records, _ := testlog.Decode(f.batches)
		assert.Len(t, records, want)
	}
	require.NoError(t, os.RemoveAll(r.path(r.list(t, "t")[2], "")))
	r.restartWithoutMetadata()
	requireCode(t, codes.DataLoss, r.fetchOne(t, "t", 0, 0).err, "200 to 299")
}

func TestABackupOfADeletedLogIsNotErased(t *testing.T) {
	t.Parallel()
	for _, withClaim := range []bool{false, true} {
		r, backup := newRig(t), filepath.Join(t.TempDir(), "t-0")
		r.damaged = true
		r.alter("t", map[string]string{"retention.bytes": "1GiB"})
		r.produce("t", hundred(0))
		r.stop()
		require.NoError(t, os.CopyFS(backup, os.DirFS(filepath.Join(r.dataDir, "logs/t-0"))))
		r.start()
		require.NoError(t, errOf(r.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "t"})))
		assert.Equal(t, "-1", r.setting("t", "retention.bytes"), "its settings go with it")
		r.stop()
		require.NoError(t, os.Rename(backup, filepath.Join(r.dataDir, "logs/t-0")))
		if !withClaim {
			r.removeLocal("tiercel-claim.json")
		}
		r.start()
		r.passes()
		kept, _ := filepath.Glob(filepath.Join(r.dataDir, "logs/t-0*/00000000000000000000.log"))
		assert.NotEmpty(t, kept)
	}
}

func TestAdoptionShortensNoLogsRetention(t *testing.T) {
	t.Parallel()
	a := newRig(t)
	a.alter("brief", map[string]string{"retention.bytes": "1GiB"})
	for _, topic := range []string{"brief", "kept", "refused"} {
		a.fill(topic, 0, 1)
		a.awaitTiered(topic, 1)
	}
	b := a.neighbour()
	require.NoError(t, errOf(b.Append(b.ctx, &pb.AppendRequest{Topic: "brief", Partition: 1, Records: []*pb.Record{{}}})))
	b.adopt("brief")
	assert.Equal(t, "-1", b.setting("brief", "retention.bytes"))

	c := a.neighbour("log.retention.ms=1000")
	c.alter("refused", map[string]string{"retention.bytes": "1"})
	requireCode(t, codes.FailedPrecondition, errOf(c.AdoptLog(c.ctx, &pb.AdoptLogRequest{Topic: "refused"})), "retention.bytes")
	c.adopt("kept")
	c.passes()
	c.requireRecords("kept", 0, 0, 100)
	a.awaitLost("kept")
}

func TestAnOwnerLearnsOfAnAdoptionDuringALongCopy(t *testing.T) {
	t.Parallel()
	old := newRig(t)
	arrived, release := old.steps.hold(func(s step) bool { return s.is("put", segment.DataName) })
	defer release()
	old.fill("t", 0, 1)
	<-arrived
	old.neighbour().adopt("t")
	old.awaitLost("t")
	requireCode(t, codes.FailedPrecondition, old.tryProduce("t", hundred(1)))
}

func TestAnOwnerGetsOverAWrongStoreOrALostState(t *testing.T) {
	t.Parallel()
	newest := func(r *rig) string {
		states, _ := filepath.Glob(filepath.Join(r.storeDir, "t/hosted/0/*.json"))
		return slices.Max(states)
	}
	for name, mishap := range map[string]func(r *rig){
		"wrong store": func(r *rig) {
			r.start("store.url=file://" + r.t.TempDir())
			r.awaitTiered("t", 1)
			r.stop()
		},
		"damaged state": func(r *rig) { flipByte(r.t, newest(r), 100) },
		"removed state": func(r *rig) { require.NoError(r.t, os.Remove(newest(r))) },
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, keepLocal)
			r.fill("t", 0, 1)
			r.awaitTiered("t", 1)
			r.produce("t", hundred(1))
			r.stop()
			mishap(r)
			r.start("store.url=file://"+r.storeDir, "log.local.retention.bytes=0")
			r.fill("t", 2, 3)
			r.awaitOffsets("t", 0, 300, 300)
			r.neighbour().requireRecords("t", 0, 0, 300)
		})
	}
}

func TestTheFirstBatchPassesOnFromAPartitionThatFails(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.handIn("failing", hundred(0))
	r.produce("healthy", hundred(0))
	r.steps.fail(errOutage, isDownload)
	got := r.fetch(t, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "failing", MaxBytes: 50}, {Topic: "healthy", MaxBytes: 50}}})
	requireCode(t, codes.Unavailable, got["failing"].err)
	assert.EqualValues(t, 4, got["healthy"].last.NextOffset)
}
