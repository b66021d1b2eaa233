package localog

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
)

// A flipped bit in a base offset passes the CRC. It must neither be served nor pass for a torn tail.
func TestEveryFlippedBitInABaseOffsetIsFound(t *testing.T) {
	const batches, records, perSegment = 12, 4, 8
	size := len(makeBatch(0, records, 30))
	opts := quiet(configWith(func(c *Config) { c.SegmentBytes, c.IndexIntervalBytes = int64(perSegment*size), int64(2*size) }))
	var want []byte
	write := func(t *testing.T, dir string, count int, how AppendOptions) *Log {
		l := open(t, dir, opts)
		for range count {
			offset := l.Offsets().End
			appendAll(t, l, how, makeBatch(offset, records, 30))
			want = append(want, stamped(makeBatch(offset, records, 30), offset, 0)...)
		}
		return l
	}
	closed := func(t *testing.T, dir string) { require.NoError(t, write(t, dir, batches, buffered).Close()) }
	for name, prepare := range map[string]func(t *testing.T, dir string){
		"closed": closed,
		"killed": func(t *testing.T, dir string) {
			require.NoError(t, write(t, dir, perSegment+1, buffered).Close())
			write(t, dir, batches-perSegment-1, synced).abandon()
		},
		"killed in a later write": func(t *testing.T, dir string) {
			write(t, dir, batches, synced).abandon()
			editFile(t, segmentFile(dir, perSegment*records, logSuffix), func(b []byte) []byte { return append(b, 0, 0, 0) })
		},
		"without indexes": func(t *testing.T, dir string) {
			closed(t, dir)
			for _, base := range []int64{0, perSegment * records} {
				require.NoError(t, os.Remove(segmentFile(dir, base, ".index")))
			}
		},
		"without a checkpoint": func(t *testing.T, dir string) {
			require.NoError(t, write(t, dir, batches+1, buffered).Close()) // nothing could vouch for the last
			require.NoError(t, os.Remove(filepath.Join(dir, checkpointFile)))
		},
	} {
		t.Run(name, func(t *testing.T) {
			want = nil
			sound := partitionDir(t)
			prepare(t, sound)
			for i := range batches {
				for _, bit := range []int{0, 1, 2, 3, 5, 20, 40, 63} {
					t.Run(fmt.Sprintf("batch %d bit %d", i, bit), func(t *testing.T) {
						dir := partitionDir(t)
						require.NoError(t, os.CopyFS(dir, os.DirFS(sound)))
						path, position := segmentFile(dir, int64(i/perSegment*perSegment*records), logSuffix), i%perSegment*size
						editFile(t, path, func(b []byte) []byte { b[position+7-bit/8] ^= 1 << (bit % 8); return b })
						before := snapshot(t, dir, "*.log")
						l, err := Open(dir, opts)
						if err != nil {
							require.ErrorIs(t, err, ErrCorrupt)
							require.ErrorContains(t, err, path)
							require.Equal(t, before, snapshot(t, dir, "*.log"))
							return
						}
						defer l.abandon()
						require.Equal(t, int64(len(want)/size*records), l.Offsets().End)
						for offset := range int64(batches * records) {
							got, err := readFrom(l, offset)
							require.True(t, bytes.HasPrefix(want[int(offset)/records*size:], got), "from offset %d", offset)
							require.True(t, err != nil || offset/records > int64(i), "from offset %d", offset)
							if found, _, err := l.OffsetForTimestamp(offset); err == nil {
								require.Equal(t, offset, found)
							}
						}
					})
				}
			}
		})
	}
}

func TestARaisedOffsetIsBlamedOnItsOwnBatch(t *testing.T) {
	for _, position := range []int64{400, 1000} {
		l := open(t, partitionDir(t), denseIndex)
		fill(t, l, synced, 6)
		l.abandon()
		path := segmentFile(l.Dir(), 0, logSuffix)
		editFile(t, path, flipByte(int(position)+7))
		requireRefusal(t, l.Dir(), path, position)
	}
}

func TestGapsThatCompactionLeftSurviveACrash(t *testing.T) {
	l := open(t, partitionDir(t), denseIndex)
	want := slices.Concat(filled(2, 4), filled(9, 10), filled(12, 13), filled(40, 41))
	_, err := l.AppendAsFollower(want, synced)
	require.NoError(t, err)
	l.abandon()
	require.Equal(t, want, readAll(t, open(t, l.Dir(), denseIndex)))
}
