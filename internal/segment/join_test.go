package segment

import (
	"math/rand/v2"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestJoinedChecksumsAreTheChecksumOfTheWhole(t *testing.T) {
	data := make([]byte, 2*BufferBytes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	sizes := []int64{0, 1, 2, 3, 255, 4096, 99_991, ChunkBytes - 1, ChunkBytes, BufferBytes}
	for _, before := range sizes {
		for _, after := range sizes {
			whole := data[:before+after]
			require.Equal(t, checksum(whole), joinChecksums(checksum(whole[:before]), checksum(whole[before:]), after), "%d and %d bytes", before, after)
		}
	}
}
