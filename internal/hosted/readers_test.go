package hosted

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

// These tests are about a sidecar that reads a log which another one owns.

func (r *rig) view() catalog.View {
	r.t.Helper()
	v, err := r.catalog.View(r.ctx, t0, false)
	require.NoError(r.t, err)
	return v
}

func TestReadersGetOnlyWhatTheStateConfirms(t *testing.T) {
	old := newRig(t)
	old.tier("a")
	old.seal("never confirmed")
	heir := old.neighbour()
	heir.bucket.once("put", "/hosted/", func() {
		old.bucket.fail("put", "/hosted/")
		require.Error(t, old.pass(t0))
		assert.Equal(t, []string{"a"}, old.stored())
		_, err := old.neighbour().catalog.Find(old.ctx, t0, 1, nil)
		assert.Equal(t, errkind.NotFound, errkind.KindOf(err))
	})
	assert.EqualValues(t, 1, heir.adopt(t0))
	heir.tier("b")
	assert.Equal(t, []string{"a", "b"}, old.stored())
}

func TestAReaderHasListedEverySegmentThatItsStateConfirms(t *testing.T) {
	owner := newRig(t)
	owner.append(t0, "a")
	reader := owner.neighbour()
	reader.bucket.once("list", "/hosted/0/", func() { owner.tier("b") })
	v := reader.view()
	require.EqualValues(t, 2, v.End)
	_, listed, err := reader.catalog.Seek(v, 0)
	require.NoError(t, err)
	assert.True(t, listed)
}

func TestASegmentThatItsOwnerHasJustDeletedIsNoLoss(t *testing.T) {
	for want, remove := range map[errkind.Kind]func(*rig){
		errkind.OutOfRange: func(r *rig) {
			require.NoError(r.t, errOf(r.DeleteRecords(r.ctx, t0, 1)))
			require.NoError(r.t, r.pass(t0))
		},
		errkind.NotFound: func(r *rig) { require.NoError(r.t, r.Delete(r.ctx, t0)) },
	} {
		t.Run(string(want), func(t *testing.T) {
			owner := newRig(t)
			owner.tier("a")
			reader := owner.neighbour()
			reader.bucket.once("list", owner.find(t0).Partition.Prefix(), func() { remove(owner) })
			_, err := reader.catalog.Locate(reader.ctx, reader.view(), 0)
			assert.Equal(t, want, errkind.KindOf(err), err)
		})
	}
}

func TestAReaderIsAtMostOneIntervalBehind(t *testing.T) {
	owner := newRig(t)
	owner.tier("a")
	reader := owner.neighbour()
	reader.view()
	reader.bucket.hook(nil)
	reader.view()
	assert.Zero(t, reader.bucket.count("", ""))

	require.NoError(t, owner.Delete(owner.ctx, t0))
	owner.tier("x", "y")
	reader.interval.Store(0)
	assert.Equal(t, owner.find(t0).View(), reader.view())
}

func TestAReaderThatFindsANewLogsSegmentsReadsItsState(t *testing.T) {
	owner := newRig(t)
	owner.tier("a")
	reader := owner.neighbour()
	reader.view()
	require.NoError(t, owner.Delete(owner.ctx, t0))
	owner.tier("x", "y")
	require.NoError(t, reader.catalog.Refresh(reader.ctx))
	assert.Equal(t, owner.find(t0).View(), reader.view())
}
