package hosted

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog"
)

var segmentBytes = len(testlog.Batch(0, 0, 0, []byte("a")))

// withRecentHistory has a recent segment in the bucket alone, and after it an expired one on the disk.
func withRecentHistory(t *testing.T) *rig {
	r := newRig(t, releaseAtOnce)
	const in2099 = 4_070_908_800_000
	require.NoError(t, errOf(r.Append(r.ctx, t0, testlog.Batch(0, 0, in2099, []byte("a")), localog.AppendOptions{})))
	r.tier("b")
	r.seal("c")
	r.restart("log.retention.ms=3600000", "log.local.retention.ms=-2")
	require.NoError(t, r.catalog.Refresh(r.ctx))
	return r
}

func TestRetentionDoesNotPassSegmentsThatTheMetadataHasForgotten(t *testing.T) {
	r := withRecentHistory(t)
	require.NoError(t, r.catalog.Forget(r.find(t0).state().SegmentID(t0, 0)))
	require.NoError(t, r.pass(t0))
	assert.Equal(t, []string{"a", "b", "c"}, r.stored())
}

func TestRetentionStopsAtASegmentThatItCannotSee(t *testing.T) {
	r := withRecentHistory(t)
	r.flip(r.storedPath(0, segment.ManifestName), 100, 1)
	require.NoError(t, r.catalog.Forget(r.find(t0).state().SegmentID(t0, 0)))
	assert.ErrorContains(t, r.pass(t0), "retention deletes nothing")
	assert.Zero(t, r.find(t0).Offsets().Start)

	require.NoError(t, errOf(r.DeleteRecords(r.ctx, t0, 2)))
	require.NoError(t, r.pass(t0))
	assert.EqualValues(t, 3, r.find(t0).Offsets().Start)
}

func TestBytesInBothTiersCountOnceForRetention(t *testing.T) {
	r := newRig(t, keepLocal)
	for _, value := range []string{"a", "b", "c"} {
		r.tier(value)
	}
	for _, c := range []struct{ limit, start int }{{2*segmentBytes + 1, 0}, {2 * segmentBytes, 1}} {
		r.stop()
		require.NoError(t, os.Remove(filepath.Join(r.dataDir, "metadata.db")))
		r.start(fmt.Sprint("log.retention.bytes=", c.limit))
		for range 2 {
			require.NoError(t, r.pass(t0))
			assert.EqualValues(t, c.start, r.find(t0).Offsets().Start)
		}
	}
}

func TestFailedCopiesDoNotCountForRetention(t *testing.T) {
	r := newRig(t, fmt.Sprint("log.retention.bytes=", 2*segmentBytes+1))
	r.tier("a")
	r.tier("b")
	r.seal("c")
	r.bucket.fail("put", segment.ManifestName)
	for range 3 {
		require.Error(t, r.pass(t0))
	}
	assert.Equal(t, []string{"a", "b"}, r.stored())
	r.bucket.hook(nil)
	require.NoError(t, r.pass(t0))
	r.tier("d")
	assert.Equal(t, []string{"b", "c", "d"}, r.stored())
}
