package producers

import (
	"fmt"
	"log/slog"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// rig writes snapshots only when a call needs one, unless a test starts the background work.
type rig struct {
	*Log
	t      *testing.T
	dir    string
	census *Census
	work   *background.Group
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	r := &rig{t: t, dir: filepath.Join(t.TempDir(), "t-0"), work: background.NewGroup()}
	r.work.Stop()
	r.open()
	t.Cleanup(func() { r.work.Stop(); require.NoError(t, r.Close()) })
	return r
}

func (r *rig) open() {
	logger := slog.New(slog.DiscardHandler)
	local, err := localog.Open(r.dir, localog.Options{Logger: logger})
	require.NoError(r.t, err)
	r.census = new(Census)
	r.Log = Wrap(local, Options{Census: r.census, Work: r.work, Logger: logger})
}

// crash loses all that is only in this package's memory.
func (r *rig) crash() {
	r.work.Stop()
	require.NoError(r.t, r.Close())
	r.open()
}

func (r *rig) try(id int64, sequence int32, value []byte) (int64, error) {
	appended, _, err := r.Produce(testlog.Sequenced(id, 0, sequence, value), localog.AppendOptions{Buffered: true})
	return appended.BaseOffset, err
}

func (r *rig) produce(id int64, sequence int32) int64 {
	r.t.Helper()
	offset, err := r.try(id, sequence, []byte("value"))
	require.NoError(r.t, err)
	return offset
}

func (r *rig) roll() int64 {
	base, err := r.Roll()
	require.NoError(r.t, err)
	return base
}

func (r *rig) snapshots() []string {
	paths, err := filepath.Glob(filepath.Join(r.dir, "*.snapshot*"))
	require.NoError(r.t, err)
	return paths
}

func TestARepeatKeepsItsOffsetThroughCrashesRollsAndReleases(t *testing.T) {
	for seed := range uint64(8) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			r, random := newRig(t), rand.New(rand.NewPCG(seed, 0))
			var offsets [3][]int64 // by producer and sequence
			for range 150 {
				id := random.IntN(len(offsets))
				sent, end := offsets[id], r.Offsets().End
				switch step := random.IntN(20); {
				case step < 8 || len(sent) == 0:
					require.Equal(t, end, r.produce(int64(id), int32(len(sent))))
					offsets[id] = append(sent, end)
				case step < 13:
					sequence := len(sent) - 1 - random.IntN(min(len(sent), rememberedBatches))
					require.Equal(t, sent[sequence], r.produce(int64(id), int32(sequence)))
					require.Equal(t, end, r.Offsets().End)
					_, err := r.try(int64(id), int32(len(sent)+1), nil)
					require.ErrorIs(t, err, ErrOutOfOrder)
				case step == 13:
					_, err := r.Append(testlog.Batch(0, 0, 0, nil), localog.AppendOptions{Buffered: true})
					require.NoError(t, err)
				case step < 16:
					r.roll()
				case step == 16:
					require.NoError(t, r.Release(end))
				case step == 17:
					require.NoError(t, r.AdvanceStartOffset(random.Int64N(end+1)))
				default:
					r.crash()
				}
			}
		})
	}
}

func TestASegmentsSnapshotHasNoLaterBatch(t *testing.T) {
	for _, crash := range []bool{false, true} {
		t.Run(fmt.Sprint("crash ", crash), func(t *testing.T) {
			r := newRig(t)
			r.produce(1, 0)
			end := r.roll()
			r.produce(1, 1)
			r.produce(2, 0)
			if crash {
				r.crash()
			}
			require.NoError(t, r.SnapshotThrough(end))
			content, err := os.ReadFile(r.path(end))
			require.NoError(t, err)
			var entries []kafkafile.ProducerState
			require.NoError(t, readSnapshot(content, func(e kafkafile.ProducerState) { entries = append(entries, e) }))
			require.Len(t, entries, 1)
			assert.InDelta(t, time.Now().UnixMilli(), entries[0].Timestamp, float64(time.Hour.Milliseconds()))
			entries[0].Timestamp = 0
			assert.Equal(t, kafkafile.ProducerState{ProducerID: 1, CoordinatorEpoch: -1, TransactionFirstOffset: -1}, entries[0])
		})
	}
}

func TestRecoveryReadsOnlyTheEndOfASegment(t *testing.T) {
	r := newRig(t)
	r.work = background.NewGroup()
	r.Log = Wrap(r.Log.Log, Options{Census: r.census, Work: r.work, Logger: r.options.Logger})
	r.produce(1, 0)
	for sequence := range int32(snapshotBytes/1_000_000 + 2) {
		_, err := r.try(2, sequence, make([]byte, 1_000_000))
		require.NoError(t, err)
	}
	require.EventuallyWithT(t, func(t *assert.CollectT) {
		paths := r.snapshots()
		assert.GreaterOrEqual(t, paths[len(paths)-1], r.path(10))
		assert.NotContains(t, paths[len(paths)-1], ".tmp")
	}, time.Minute, 10*time.Millisecond)
	r.crash()

	// Recovery would meet this damage if it read the segment from its start.
	damage(t, r.Segments()[0].LogPath, 5_000_000)
	assert.Zero(t, r.produce(1, 0))
}

