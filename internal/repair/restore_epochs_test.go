package repair

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
)

func TestResetEpochsChangesNothingElse(t *testing.T) {
	// A message of magic 0 with a null key and value.
	legacy := []byte{11: 14, 18: 255, 255, 255, 255, 255, 255, 255, 255}
	binary.BigEndian.PutUint32(legacy[12:], crc32.ChecksumIEEE(legacy[16:]))
	// The second batch's header lies before, across and after the end of the first read.
	for size := segment.BufferBytes - 180; size < segment.BufferBytes-80; size += 7 {
		want, stored := bytes.Clone(legacy), bytes.Clone(legacy)
		for _, valueBytes := range []int{size, 10, 2 * segment.BufferBytes, 10} {
			b := batch.Encode(nil, []batch.Record{{Value: bytes.Repeat([]byte{7}, valueBytes)}})
			binary.BigEndian.PutUint32(b[12:], 0)
			want = append(want, b...)
			binary.BigEndian.PutUint32(b[12:], 0x01020304)
			stored = append(stored, b...)
		}
		path := filepath.Join(t.TempDir(), "log")
		require.NoError(t, os.WriteFile(path, stored, 0o600))
		require.NoError(t, resetEpochs(t.Context(), path))
		got, err := os.ReadFile(path)
		require.NoError(t, err)
		require.True(t, bytes.Equal(want, got), "first value of %d bytes", size)
	}
}
