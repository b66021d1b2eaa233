package batch_test

import (
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/localog/batch"
)

func TestEmptyCoversOneOffsetWithNoRecord(t *testing.T) {
	h, err := batch.Verify(batch.Empty(1<<40, 7))
	require.NoError(t, err)
	require.Equal(t, batch.Header{
		BaseOffset: 1 << 40, Size: batch.HeaderSize, LeaderEpoch: 7, Magic: 2, CRC: h.CRC,
		BaseTimestamp: -1, MaxTimestamp: -1, ProducerID: -1, ProducerEpoch: -1, BaseSequence: -1,
	}, h)
}
