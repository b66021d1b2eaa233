package sidecar

import (
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func writesState(s step) bool {
	return s.op == "put" && filepath.Base(filepath.Dir(filepath.Dir(s.key))) == "hosted"
}

func TestRecordsGivenUpInAWrongStoreSurviveInTheRightOne(t *testing.T) {
	t.Parallel()
	for _, deleteBefore := range []int64{0, 150, 200, 250} {
		r := newRig(t)
		r.fill("t", 0, 2)
		r.awaitOffsets("t", 0, 200, 200)
		r.restart("store.url=file://" + t.TempDir())
		r.adopt("t")
		r.produce("t", hundred(2))
		require.NoError(t, errOf(r.DeleteRecords(r.ctx, &pb.DeleteRecordsRequest{Topic: "t", BeforeOffset: deleteBefore})))
		r.restart("store.url=file://" + r.storeDir)
		r.roll("t")
		r.awaitOffsets("t", deleteBefore, 300, 300)
		r.consume(t, "t", 0, deleteBefore, 300)
	}
}

func TestABucketFromABackupGetsTheSegmentsThatItLacks(t *testing.T) {
	t.Parallel()
	r, backup := newRig(t, keepLocal), filepath.Join(t.TempDir(), "backup")
	r.fill("t", 0, 1)
	r.awaitTiered("t", 1)
	r.stop()
	require.NoError(t, os.CopyFS(backup, os.DirFS(filepath.Join(r.storeDir, "t"))))
	r.start()
	r.fill("t", 1, 3)
	r.awaitTiered("t", 3)
	r.stop()
	require.NoError(t, os.RemoveAll(filepath.Join(r.storeDir, "t")))
	require.NoError(t, os.Rename(backup, filepath.Join(r.storeDir, "t")))
	r.start()
	r.eventually(func(t *assert.CollectT) { assert.Len(t, r.objects(), 9) })
	r.awaitTiered("t", 3)
	r.neighbour().requireRecords("t", 0, 0, 300)
}

func TestALogWhoseDeleteFailedHalfWayTakesNoAppends(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill("t", 0, 1)
	r.awaitOffsets("t", 0, 100, 100)
	r.steps.fail(errOutage, func(s step) bool { return s.op == "metadata" })
	require.Error(t, errOf(r.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "t"})))
	r.steps.set(nil)
	requireCode(t, codes.Unavailable, r.tryProduce("t", hundred(1)), "being deleted")
	require.NoError(t, errOf(r.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "t"})))
	r.produce("t", hundred(0))
}

func TestAFailedAdoptionDoesNotLetADeleteClaimSuccess(t *testing.T) {
	t.Parallel()
	owner := newRig(t)
	owner.produce("t", hundred(0))
	other := owner.neighbour("remote.log.manager.task.interval.ms=3600000")
	other.steps.fail(errOutage, writesState)
	require.Error(t, errOf(other.AdoptLog(other.ctx, &pb.AdoptLogRequest{Topic: "t"})))
	other.steps.set(nil)
	requireCode(t, codes.FailedPrecondition, errOf(other.DeleteLog(other.ctx, &pb.DeleteLogRequest{Topic: "t"})), "not hosted by this sidecar")
}

func TestALogMovedToANewSidecarAndStoreKeepsItsRetention(t *testing.T) {
	t.Parallel()
	r := newRig(t, keepLocal)
	r.alter("t", map[string]string{"retention.ms": "-1"})
	r.fill("t", 0, 1)
	r.awaitTiered("t", 1)
	r.stop()
	r.damaged = true
	r.start("log.dirs="+filepath.Join(r.dataDir, "logs"), "data.dir="+t.TempDir(), "store.url=file://"+t.TempDir(),
		"log.retention.ms=1000", "log.local.retention.ms=-2")
	r.passes()
	assert.Equal(t, "-1", r.setting("t", "retention.ms"))
	r.requireRecords("t", 0, 0, 100)
}

