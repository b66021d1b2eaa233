package tier_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/tier"
)

// sinceHour returns the retention that keeps hour n, and none before.
func sinceHour(n int) time.Duration { return time.Since(time.UnixMilli(hour(n))) + 59*time.Minute }

func TestRetentionSpansBothTiers(t *testing.T) {
	r := newPartition(t).replica(tier.Options{Retention: keepLocal}).lead(1)
	var want []record
	for range 6 {
		want = append(want, r.seal("a", 10)...)
	}
	size := r.local.Segments()[0].Size
	for _, c := range []struct {
		retention         tier.Retention
		start, localStart int64
	}{
		{tier.Retention{LocalTime: sinceHour(19)}, 0, 10},
		{tier.Retention{LocalTime: sinceHour(0), LocalBytes: 2*size + 1}, 0, 30},
		{tier.Retention{Bytes: 5*size + 1, LocalBytes: 1 << 40}, 0, 30},
		{tier.Retention{Bytes: 5 * size, LocalBytes: 1 << 40}, 10, 30},
		{tier.Retention{Time: sinceHour(29), LocalBytes: 1 << 40}, 20, 30},
		{tier.Retention{Time: sinceHour(40), LocalBytes: 1 << 40}, 40, 40},
		{tier.Retention{Time: time.Hour}, 60, 60},
	} {
		require.NoError(t, r.SetRetention(c.retention))
		r.maintain()
		require.Equal(t, localog.Offsets{Start: c.start, LocalStart: c.localStart, HighWatermark: 60, End: 60}, r.local.Offsets())
		require.Len(t, r.remoteRanges(), int(60-c.start)/10)
		require.Len(t, r.remote(), len(r.remoteRanges())+int(min(c.start, 1)), "there is one start marker")
		r.requireRecords(append([]record(nil), want[c.start:]...))
	}
	require.ErrorIs(t, r.SetRetention(tier.Retention{Bytes: -1}), localog.ErrInvalidArgument)
}

func TestANewLeaderLearnsOfADeletionFromTheBucket(t *testing.T) {
	p := newPartition(t)
	a, b := p.replica(tier.Options{}).lead(1), p.replica(tier.Options{})
	want := append(a.seal("a", 10), a.seal("a", 10)...)
	a.maintain()
	b.catchUp(a).requireRecords(want)

	require.NoError(t, a.local.AdvanceStartOffset(13))
	a.maintain()
	b.sidecar.stop() // Its cache would serve the deleted segment for a while.
	b.sidecar.start()
	_, _, err := b.lead(2).Read(t.Context(), 0, everything)
	require.ErrorIs(t, err, localog.ErrDeleted)
	b.requireRecords(want[13:])
}

func TestRetentionDeletesNothingThroughTheWrongBucket(t *testing.T) {
	r := newPartition(t).replica(tier.Options{}).lead(1)
	r.seal("a", 10)
	r.maintain()
	r.sidecar = startSidecar(t)
	r.options.Retention.Time = time.Hour
	r.kill()
	require.ErrorIs(t, r.lead(2).Maintain(t.Context()), tier.ErrMissing)
	require.Zero(t, r.local.Offsets().Start)
}

func TestAFormerLeaderDoesNotDeleteALaterLeadersRecords(t *testing.T) {
	p := newPartition(t)
	former, later := p.replica(tier.Options{}).lead(1), p.replica(tier.Options{}).lead(2)
	want := later.seal("b", 5)
	later.maintain()
	former.seal("a", 10)
	former.maintain()
	require.NoError(t, former.local.AdvanceStartOffset(10))
	former.maintain()
	require.Equal(t, [][2]int64{{0, 4}}, former.remoteRanges())
	later.requireRecords(want)
}

func TestUncommittedRecordsDeleteNothing(t *testing.T) {
	r := newPartition(t).replica(tier.Options{}).lead(1)
	want := r.seal("a", 5)
	r.maintain()
	_, err := r.local.Append(batch.Encode(nil, []batch.Record{{Value: make([]byte, 20_000)}}), localog.AppendOptions{})
	require.NoError(t, err)
	require.NoError(t, r.SetRetention(tier.Retention{Bytes: 10_000}))
	r.maintain()
	r.requireRecords(want)
}

func TestTheLossOfTheCheckpointDeletesNothing(t *testing.T) {
	r := newPartition(t).replica(tier.Options{}).lead(1)
	want := r.seal("a", 5)
	r.maintain()
	dir := r.local.Dir()
	r.close()
	require.NoError(t, os.Remove(filepath.Join(dir, "tiercel.checkpoint")))
	r.open()
	r.lead(2).maintain()
	r.requireRecords(want)
}
