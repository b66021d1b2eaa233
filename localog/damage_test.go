package localog

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/localog/internal/index"
)

var denseIndex = quiet(configWith(func(c *Config) { c.SegmentBytes, c.IndexIntervalBytes = 4000, 300 }))

// threeSegments returns a closed log with offsets 0 to 49, in segments that start at 0, 20 and 40.
func threeSegments(t *testing.T) (dir string) {
	l := open(t, partitionDir(t), denseIndex)
	fill(t, l, buffered, 50)
	require.NoError(t, l.Close())
	return l.Dir()
}

func cutTo(size int) func([]byte) []byte { return func(b []byte) []byte { return b[:size] } }

func requireDamage(t *testing.T, err error, path string, position int64) {
	t.Helper()
	var damage *CorruptError
	require.ErrorAs(t, err, &damage)
	require.Equal(t, CorruptError{path, position, damage.Reason}, *damage)
	require.ErrorContains(t, err, fmt.Sprintf("%s is damaged at position %d", path, position))
}

func requireRefusal(t *testing.T, dir, path string, position int64) {
	t.Helper()
	before := snapshot(t, dir, "*")
	_, err := Open(dir, denseIndex)
	requireDamage(t, err, path, position)
	require.Equal(t, before, snapshot(t, dir, "*"), "the files are left alone")
}

func TestLosingSyncedDataIsAnErrorThatChangesNothing(t *testing.T) {
	for name, c := range map[string]struct {
		base, position int64
		edit           func([]byte) []byte
	}{
		"a sealed segment cut inside a batch":  {20, 3800, cutTo(3900)},
		"a sealed segment cut between batches": {20, 3800, cutTo(3800)},
		"a sealed segment emptied":             {0, 0, cutTo(0)},
		"the active segment cut in a batch":    {40, 1800, cutTo(1999)},
		"the active segment cut between":       {40, 1000, cutTo(1000)},
		"the header at the recovery point":     {40, 1800, flipByte(1818)},
	} {
		t.Run(name, func(t *testing.T) {
			dir := threeSegments(t)
			editFile(t, segmentFile(dir, c.base, logSuffix), c.edit)
			requireRefusal(t, dir, segmentFile(dir, c.base, logSuffix), c.position)
		})
	}
	for missing, before := range map[int64]int64{20: 0, 40: 20} {
		dir := threeSegments(t)
		require.NoError(t, os.Remove(segmentFile(dir, missing, logSuffix)))
		requireRefusal(t, dir, segmentFile(dir, before, logSuffix), 4000)
	}
}

func TestDamagePastTheRecoveryPointIsTrimmedOnlyIfItWasNeverSynced(t *testing.T) {
	killed := func() (dir, path string) {
		l := open(t, partitionDir(t), denseIndex)
		fill(t, l, synced, 3)
		fill(t, l, buffered, 3)
		l.abandon()
		return l.Dir(), segmentFile(l.Dir(), 0, logSuffix)
	}
	dir, path := killed()
	editFile(t, path, flipByte(500))
	requireRefusal(t, dir, path, 400)

	dir, path = killed()
	editFile(t, path, flipByte(700))
	require.Equal(t, filled(0, 3), readAll(t, open(t, dir, denseIndex)))
	require.Equal(t, filled(0, 3), readFile(t, path))
}

func TestWithoutACheckpointOnlyATailWithNoSoundBatchIsTrimmed(t *testing.T) {
	for _, position := range []int{1009, 1100} { // in a length, and in a record
		dir := threeSegments(t)
		require.NoError(t, os.Remove(filepath.Join(dir, checkpointFile)))
		path := segmentFile(dir, 40, logSuffix)
		editFile(t, path, flipByte(position))
		requireRefusal(t, dir, path, 1000)

		editFile(t, path, cutTo(1250))
		require.Equal(t, filled(0, 45), readAll(t, open(t, dir, denseIndex)))
	}
}

