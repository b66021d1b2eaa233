package hosted

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
)

const releaseAtOnce = "log.local.retention.bytes=0"

// A batch's checksum leaves out its first 21 bytes: offset, length, leader epoch, magic and itself.
func TestDamageThatNoChecksumCoversIsCaughtOrHarmless(t *testing.T) {
	r := newRig(t)
	r.append(t0, "a")
	want := []string{"b", "c"}
	for _, second := range []bool{false, true} {
		for position := range 17 {
			start := r.find(t0).Offsets().End
			require.NoError(t, errOf(r.DeleteRecords(r.ctx, t0, start)))
			r.seal(want...)
			if second {
				position += int(r.find(t0).segments()[0].Size / 2)
			}
			r.flip(r.localPath(start), position, 4)
			if err := r.pass(t0); err != nil {
				assert.FileExists(t, r.localPath(start))
			} else {
				assert.Equal(t, want, r.stored(), "byte %d", position)
			}
		}
	}
}

func TestAManifestWithTheWrongEpochsIsWrittenAgainBeforeRelease(t *testing.T) {
	r := newRig(t, keepLocal)
	r.tier("a", "b")
	m, err := r.Tier.Confirm(r.ctx, r.find(t0).state().SegmentID(t0, 0))
	require.NoError(t, err)
	m.LeaderEpochs = ids.History{{Epoch: 4}} // as an earlier release took it from a damaged batch
	text, err := segment.Format.Encode(m)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(r.storedPath(0, segment.ManifestName), text, 0o600))
	r.restart(releaseAtOnce)
	require.NoError(t, r.pass(t0))
	assert.NoFileExists(t, r.localPath(0))
	assert.Equal(t, []string{"a", "b"}, r.stored())
}

func TestTheBucketsCopyIsReplacedOnlyByASoundOne(t *testing.T) {
	for _, lost := range []string{segment.IndexesName, segment.ManifestName} {
		t.Run(lost, func(t *testing.T) {
			r := newRig(t, keepLocal)
			r.tier("a", "b")
			require.NoError(t, os.Remove(r.storedPath(0, lost)))
			r.restart(releaseAtOnce)
			r.flip(r.localPath(0), batch.HeaderSize+3, 1)
			assert.Equal(t, errkind.DataLoss, errkind.KindOf(r.pass(t0)))
			assert.Equal(t, []string{"a", "b"}, r.decode(r.storedPath(0, segment.DataName)))

			r.flip(r.localPath(0), batch.HeaderSize+3, 1)
			require.NoError(t, r.pass(t0))
			assert.NoFileExists(t, r.localPath(0))
			assert.Equal(t, []string{"a", "b"}, r.stored())
		})
	}
}

func TestASegmentThatMustStayDoesNotHoldUpLaterCopies(t *testing.T) {
	r := newRig(t, keepLocal)
	r.tier("a")
	require.NoError(t, os.Remove(r.storedPath(0, segment.IndexesName)))
	r.restart(releaseAtOnce)
	r.flip(r.localPath(0), batch.HeaderSize+3, 1)
	for _, value := range []string{"b", "c", "d"} {
		r.seal(value)
	}
	assert.Equal(t, errkind.DataLoss, errkind.KindOf(r.pass(t0)))
	assert.EqualValues(t, 4, r.find(t0).state().End())
}

func TestACopyThatIsAboutToBeDeletedDoesNotCount(t *testing.T) {
	r := newRig(t, keepLocal)
	r.tier("a")
	r.bucket.fail("put", "deleting")
	id := r.find(t0).state().SegmentID(t0, 0)
	require.Error(t, r.Tier.DeleteHosted(r.ctx, id))
	assert.Error(t, errOf(r.Tier.Confirm(r.ctx, id)))
}

func TestALocalCopyGoesOnlyOnceTheBucketHasIt(t *testing.T) {
	r := newRig(t, keepLocal)
	r.tier("a")
	r.tier("b")
	require.NoError(t, os.Remove(r.storedPath(0, segment.ManifestName)))
	require.NoError(t, os.Truncate(r.storedPath(1, segment.DataName), 5))
	r.restart(releaseAtOnce)
	require.NoError(t, r.pass(t0))
	assert.EqualValues(t, 2, r.find(t0).Offsets().LocalStart)
	assert.Equal(t, []string{"a", "b"}, r.stored())
}
