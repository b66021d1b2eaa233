package sidecar

import (
	"fmt"
	"io"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func (w *wire) produce(request *kmsg.ProduceRequest) kmsg.ProduceResponseTopicPartition {
	w.r.t.Helper()
	return w.call(request).(*kmsg.ProduceResponse).Topics[0].Partitions[0]
}

func (w *wire) produced() kmsg.ProduceResponseTopicPartition {
	w.r.t.Helper()
	reply := &kmsg.ProduceResponse{Version: 9}
	require.NoError(w.r.t, w.receive(reply))
	return reply.Topics[0].Partitions[0]
}

// sequenced is a request of producer 1 with one record.
func sequenced(topic string, sequence int32) *kmsg.ProduceRequest {
	return testlog.Produce(topic, 0, testlog.Sequenced(1, 0, sequence, fmt.Append(nil, sequence)))
}

// `make test-clients` sends the same requests to a real broker.
func TestProduceGivesKafkasAnswers(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	w := r.wire()
	w.requireCode(nil, w.create("t", 1).ErrorCode)
	for _, c := range testlog.ProduceCases("t") {
		answer := w.produce(c.Request)
		assert.Equal(t, c.Err, kerr.ErrorForCode(answer.ErrorCode), c.Name)
		assert.Equal(t, c.BaseOffset, answer.BaseOffset, c.Name)
	}
	last, err := batch.Verify(w.fetch(fetchOf(19, "t"))[0].RecordBatches)
	require.NoError(t, err)
	assert.False(t, last.IsLogAppendTime())
	assert.Empty(t, r.listenerStatus(t).LastError, "a client's mistake is not the sidecar's failure")

	w.requireCode(nil, w.create("tiny", 1, "segment.bytes", "100").ErrorCode)
	w.requireCode(kerr.RecordListTooLarge,
		w.produce(testlog.Produce("tiny", 0, testlog.Batch(0, 0, 0, make([]byte, 100)))).ErrorCode)
}

func TestEveryCodecAndAcksShareALogWithGRPC(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "log.segment.bytes=2000", "log.local.retention.bytes=0")
	r.produce("t", testlog.Log{Batches: 1})
	want := [][]byte{testlog.Value(0, 0, 0, false)}
	for _, acks := range []kgo.Acks{kgo.AllISRAcks(), kgo.LeaderAck(), kgo.NoAck()} {
		for _, codec := range []kgo.CompressionCodec{
			kgo.NoCompression(), kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression(),
		} {
			options := []kgo.Opt{kgo.RequiredAcks(acks), kgo.ProducerBatchCompression(codec)}
			if acks != kgo.AllISRAcks() {
				options = append(options, kgo.DisableIdempotentWrite())
			}
			value := testlog.Value(0, int64(len(want)), 1000, true)
			require.NoError(t, r.franz(options...).ProduceSync(r.ctx, &kgo.Record{Topic: "t", Value: value}).FirstErr())
			want = append(want, value)
			r.eventually(func(t *assert.CollectT) { assert.EqualValues(t, len(want), r.offsets(t, "t")[2]) })
			r.produce("t", testlog.Log{Start: int64(len(want)), Batches: 1})
			want = append(want, testlog.Value(0, int64(len(want)), 0, false))
		}
	}
	r.damaged = true // The final check cannot unpack batches.
	for i, record := range r.poll(r.franz(kgo.ConsumeTopics("t")), len(want)) {
		require.Equal(t, testlog.Record{Offset: int64(i), Value: want[i]}, record)
	}
}

func TestPipelinedRequestsKeepTheirOrder(t *testing.T) {
	t.Parallel()
	const count = 500
	r := newRig(t, withListener, "log.segment.bytes=10000")
	w := r.wire()
	w.create("t", 1)
	var frames []byte
	for sequence := range int32(count) {
		request := sequenced("t", sequence)
		request.Acks = []int16{-1, -1, 1, 0}[sequence%4]
		frames = append(frames, frameOf(request)...)
	}
	latest := offsetsRequest(0, -1)
	_, err := w.Write(slices.Concat(frames, frameOf(latest)))
	require.NoError(t, err)
	for offset := range int64(count) {
		if offset%4 != 3 {
			require.Equal(t, offset, w.produced().BaseOffset)
		}
	}
	reply := latest.ResponseKind().(*kmsg.ListOffsetsResponse)
	require.NoError(t, w.receive(reply))
	assert.EqualValues(t, count, reply.Topics[0].Partitions[0].Offset)
}

func TestRecordsWithoutAcksSurviveTheirConnectionsClosing(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	w := r.wire()
	w.create("t", 1)
	request := sequenced("t", 0)
	request.Acks = 0
	w.send(request)
	require.NoError(t, w.Close())
	r.awaitOffsets("t", 0, 0, 1)
}

