package hosted

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/segment"
)

// failWrite leaves a proposal in the claim of t-0.
func (r *rig) failWrite() {
	r.bucket.fail("put", "/hosted/")
	require.Error(r.t, errOf(r.DeleteRecords(r.ctx, t0, 1)))
	r.bucket.hook(nil)
}

func TestABackupDoesNotTakeALaterStateForItsFailedWrite(t *testing.T) {
	r := newRig(t)
	r.tier("a", "b")
	r.failWrite()
	restore := r.backUp()
	r.tier("c", "d")
	restore()

	// With the store down it cannot know, and makes a segment just like the tiered one.
	r.bucket.fail("", "")
	r.seal("x", "y")
	r.bucket.hook(nil)
	require.NoError(t, r.pass(t0))
	assert.ErrorContains(t, r.tryAppend(t0, "z"), "another writer")
	assert.Equal(t, []string{"x", "y"}, r.decode(r.localPath(2)))
	assert.Equal(t, []string{"a", "b", "c", "d"}, r.stored())
}

// An earlier release gives one write id to all attempts at a state.
func TestAProposedStateMustFitTheLocalLog(t *testing.T) {
	for name, c := range map[string]struct {
		appended []string
		want     string
	}{
		"the log ends earlier":        {[]string{"x"}, "another writer"},
		"the segment ends later":      {[]string{"x", "y", "z"}, "another writer"},
		"the segment is another size": {[]string{"x", "yy"}, "holds other records"},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.tier("a", "b")
			restore := r.backUp()
			r.tier("c", "d")
			later := r.find(t0).state().WriteID
			restore()
			l := r.find(t0)
			require.NoError(t, l.saveClaim(l.claim.Load().Proposing(later)))

			r.bucket.fail("", "")
			r.seal(c.appended...)
			r.bucket.hook(nil)
			l.report(r.pass(t0))
			assert.ErrorContains(t, l.Status().Err, c.want)
			assert.Equal(t, c.appended, r.decode(r.localPath(2)))
			assert.Equal(t, []string{"a", "b", "c", "d"}, r.stored())
		})
	}
}

func TestAWriteThatIsRepeatedKeepsItsID(t *testing.T) {
	r := newRig(t)
	r.append(t0, "a", "b")
	r.failWrite()
	r.failWrite()
	assert.Empty(t, r.find(t0).claim.Load().ProposedBefore)
}

func TestAnAppendWaitsForItsOwnLogsFirstCheck(t *testing.T) {
	old := newRig(t)
	for number := range int32(3) {
		old.append(partition(number), "a")
	}
	old.stop()
	heir := old.neighbour()
	heir.adopt(t0)
	heir.adopt(partition(1))
	states, _ := filepath.Glob(filepath.Join(old.storeDir, "t/hosted/1/*"))
	old.flip(slices.Max(states), 100, 1)

	old.start() // No background check ever runs.
	assert.ErrorContains(t, old.tryAppend(t0, "b"), "another writer")
	assert.Equal(t, errkind.DataLoss, errkind.KindOf(old.tryAppend(partition(1), "b")), "the adoption is unreadable")
	old.bucket.hook(nil)
	old.append(partition(2), "b")
	old.append(partition(2), "c")
	assert.Equal(t, 2, old.bucket.count("", ""), "a LIST and a GET, once")
}

func TestAnAppendDoesNotWaitForAStoreThatIsDown(t *testing.T) {
	r := newRig(t)
	r.append(t0, "a")
	r.restart()
	r.bucket.hook(func(ctx context.Context, _ request) error {
		r.health.Observe(errOutage) // Some other request fails, and this one hangs.
		<-ctx.Done()
		return ctx.Err()
	})
	r.append(t0, "b")
	r.append(t0, "c")
	assert.Equal(t, 1, r.bucket.count("", ""))
}

func TestAnAdoptionKeepsASegmentThatTheStateDoesNotYetConfirm(t *testing.T) {
	old := newRig(t)
	old.tier("a")
	old.seal("b")
	old.bucket.fail("put", "/hosted/")
	require.Error(t, old.pass(t0))
	assert.EqualValues(t, 2, old.neighbour().adopt(t0))
	assert.Equal(t, []string{"a", "b"}, old.stored())
}

func TestAStaleCopyOfTheDiskCannotCoverTheOwnersSegments(t *testing.T) {
	r := newRig(t)
	r.append(t0, "a")
	r.stop()
	twin := r.neighbour()
	twin.stop()
	original := os.DirFS(filepath.Join(r.dataDir, "logs/t-0"))
	require.NoError(t, os.CopyFS(filepath.Join(twin.dataDir, "logs/t-0"), original))
	twin.id = r.id
	r.start()
	twin.start()
	twin.seal("x", "y", "z")
	twin.bucket.once("put", segment.DataName, func() {
		r.seal("b")
		require.NoError(t, errOf(r.DeleteRecords(r.ctx, t0, 2)))
		r.tier("c")
	})
	require.ErrorContains(t, twin.pass(t0), "another writer")
	assert.Equal(t, []string{"c"}, r.stored())
}