func TestTheDocumentedWayPastDamageWorks(t *testing.T) {
	dir := threeSegments(t)
	editFile(t, segmentFile(dir, 20, logSuffix), cutTo(1100))
	requireRefusal(t, dir, segmentFile(dir, 20, logSuffix), 1000)
	editFile(t, segmentFile(dir, 20, logSuffix), cutTo(1000))
	require.NoError(t, os.Remove(filepath.Join(dir, checkpointFile)))
	for range 2 {
		l := open(t, dir, denseIndex)
		require.Equal(t, append(filled(0, 25), filled(40, 50)...), readAll(t, l))
		require.NoError(t, l.Close())
	}
}

func TestAReadStopsAtDamageAndNamesIt(t *testing.T) {
	for name, edit := range map[string]func([]byte) []byte{
		"a record":       flipByte(1100),
		"a length":       flipByte(1009),
		"the magic":      flipByte(1016),
		"a lower offset": func(b []byte) []byte { b[1007] = 3; return b },
	} {
		t.Run(name, func(t *testing.T) {
			dir := threeSegments(t)
			path := segmentFile(dir, 0, logSuffix)
			editFile(t, path, edit)
			l := open(t, dir, denseIndex)
			content, err := readFrom(l, 2)
			requireDamage(t, err, path, 1000)
			require.Equal(t, filled(2, 5), content[:600])
			if name != "a length" {
				require.Len(t, content, 600)
			}
			content, err = readFrom(l, 8)
			require.NoError(t, err)
			require.Equal(t, filled(8, 50), content)
		})
	}
}

func TestADamagedOffsetIsNotTakenForAGap(t *testing.T) {
	dir := threeSegments(t)
	editFile(t, segmentFile(dir, 0, logSuffix), func(b []byte) []byte { b[1007] = 9; return b })
	_, _, err := readOnce(open(t, dir, denseIndex), 5, ReadOptions{AtLeastOne: true})
	require.ErrorIs(t, err, ErrCorrupt)
}

func TestAFileCutShortUnderAReaderIsNotTheEndOfData(t *testing.T) {
	l := open(t, threeSegments(t), denseIndex)
	r := openRange(t, l, 0)
	editFile(t, segmentFile(l.Dir(), 0, logSuffix), cutTo(1000))
	_, err := io.ReadAll(r)
	requireDamage(t, err, segmentFile(l.Dir(), 0, logSuffix), 1000)
}

func TestMissingOrDamagedIndexesAreRebuilt(t *testing.T) {
	edits := map[string]func([]byte) []byte{
		"missing":      nil,
		"ragged":       func(b []byte) []byte { return b[:len(b)-3] },
		"zeroed":       func(b []byte) []byte { return make([]byte, len(b)) },
		"garbage":      func(b []byte) []byte { return bytes.Repeat([]byte{0x7f}, len(b)) },
		"last entry":   func(b []byte) []byte { return flipByte(len(b) - 1)(b) },
		"middle entry": flipByte(23),
	}
	for name, edit := range edits {
		for _, file := range []string{"00000000000000000020.index", "00000000000000000020.timeindex", "00000000000000000040.index", "00000000000000000040.timeindex"} {
			t.Run(name+" "+file, func(t *testing.T) {
				dir := threeSegments(t)
				want := snapshot(t, dir, "0*")
				if edit == nil {
					require.NoError(t, os.Remove(filepath.Join(dir, file)))
				} else {
					editFile(t, filepath.Join(dir, file), edit)
				}
				for range 2 { // damage in the middle is found by a read, and mended by the next open
					l := open(t, dir, denseIndex)
					for offset := range int64(50) {
						content, _, err := readOnce(l, offset, ReadOptions{MaxBytes: 399})
						require.NoError(t, err)
						require.Equal(t, filled(offset, offset+1), content)
						found, _, err := l.OffsetForTimestamp(offset)
						require.NoError(t, err)
						require.Equal(t, offset, found)
					}
					require.NoError(t, l.Close())
				}
				require.Equal(t, want, snapshot(t, dir, "0*"))
			})
		}
	}
}

