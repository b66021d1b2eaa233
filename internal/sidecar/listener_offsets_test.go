package sidecar

import (
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestKafkaOffsetsByPositionAndTime(t *testing.T) {
	t.Parallel()
	const first = testlog.FirstTimestamp
	r := newRig(t, withListener)
	r.fill("t", 0, 2)
	r.produce("t", hundred(2))
	require.NoError(t, errOf(r.DeleteRecords(r.ctx, &pb.DeleteRecordsRequest{Topic: "t", BeforeOffset: 42})))
	r.awaitOffsets("t", 42, 200, 300)
	w := r.wire()
	for timestamp, want := range map[int64][3]int64{
		-1: {300, -1, 0}, -2: {42, -1, 0}, -3: {299, first + 2990, 0}, -4: {200, -1, 0}, -5: {199, -1, 0},
		0: {42, first + 420, 0}, first + 1015: {102, first + 1020, 0}, first + 2501: {251, first + 2510, 0},
		first + 2991: {-1, -1, -1},
	} {
		got := w.listOffset("t", 0, timestamp)
		w.requireCode(nil, got.ErrorCode)
		assert.Equal(t, want, [3]int64{got.Offset, got.Timestamp, int64(got.LeaderEpoch)}, timestamp)
	}
	w.requireCode(kerr.UnsupportedVersion, w.listOffset("t", 0, -6).ErrorCode)
}

func TestTheLargestTimestampIsThatOfARecordThatIsStillThere(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "log.retention.ms=-1")
	var batches []byte
	for _, timestamp := range []int64{9000, 100, 700, 701, 701, 300} {
		batches = slices.Concat(batches, testlog.Batch(0, 0, timestamp, []byte("x")))
	}
	require.NoError(t, errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Batches: batches})))
	w := r.wire()
	for _, want := range [][3]int64{{0, 0, 9000}, {1, 3, 701}, {5, 5, 300}, {6, -1, -1}} {
		require.NoError(t, errOf(r.DeleteRecords(r.ctx, &pb.DeleteRecordsRequest{Topic: "t", BeforeOffset: want[0]})))
		got := w.listOffset("t", 0, -3)
		assert.Equal(t, want, [3]int64{want[0], got.Offset, got.Timestamp})
	}
}

func (w *wire) endOfEpoch(topic string, epoch int32) [2]int64 {
	request := &kmsg.OffsetForLeaderEpochRequest{Version: 4, Topics: []kmsg.OffsetForLeaderEpochRequestTopic{{
		Topic:      topic,
		Partitions: []kmsg.OffsetForLeaderEpochRequestTopicPartition{{CurrentLeaderEpoch: -1, LeaderEpoch: epoch}},
	}}}
	answer := w.call(request).(*kmsg.OffsetForLeaderEpochResponse).Topics[0].Partitions[0]
	w.requireCode(nil, answer.ErrorCode)
	return [2]int64{int64(answer.LeaderEpoch), answer.EndOffset}
}

func TestAKafkaConsumerLearnsThatAnAdoptionCutTheTail(t *testing.T) {
	t.Parallel()
	old := newRig(t, withListener)
	old.fill("t", 0, 1)
	old.awaitOffsets("t", 0, 100, 100)
	old.produce("t", hundred(1))
	adopter := old.neighbour(withListener)
	adopter.adopt("t")
	adopter.fill("t", 1, 3)
	adopter.awaitTiered("t", 3)
	old.awaitLost("t")

	for _, w := range []*wire{adopter.wire(), old.wire()} {
		request := fetchOf(200, "t")
		asked := &request.Topics[0].Partitions[0]
		asked.CurrentLeaderEpoch = 0
		p := w.fetch(request)[0]
		w.requireCode(kerr.FencedLeaderEpoch, p.ErrorCode)
		assert.Empty(t, p.RecordBatches)
		assert.EqualValues(t, 1, w.metadata("t")["t"].Partitions[0].LeaderEpoch)
		assert.Equal(t, [2]int64{0, 100}, w.endOfEpoch("t", 0))
		assert.Equal(t, [2]int64{-1, -1}, w.endOfEpoch("t", 2))

		asked.CurrentLeaderEpoch = 2
		w.requireCode(kerr.UnknownLeaderEpoch, w.fetch(request)[0].ErrorCode)
		asked.CurrentLeaderEpoch, asked.LastFetchedEpoch = 1, 0
		p = w.fetch(request)[0]
		assert.Equal(t, []int64{100, 0}, []int64{p.DivergingEpoch.EndOffset, int64(len(p.RecordBatches))})
	}
}

func TestABrokersNewerEpochIsNoTruncation(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handIn("t", testlog.Log{Batches: 5, Epoch: 2}, testlog.Log{Start: 5, Batches: 5, Epoch: 4})
	w := r.wire()
	assert.Equal(t, [2]int64{2, 5}, w.endOfEpoch("t", 3))
	assert.Equal(t, [2]int64{9, 10}, w.endOfEpoch("t", 9))
	request := fetchOf(0, "t")
	request.Topics[0].Partitions[0].CurrentLeaderEpoch = 9
	assert.NotEmpty(t, w.fetch(request)[0].RecordBatches)
}
