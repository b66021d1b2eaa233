package tier_test

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/tier"
)

// keepLocal releases nothing.
var keepLocal = tier.Retention{LocalBytes: 1 << 40}

func eachWayToCopy(t *testing.T, test func(*testing.T, tier.Options)) {
	t.Run("by path", func(t *testing.T) { test(t, tier.Options{SharedDisk: true}) })
	t.Run("by stream", func(t *testing.T) { test(t, tier.Options{}) })
}

func TestNewRefusesALogThatCannotBeNamed(t *testing.T) {
	for name, origin := range map[string]localog.Origin{"orders-0": {}, "orders": {TopicID: localog.NewTopicID()}} {
		local := must(localog.Create(filepath.Join(t.TempDir(), name), origin, localog.Options{}))
		_, err := tier.New(local, nil, tier.Options{})
		require.ErrorIs(t, err, localog.ErrInvalidArgument, name)
		require.NoError(t, local.Close())
	}
}

func TestOnlyALeaderCopiesAndOnlyWhatIsCommitted(t *testing.T) {
	r := newPartition(t).replica(tier.Options{}).lead(1)
	want := r.write("a", 10)
	r.roll()
	r.local.AdvanceHighWatermark(9)
	r.maintain()
	require.Zero(t, r.sidecar.calls.Load())

	r.local.AdvanceHighWatermark(10)
	r.Resign()
	r.maintain()
	require.Empty(t, r.remote())
	require.Equal(t, r.local.Segments()[0].Size, r.Status().BacklogBytes)

	r.lead(2).maintain()
	require.Equal(t, int64(10), r.local.Offsets().LocalStart)
	require.Equal(t, tier.Status{}, r.Status())
	r.requireRecords(want)
}

func TestALostCopyProvesNothingAndIsNeverServed(t *testing.T) {
	eachWayToCopy(t, func(t *testing.T, options tier.Options) {
		r := newPartition(t).replica(options).lead(1)
		want := r.write("a", 4)
		r.write("x", 6)
		r.roll()
		r.copyByHand(r.local.Segments()[0])
		require.NoError(t, r.local.Truncate(4))
		want = append(want, r.lead(2).seal("b", 6)...)

		r.Resign()
		r.maintain()
		require.Zero(t, r.local.Offsets().LocalStart, "the bucket has offsets 0 to 9, but not this log's")
		r.lead(3).maintain()
		require.Equal(t, int64(10), r.local.Offsets().LocalStart)
		r.kill()
		r.requireRecords(want)
	})
}

func TestAHoleStopsAFollowersRelease(t *testing.T) {
	p := newPartition(t)
	leader, follower := p.replica(tier.Options{Retention: keepLocal}).lead(1), p.replica(tier.Options{})
	var want []record
	for range 3 {
		want = append(want, leader.seal("a", 5)...)
	}
	leader.maintain()
	follower.catchUp(leader).roll()
	lost := follower.remote()[1]
	p.lose(lost)
	follower.maintain()
	require.Zero(t, follower.local.Offsets().LocalStart)

	// The leader finds its copy gone when it comes to release the segment, and makes another.
	require.NoError(t, leader.SetRetention(tier.Retention{}))
	require.ErrorIs(t, leader.Maintain(t.Context()), tier.ErrMissing)
	require.ErrorIs(t, leader.Status().Err, tier.ErrMissing)
	require.Equal(t, int64(5), leader.local.Offsets().LocalStart)
	leader.maintain()
	require.Equal(t, int64(15), leader.local.Offsets().LocalStart)
	leader.requireRecords(want)
}

func TestATopicIDOrEpochThatIsUsedAgainIsAConflict(t *testing.T) {
	r := newPartition(t).replica(tier.Options{}).lead(0)
	r.seal("old", 5)
	r.maintain()
	r.wipe()
	want := r.lead(0).seal("new", 5)
	require.ErrorIs(t, r.Maintain(t.Context()), tier.ErrConflict)
	r.Resign()
	require.ErrorIs(t, r.Maintain(t.Context()), tier.ErrConflict)
	r.requireRecords(want)

	r.id = localog.NewTopicID()
	r.wipe()
	want = r.lead(0).seal("new", 5)
	r.maintain()
	require.Equal(t, int64(5), r.local.Offsets().LocalStart)
	r.requireRecords(want)
}

func TestAFileThatIsRewrittenAsItsCopyBeginsLeavesNoFalseCopy(t *testing.T) {
	eachWayToCopy(t, func(t *testing.T, options tier.Options) {
		r := newPartition(t).replica(options).lead(1)
		want := r.seal("a", 10)[:4]
		r.sidecar.before.Store(new(func(method string) error {
			if method == "CopySegment" || method == "UploadSegment" {
				r.sidecar.before.Store(nil)
				require.NoError(t, r.local.Truncate(4))
				want = append(want, r.lead(2).seal("b", 6)...)
			}
			return nil
		}))
		r.maintain()
		require.Empty(t, r.remote())
		r.maintain()
		require.Equal(t, int64(10), r.local.Offsets().LocalStart)
		r.requireRecords(want)
	})
}