func TestRestartsDoNotLengthenRecovery(t *testing.T) {
	r := newRig(t)
	r.produce(1, 0)
	r.crash()
	r.work = background.NewGroup()
	r.Log = Wrap(r.Log.Log, Options{Census: r.census, Work: r.work, Logger: r.options.Logger})
	r.produce(1, 1)
	require.EventuallyWithT(t, func(t *assert.CollectT) { assert.FileExists(t, r.path(2)) }, time.Minute, 10*time.Millisecond)
}

func damage(t *testing.T, path string, position int64) {
	file, err := os.OpenFile(path, os.O_WRONLY, 0)
	require.NoError(t, err)
	defer file.Close()
	_, err = file.WriteAt([]byte{0xee}, position)
	require.NoError(t, err)
}

func TestADamagedSnapshotIsRebuiltFromTheLog(t *testing.T) {
	r := newRig(t)
	r.produce(1, 0)
	r.produce(1, 1)
	require.NoError(t, r.SnapshotThrough(2))
	for _, path := range r.snapshots() {
		damage(t, path, 3)
	}
	r.crash()
	assert.EqualValues(t, 1, r.produce(1, 1))
	assert.EqualValues(t, 2, r.Offsets().End)
}

func TestDamageInTheLogStopsProducersUntilItsRecordsAreDeleted(t *testing.T) {
	r := newRig(t)
	r.produce(1, 0)
	sound := r.roll()
	r.produce(1, 1)
	end := r.roll()
	r.crash()
	damage(t, r.Segments()[1].LogPath, batch.HeaderSize+3)
	_, err := r.try(1, 1, nil)
	require.ErrorIs(t, err, localog.ErrCorrupt)
	require.NoError(t, r.SnapshotThrough(sound), "the segment before it can still be tiered")
	require.NoError(t, r.AdvanceStartOffset(end))
	assert.Equal(t, end, r.produce(1, 2))
}

func TestASnapshotPastTheLogsEndIsRemoved(t *testing.T) {
	r := newRig(t)
	r.produce(1, 0)
	later := kafkafile.FormatSnapshot([]kafkafile.ProducerState{{ProducerID: 1, LastSequence: 1, LastOffset: 1}})
	require.NoError(t, os.WriteFile(r.path(2), later, 0o600))
	r.crash()
	assert.NoFileExists(t, r.path(2))
}

func TestALogWithoutIdempotentProducersHasNoSnapshots(t *testing.T) {
	r := newRig(t)
	_, _, err := r.Produce(testlog.Batch(0, 0, 0, nil), localog.AppendOptions{Buffered: true})
	require.NoError(t, err)
	require.NoError(t, r.SnapshotThrough(r.roll()))
	assert.Empty(t, r.snapshots())
}

func TestARepeatOfABatchThatIsNotSyncedWaitsForItsSync(t *testing.T) {
	r := newRig(t)
	one := testlog.Sequenced(1, 0, 0, nil)
	_, _, err := r.Produce(one, localog.AppendOptions{})
	require.NoError(t, err)
	_, wait, err := r.Produce(one, localog.AppendOptions{})
	require.NoError(t, err)
	require.Zero(t, r.Offsets().End)
	require.NoError(t, wait())
	assert.EqualValues(t, 1, r.Offsets().End)
}

func TestBatchesThatAreWrittenTogetherShareASync(t *testing.T) {
	r := newRig(t)
	r.produce(1, 0)
	require.NoError(t, r.Sync())
	before := r.Stats().Syncs
	var waits []func() error
	for sequence := range int32(5) {
		_, wait, err := r.Produce(testlog.Sequenced(1, 0, sequence+1, nil), localog.AppendOptions{})
		require.NoError(t, err)
		waits = append(waits, wait)
	}
	for _, wait := range waits {
		require.NoError(t, wait())
	}
	assert.EqualValues(t, 1, r.Stats().Syncs-before)
}

func TestProducersExpireAndAreBounded(t *testing.T) {
	census := new(Census)
	table := newTable(census)
	at := func(d time.Duration) int64 { return (1000*time.Hour + d).Milliseconds() }
	table.note(batch.Header{ProducerID: 0}, at(0))
	table.expire(at(lifetime - time.Minute))
	require.EqualValues(t, 1, census.Count())
	table.expire(at(lifetime + time.Minute))
	require.Zero(t, census.Count())

	for id := range int64(maxPerLog) {
		table.note(batch.Header{ProducerID: id}, at(2*lifetime))
	}
	newcomer := batch.Header{ProducerID: maxPerLog}
	_, err := table.check(newcomer, at(2*lifetime+crowdedLifetime-time.Minute))
	require.True(t, errkind.Exhausted.Has(err), err)
	_, err = table.check(newcomer, at(2*lifetime+crowdedLifetime+time.Minute))
	require.NoError(t, err)
	require.Zero(t, census.Count())

	census.count.Store(maxInAll)
	_, err = table.check(newcomer, at(3*lifetime))
	assert.True(t, errkind.Exhausted.Has(err), err)
}