func TestARecoveryPointIsNotTrustedOnceKafkaHasRewrittenTheSegment(t *testing.T) {
	dir := threeSegments(t)
	rewritten := append(filled(44, 46), filled(48, 53)...)
	editFile(t, segmentFile(dir, 40, logSuffix), func([]byte) []byte { return rewritten })
	require.Equal(t, append(filled(0, 40), rewritten...), readAll(t, open(t, dir, denseIndex)))
}

func TestTheCheckpointSurvivesOneDamagedCopyAndRefusesANewerVersion(t *testing.T) {
	for block := range 2 {
		l := open(t, threeSegments(t), denseIndex)
		require.NoError(t, l.AdvanceStartOffset(7))
		require.NoError(t, l.Close())
		path := filepath.Join(l.Dir(), checkpointFile)
		editFile(t, path, flipByte(block*blockBytes+40))
		l = open(t, l.Dir(), denseIndex)
		require.Equal(t, int64(7), l.Offsets().Start)
		require.NoError(t, l.Close())

		editFile(t, path, func(b []byte) []byte { binary.BigEndian.PutUint32(b[8:], 2); return b })
		_, err := Open(l.Dir(), denseIndex)
		require.ErrorContains(t, err, "format version 2 is newer")
	}
}

func TestFilesRemovedFromAnOpenLog(t *testing.T) {
	l := open(t, threeSegments(t), denseIndex)
	require.NoError(t, os.Remove(segmentFile(l.Dir(), 20, ".index")))
	require.NoError(t, os.Remove(segmentFile(l.Dir(), 0, logSuffix)))
	content, err := readFrom(l, 30)
	require.NoError(t, err)
	require.Equal(t, filled(30, 50), content)
	_, err = readFrom(l, 0)
	require.ErrorIs(t, err, ErrCorrupt)
	require.NotErrorIs(t, err, os.ErrNotExist, "a loss is not an absence")
}

func TestDamageInWhatKafkaAddedSinceTheCheckpointIsNotTrimmed(t *testing.T) {
	dir, opts := threeSegments(t), denseIndex
	opts.limits = defaultLimits
	opts.limits.recoveryBytes = 1000
	path := segmentFile(dir, 40, logSuffix)
	editFile(t, path, func(b []byte) []byte { return flipByte(2100)(append(b, filled(50, 60)...)) })
	_, err := Open(dir, opts)
	requireDamage(t, err, path, 2000)
}

func TestTheCheckpointIsLaidOutAsDocumented(t *testing.T) {
	block := encodeBlock(checkpoint{Sequence: 12, Generation: 20, Contiguous: true, StartOffset: 30, HighWatermark: 38, Base: 46, Tip: tip{
		Size: 54, Next: 62, LastPosition: 70, LastCRC: 78, Unindexed: 82, Newest: index.Entry{Key: 90, Value: 98},
		Offsets: indexTip{106, index.Entry{Key: 114, Value: 122}}, Times: indexTip{130, index.Entry{Key: 138, Value: 146}}, FirstWriteMs: 154,
	}})
	want := append([]byte("TIERCCKP\x00\x00\x00\x01"), make([]byte, 150)...)
	for _, position := range []int{12, 20, 30, 38, 46, 54, 62, 70, 82, 90, 98, 106, 114, 122, 130, 138, 146, 154} {
		want[position+7] = byte(position)
	}
	want[29], want[81] = 1, 78
	require.Equal(t, binary.BigEndian.AppendUint32(want, crc32.Checksum(want, castagnoli)), block)
}

func TestTheSyncMarkIsLaidOutAsDocumented(t *testing.T) {
	want := append([]byte("TIERCCKP\x00\x00\x00\x01"), make([]byte, 20)...)
	want[19], want[27], want[31] = 12, 20, 28
	want = binary.BigEndian.AppendUint32(want, crc32.Checksum(want, castagnoli))
	require.Equal(t, want, encodeBlock(syncMark{Generation: 12, Offset: 20, LastCRC: 28}))
}