func TestGapsAndAnEmptySegmentAreTiered(t *testing.T) {
	eachWayToCopy(t, func(t *testing.T, options tier.Options) {
		r := newPartition(t).replica(options)
		var want []record
		for _, offset := range []int64{1 << 32, 1<<32 + 7, 1 << 34} {
			want = append(want, record{"compacted", hour(len(want))})
			batch := testlog.Batch(offset, 3, hour(len(want)-1), []byte("compacted"))
			_, err := r.local.AppendAsFollower(batch, localog.AppendOptions{})
			require.NoError(t, err)
			r.local.AdvanceHighWatermark(offset + 1)
		}
		r.roll()
		require.Zero(t, r.local.Segments()[0].Size)
		r.lead(4).maintain()
		require.Equal(t, int64(1<<34+1), r.local.Offsets().LocalStart)
		r.kill()
		r.requireRecords(want)
	})
}

func TestTheBackgroundTiersWhileReadersRead(t *testing.T) {
	r := newPartition(t).replica(tier.Options{Interval: time.Hour}).lead(1)
	var want []record
	for range 10 {
		want = append(want, r.seal("a", 5)...)
		r.requireRecords(want)
		offset, _, err := r.OffsetForTimestamp(t.Context(), hour(len(want)-3))
		require.NoError(t, err)
		require.Equal(t, int64(len(want)-3), offset)
	}
	released := func() bool { return r.local.Offsets().LocalStart == int64(len(want)) }
	require.Eventually(t, released, time.Minute, 5*time.Millisecond)

	// What a crash has left uncopied is copied after the restart, once the sidecar answers.
	r.sidecar.failAfter(0)
	want = append(want, r.seal("a", 5)...)
	require.Eventually(t, func() bool { return r.Status().Err != nil }, time.Minute, 5*time.Millisecond)
	require.ErrorIs(t, r.Status().Err, tier.ErrUnavailable)
	r.kill()
	r.lead(2).local.AdvanceHighWatermark(55)
	r.sidecar.before.Store(nil)
	require.Eventually(t, released, time.Minute, 5*time.Millisecond)
	r.requireRecords(want)
}

func TestCallsGrowOnlyWithTheWork(t *testing.T) {
	for _, segments := range []int64{2, 20} {
		r := newPartition(t).replica(tier.Options{Retention: tier.Retention{Bytes: 1 << 40}}).lead(1)
		for range segments {
			r.seal("a", 2)
		}
		r.maintain()
		// One lookup at first; and for each segment a copy, a confirmation, and two reads for its last batch.
		require.Equal(t, 1+4*segments, r.sidecar.calls.Swap(0))
		r.maintain()
		require.Zero(t, r.sidecar.calls.Load(), "an idle pass")
	}
}

func TestNothingIsReleasedWhileTheStoreIsDown(t *testing.T) {
	s3 := testenv.MinIO(t)
	s3.Setenv(t)
	proxy := testenv.NewProxy(t, s3.Endpoint)
	p := newPartition(t, "store.url=s3://"+s3.Bucket, "store.endpoint="+proxy.URL)
	r := p.replica(tier.Options{Retention: keepLocal}).lead(1)
	want := r.seal("a", 5)
	r.maintain()
	r.lead(2).maintain() // The new term's check puts the segment in the sidecar's cache.

	proxy.SetHook(func(testenv.Request) testenv.Fault { return testenv.Deny() })
	require.NoError(t, r.SetRetention(tier.Retention{}))
	require.ErrorIs(t, r.Maintain(t.Context()), tier.ErrUnavailable)
	require.Zero(t, r.local.Offsets().LocalStart)

	proxy.SetHook(nil)
	r.maintain()
	require.Equal(t, int64(5), r.local.Offsets().LocalStart)
	r.requireRecords(want)
}

func TestADamagedSegmentIsNeitherCopiedNorReleased(t *testing.T) {
	eachWayToCopy(t, func(t *testing.T, options tier.Options) {
		r := newPartition(t).replica(options).lead(1)
		want := r.seal("a", 5)
		path := r.local.Segments()[0].LogPath
		content := must(os.ReadFile(path))
		content[len(content)-2]++
		require.NoError(t, os.WriteFile(path, content, 0o600))
		require.ErrorIs(t, r.Maintain(t.Context()), localog.ErrCorrupt)
		got, err := r.readFrom(0, everything)
		require.ErrorIs(t, err, localog.ErrCorrupt)
		require.Equal(t, want[:4], got)
	})
}
