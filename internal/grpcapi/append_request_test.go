package grpcapi

import (
	"testing"

	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/proto"
	"pgregory.net/rapid"

	"github.com/tiercel/tiercel/internal/pack"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestPackedRecordsAreThoseThatProtobufDecodes(t *testing.T) {
	const nowMs, maxBatchBytes = 5, 400
	value := rapid.SampledFrom([][]byte{nil, {}, []byte("a"), make([]byte, 70)})
	header := rapid.Custom(func(t *rapid.T) *pb.RecordHeader {
		return &pb.RecordHeader{Key: rapid.StringN(0, 3, -1).Draw(t, "key"), Value: value.Draw(t, "value")}
	})
	record := rapid.Custom(func(t *rapid.T) *pb.Record {
		return &pb.Record{
			Key: value.Draw(t, "key"), Value: value.Draw(t, "value"), Headers: rapid.SliceOfN(header, 0, 2).Draw(t, "headers"),
			TimestampMs: rapid.Ptr(rapid.Int64Range(-1, 1<<50), true).Draw(t, "timestamp"),
		}
	})
	rapid.Check(t, func(t *rapid.T) {
		wire, err := proto.Marshal(&pb.AppendRequest{
			Topic: "t", Partition: 3, ExpectedBaseOffset: new(int64), Records: rapid.SliceOfN(record, 1, 12).Draw(t, "records"),
		})
		require.NoError(t, err)
		if rapid.Bool().Draw(t, "damaged") {
			wire[rapid.IntRange(0, len(wire)-1).Draw(t, "position")] ^= 1 << rapid.IntRange(0, 7).Draw(t, "bit")
		}
		want, got := &pb.AppendRequest{}, &pb.AppendRequest{}
		valid := proto.Unmarshal(wire, want) == nil
		for _, r := range want.Records {
			valid = valid && r.GetTimestampMs() >= -1
		}
		var plan pack.Plan
		if _, err = decodeAppend(wire, got); err == nil {
			plan, err = pack.Measure(recordsOf(wire, nowMs), maxBatchBytes)
		}
		require.Equal(t, valid, err == nil, err)
		if !valid {
			return
		}

		var wantRecords, gotRecords []batch.Record
		for _, r := range want.Records {
			record := batch.Record{Key: r.Key, Value: r.Value, Timestamp: nowMs}
			if r.TimestampMs != nil {
				record.Timestamp = *r.TimestampMs
			}
			for _, h := range r.Headers {
				record.Headers = append(record.Headers, batch.RecordHeader{Key: h.Key, Value: h.Value})
			}
			wantRecords = append(wantRecords, record)
		}
		batches := plan.Encode(nil)
		require.LessOrEqual(t, int64(len(batches)), plan.BatchBytes())
		for len(batches) > 0 {
			h, err := batch.Verify(batches)
			require.NoError(t, err)
			require.True(t, h.Size <= maxBatchBytes || h.Count == 1)
			for record, err := range batch.Records(batches) {
				require.NoError(t, err)
				record.Offset = 0
				gotRecords = append(gotRecords, record)
			}
			batches = batches[h.Size:]
		}
		require.Equal(t, wantRecords, gotRecords)
		want.Records = nil
		require.True(t, proto.Equal(want, got))
	})
}
