package tier_test

import (
	"bytes"
	"encoding/binary"
	"os"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/tier"
)

func TestSegmentPast4GiB(t *testing.T) {
	if os.Getenv("TIERCEL_TEST_TIER") == "" {
		t.Skip("writes 18 GiB: run make test-tier")
	}
	const batches, valueBytes = 4400, 1_000_000
	s3 := testenv.MinIO(t)
	s3.Setenv(t)
	value := make([]byte, valueBytes)
	valueAt := func(offset int64) []byte {
		binary.BigEndian.PutUint64(value[valueBytes/2:], uint64(offset))
		return value
	}
	eachWayToCopy(t, func(t *testing.T, options tier.Options) {
		p := newPartition(t, "store.url=s3://"+s3.Bucket, "store.endpoint="+s3.Endpoint)
		p.root = testenv.LargeDir(t, 4*batches*valueBytes)
		leader := p.replica(options).lead(5)
		var encoded []byte
		for offset := range int64(batches) {
			encoded = batch.Encode(encoded[:0], []batch.Record{{Timestamp: hour(int(offset)), Value: valueAt(offset)}})
			must(leader.local.Append(encoded, localog.AppendOptions{Buffered: true}))
		}
		leader.roll()
		leader.local.AdvanceHighWatermark(batches)
		leader.maintain()
		require.Equal(t, int64(batches), leader.local.Offsets().LocalStart)
		require.Len(t, leader.remote(), 1)
		require.Greater(t, leader.remote()[0].SegmentSizeInBytes, int64(4<<30))

		follower := p.replica(options).catchUp(leader)
		require.Equal(t, []localog.EpochStart{{Epoch: 5}}, follower.local.Epochs())
		offset, _, err := follower.OffsetForTimestamp(t.Context(), hour(batches-2)-1)
		require.NoError(t, err)
		require.Equal(t, int64(batches-2), offset)
		for offset := int64(0); offset < batches; {
			data, next, err := follower.Read(t.Context(), offset, everything)
			require.NoError(t, err)
			require.NotEmpty(t, data)
			require.LessOrEqual(t, len(data), 64<<20)
			for ; len(data) > 0; data = data[len(encoded):] {
				for record, err := range batch.Records(data) {
					require.NoError(t, err)
					require.True(t, record.Offset == offset && bytes.Equal(valueAt(offset), record.Value), "offset %d", offset)
					offset++
				}
			}
			require.Equal(t, offset, next)
		}

		require.NoError(t, leader.local.AdvanceStartOffset(batches))
		leader.maintain()
		require.Empty(t, leader.remoteRanges())
	})
}