// twoOwners returns sidecars with one partition of t each: 0 is kept for ever, and 1 up to 1 GiB.
func twoOwners(t *testing.T) (keeper, trimmer *rig) {
	keeper = newRig(t)
	keeper.damaged = true
	keeper.produce("t", hundred(0))
	trimmer = keeper.neighbour()
	trimmer.alter("t", map[string]string{"retention.bytes": "1GiB"})
	require.NoError(t, errOf(trimmer.Append(trimmer.ctx, &pb.AppendRequest{Topic: "t", Partition: 1, Records: []*pb.Record{{}}})))
	trimmer.stop()
	return keeper, trimmer
}

func TestAdoptionKeepsTheRetentionOfAnOfflinePartition(t *testing.T) {
	t.Parallel()
	for _, name := range []string{"tiercel.checkpoint", "tiercel-claim.json"} {
		r, _ := twoOwners(t)
		r.stop()
		require.NoError(t, os.WriteFile(filepath.Join(r.dataDir, "logs/t-0", name), []byte("damaged"), 0o600))
		r.start()
		require.NoError(t, errOf(r.AdoptLog(r.ctx, &pb.AdoptLogRequest{Topic: "t", Partition: 1})))
		assert.Equal(t, "-1", r.setting("t", "retention.bytes"), name)
	}
}

func TestTheKeptFilesOfARestartedLogOpen(t *testing.T) {
	t.Parallel()
	r := newRig(t, keepLocal)
	r.fill("t", 0, 2)
	r.awaitTiered("t", 2)
	r.stop()
	r.removeLocal("*100.*", "*200.*")
	r.start()
	strays, _ := filepath.Glob(filepath.Join(r.dataDir, "logs/*-stray"))
	require.Len(t, strays, 1)
	dir := filepath.Join(t.TempDir(), "t-0")
	require.NoError(t, os.CopyFS(dir, os.DirFS(strays[0])))
	kept, err := localog.Open(dir, localog.Options{})
	require.NoError(t, err)
	assert.EqualValues(t, 100, kept.Offsets().End)
	require.NoError(t, kept.Close())
}

func TestANewDataDirGetsATopicsSettingsThoughAPartitionIsOffline(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.damaged = true
	r.alter("t", map[string]string{"remote.storage.enable": "false"})
	r.produce("t", hundred(0))
	require.NoError(t, errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Partition: 1, Records: []*pb.Record{{}}})))
	r.stop()
	require.NoError(t, os.WriteFile(filepath.Join(r.dataDir, "logs/t-1/tiercel.checkpoint"), nil, 0o600))
	r.start("log.dirs="+filepath.Join(r.dataDir, "logs"), "data.dir="+t.TempDir())
	r.eventually(func(t *assert.CollectT) { assert.Equal(t, "false", r.setting("t", "remote.storage.enable")) })
}

func TestRecordsAppendedAfterADeleteThatSeemedToFailAreKept(t *testing.T) {
	t.Parallel()
	for appends := range 2 {
		r := newRig(t, "remote.log.manager.task.interval.ms=3600000")
		r.produce("t", hundred(0))
		landed := new(atomic.Bool)
		r.steps.set(func(s step) error {
			if landed.Load() {
				return errOutage
			}
			err := s.do()
			if writesState(s) {
				landed.Store(true)
				return errOutage
			}
			return err
		})
		require.Error(t, errOf(r.DeleteLog(r.ctx, &pb.DeleteLogRequest{Topic: "t"})))
		if appends > 0 {
			r.produce("t", hundred(1))
		}
		r.stop()
		r.steps.set(nil)
		r.start("remote.log.manager.task.interval.ms=100")
		r.eventually(func(t *assert.CollectT) { assert.NoDirExists(t, filepath.Join(r.dataDir, "logs/t-0")) })
		kept, _ := filepath.Glob(filepath.Join(r.dataDir, "logs/*-stray/*.log"))
		assert.Len(t, kept, appends)
	}
}