func TestARepeatIsKnownAfterItsSegmentHasLeftTheDisk(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "log.local.retention.bytes=0")
	w := r.wire()
	w.create("t", 1)
	for sequence := range int32(5) {
		w.produce(sequenced("t", sequence))
	}
	r.roll("t")
	r.awaitOffsets("t", 0, 5, 5)
	r.restart()
	w = r.wire()
	for sequence := range int32(6) {
		assert.EqualValues(t, sequence, w.produce(sequenced("t", sequence)).BaseOffset)
	}
	snapshot, err := r.readIndex(r.list(t, "t")[0], pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT)
	require.NoError(t, err)
	assert.Len(t, snapshot, 10+5*46)
}

// A log takes any sequence from a new producer, so only the connection can tell that one is missing.
func TestABatchDoesNotOvertakeItsProducersFailedFirst(t *testing.T) {
	t.Parallel()
	w := newRig(t, withListener, "message.max.bytes=200").wire()
	w.create("t", 1)
	w.requireCode(kerr.MessageTooLarge,
		w.produce(testlog.Produce("t", 0, testlog.Sequenced(1, 0, 0, make([]byte, 100), make([]byte, 100)))).ErrorCode)
	w.requireCode(kerr.OutOfOrderSequenceNumber, w.produce(sequenced("t", 2)).ErrorCode)
	for sequence := range int32(3) {
		assert.EqualValues(t, sequence, w.produce(sequenced("t", sequence)).BaseOffset)
	}
}

func TestAHostedLogsSnapshotHidesNoOpenTransaction(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "log.local.retention.bytes=0")
	w := r.wire()
	w.create("t", 1)
	for i := range int32(2) {
		w.produce(sequenced("t", i))
		_, err := r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Batches: testlog.Transactional(0, 0, 7+int64(i), nil)})
		require.NoError(t, err)
		r.roll("t")
	}
	r.awaitOffsets("t", 0, 4, 4)
	reply := w.call(offsetsRequest(1, -1)).(*kmsg.ListOffsetsResponse)
	assert.EqualValues(t, 1, reply.Topics[0].Partitions[0].Offset)
}

func TestWritesThatTiercelCannotTakeAreRefusedWithTheReason(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handIn("history", hundred(0))
	r.neighbour().produce("theirs", hundred(0))
	w := r.wire()
	w.create("t", 1)
	transactional := sequenced("t", 0)
	transactional.TransactionID = new("x")
	for reason, request := range map[string]*kmsg.ProduceRequest{
		"is a broker's history": sequenced("history", 0), "is hosted by sidecar": sequenced("theirs", 0),
		"remove transactional.id": transactional, "support transactions": testlog.Produce("t", 0, testlog.Transactional(0, 0, 1, nil)),
	} {
		answer := w.produce(request)
		w.requireCode(kerr.PolicyViolation, answer.ErrorCode)
		assert.Contains(t, *answer.ErrorMessage, reason)
		assert.Contains(t, r.listenerStatus(t).LastError, reason)
	}
	found := w.call(&kmsg.FindCoordinatorRequest{Version: 3, CoordinatorType: 1, CoordinatorKey: "x"})
	assert.Contains(t, *found.(*kmsg.FindCoordinatorResponse).ErrorMessage, "does not support transactions")

	silent := sequenced("history", 0)
	silent.Acks = 0
	w.send(silent)
	require.ErrorIs(t, w.receive(nil), io.EOF)
	assert.Contains(t, r.listenerStatus(t).LastError, "acks=0 was refused")

	reader := r.neighbour(withListener, "store.read.only=true").wire()
	assert.Contains(t, *reader.produce(sequenced("t", 0)).ErrorMessage, "store.read.only")
	reader.requireCode(kerr.UnknownTopicOrPartition, reader.metadataOrCreate("new").ErrorCode)
}

func TestProducersGoOnWhileTheStoreIsDown(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	created := r.wire().create("t", 3)
	r.stop()
	r.steps.fail(errOutage, func(s step) bool { return s.op != "metadata" })
	r.start("store.check.required=false")
	w := r.wire()
	topic := w.metadata("t")["t"]
	assert.Equal(t, created.TopicID, topic.TopicID)
	assert.Len(t, topic.Partitions, 3)
	w.requireCode(nil, w.produce(sequenced("t", 0)).ErrorCode)
	w.requireCode(kerr.KafkaStorageError, w.create("other", 1).ErrorCode)
}

func TestAProducerThatStopsHalfwayGivesUpItsMemory(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "memory.budget.bytes=16MiB", "message.max.bytes=4MiB", "client.stall.timeout.ms=3600000")
	stalled, w := r.wire(), r.wire()
	w.create("t", 1)
	request := testlog.Produce("t", 0, testlog.Batch(0, 0, 0, make([]byte, 3<<20)))
	_, err := stalled.Write(frameOf(request)[:2<<20])
	require.NoError(t, err)
	r.eventually(func(t *assert.CollectT) {
		assert.Zero(t, w.produce(request).ErrorCode)
		assert.Contains(t, r.listenerStatus(t).LastError, "others need its memory")
	})
}
