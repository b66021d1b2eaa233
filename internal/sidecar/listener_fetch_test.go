package sidecar

import (
	"encoding/binary"
	"hash/crc32"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog/batch"
)

func TestAKafkaConsumerReadsBothTiersAndWaitsForMore(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	large := testlog.Log{Start: 200, Batches: 2, ValueSize: 900_000}
	r.fill("t", 0, 2)
	r.produce("t", large)
	r.awaitOffsets("t", 0, 200, 202)
	// A poll that a new record did not end would outlast the test.
	patient := []kgo.Opt{kgo.ConsumeTopics("t"), kgo.FetchMaxWait(1 << 40), kgo.FetchMaxPartitionBytes(2000)}
	local, follower := r.franz(patient...), r.neighbour(withListener, "store.read.only=true").franz(patient...)
	assert.Equal(t, r.recordsOf(hundred(0), hundred(1), large), r.poll(local, 202))
	assert.Equal(t, r.recordsOf(hundred(0), hundred(1)), r.poll(follower, 200))

	more := testlog.Log{Start: 202, Batches: 3}
	r.produce("t", more)
	assert.Equal(t, r.recordsOf(more), r.poll(local, 3))
	r.roll("t")
	assert.Equal(t, r.recordsOf(large, more), r.poll(follower, 5))
}

func TestEveryVersionOfKafkasFetchGetsTheSameBatches(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handIn("t", sized(16, 2.5))
	w := r.wire()
	for version := int16(4); version <= 12; version++ {
		request := fetchOf(16, "t", "absent")
		request.Version = version
		partitions := w.fetch(request)
		require.Equal(t, sized(16, 2.5).Bytes(), partitions[0].RecordBatches)
		assert.Equal(t, []int64{56, 56}, []int64{partitions[0].HighWatermark, partitions[0].LastStableOffset})
		w.requireCode(kerr.UnknownTopicOrPartition, partitions[1].ErrorCode)
	}
	w.requireCode(kerr.OffsetOutOfRange, w.fetch(fetchOf(15, "t"))[0].ErrorCode)
	w.requireCode(kerr.OffsetOutOfRange, w.fetch(fetchOf(57, "t"))[0].ErrorCode)
	session := fetchOf(16, "t")
	session.SessionID, session.SessionEpoch = 5, 1
	w.requireCode(kerr.FetchSessionIDNotFound, w.call(session).(*kmsg.FetchResponse).ErrorCode)
}

func TestFetchMaxBytesCapsKafkaRepliesAndNoPartitionStarves(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "fetch.max.bytes=100KiB")
	huge := testlog.Log{Batches: 2, ValueSize: 2_500_000}
	r.produce("a", sized(0, 1))
	r.handIn("b", sized(0, 1))
	r.handIn("c", huge)
	w, request := r.wire(), fetchOf(0, "a", "b", "c")
	oneBatch := len(sized(0, 1).Bytes()) / 16
	// The client never changes its order, and only one batch fits a reply.
	for round := range 6 {
		var sizes [3]int
		for i, p := range w.fetch(request) {
			if sizes[i] = len(p.RecordBatches); sizes[i] > 0 {
				request.Topics[i].Partitions[0].FetchOffset++
			}
		}
		assert.Equal(t, [][3]int{{oneBatch, 0, 0}, {0, oneBatch, 0}, {0, 0, len(huge.Bytes()) / 2}}[round%3], sizes)
	}
}

func TestAKafkaConsumerPassesOffsetsThatHaveNoBatch(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	first, second := testlog.Log{Batches: 10}, testlog.Log{Start: 20, Batches: 10}
	r.handIn("t", first)
	r.handInAs("t", topicID, 0, 10, nil)
	r.handIn("t", second)
	r.handInAs("t", topicID, 0, 30, nil)
	assert.Equal(t, r.recordsOf(first, second), r.poll(r.franz(kgo.ConsumeTopics("t")), 20))

	// A log that a follower wrote can end in a gap too.
	r.stop()
	dir := filepath.Join(r.dataDir, "logs", "local-0")
	require.NoError(t, os.MkdirAll(dir, 0o700))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "00000000000000000000.log"), first.Bytes(), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "00000000000000000040.log"), nil, 0o600))
	r.start("log.local.retention.ms=-1", "log.retention.ms=-1")
	r.awaitOffsets("local", 0, 0, 40)
	r.damaged = true // The final check wants a record at every offset.

	w := r.wire()
	assert.Equal(t, second.Bytes(), w.fetch(fetchOf(15, "t"))[0].RecordBatches)
	for _, topic := range []string{"t", "local"} {
		for _, offset := range []int64{30, 39} {
			p := w.fetch(fetchOf(offset, topic))[0]
			h, err := batch.Verify(p.RecordBatches)
			require.NoError(t, err, topic)
			assert.Equal(t, []int64{40, 40, 0}, []int64{p.HighWatermark, h.LastOffset() + 1, int64(h.Count)})
		}
		assert.Empty(t, w.fetch(fetchOf(40, topic))[0].RecordBatches)
	}
}

func TestHolesAndDamageAreErrorsThatResetNoKafkaConsumer(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.damaged = true
	r.handIn("holed", hundred(0))
	r.handIn("holed", hundred(2))
	// The damage is in the last chunk of a batch that takes several frames.
	small := testlog.Log{Batches: 1}
	m := r.handIn("damaged", small, testlog.Log{Start: 1, Batches: 1, ValueSize: 9 * mib})
	flipByte(t, r.path(m, segment.DataName), m.SegmentSizeInBytes-10)

	w := r.wire()
	partitions := w.fetch(fetchOf(0, "holed", "damaged"))
	assert.Equal(t, hundred(0).Bytes(), partitions[0].RecordBatches)
	assert.Equal(t, small.Bytes(), partitions[1].RecordBatches)
	w.requireCode(nil, partitions[0].ErrorCode|partitions[1].ErrorCode)
	for topic, offset := range map[string]int64{"holed": 100, "damaged": 1} {
		p := w.fetch(fetchOf(offset, topic))[0]
		w.requireCode(kerr.CorruptMessage, p.ErrorCode)
		assert.Empty(t, p.RecordBatches)
		assert.Contains(t, r.status(t, topic).LastError, "a read failed")
		assert.Contains(t, r.listenerStatus(t).LastError, "Fetch of "+topic+"-0")
	}
	w.requireCode(kerr.KafkaStorageError, w.listOffset("holed", 0, testlog.FirstTimestamp+1500).ErrorCode)
}

func TestAReadCommittedKafkaConsumerGetsOnlyCommittedRecords(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handInAs("t", topicID, 0, 0, slices.Concat(testlog.Transactional(0, 0, 1, []byte("aborted")),
		testlog.Transactional(1, 0, 2, []byte("committed"))))
	r.handInAs("t", topicID, 0, 2, slices.Concat(testlog.Marker(2, 0, 1, false), testlog.Marker(3, 0, 2, true),
		testlog.Transactional(4, 0, 1, []byte("open")), testlog.Batch(5, 0, 0, []byte("plain"))))
	client := r.franz(kgo.ConsumeTopics("t"), kgo.FetchIsolationLevel(kgo.ReadCommitted()),
		kgo.FetchMaxPartitionBytes(1))
	assert.Equal(t, []testlog.Record{{Offset: 1, Value: []byte("committed")}}, r.poll(client, 1))

	request := fetchOf(4, "t")
	request.IsolationLevel = 1
	p := r.wire().fetch(request)[0]
	assert.Equal(t, []int64{4, 6, 0}, []int64{p.LastStableOffset, p.HighWatermark, int64(len(p.RecordBatches))})
	r.handInAs("t", topicID, 0, 6, testlog.Marker(6, 0, 1, false))
	assert.Equal(t, []testlog.Record{{Offset: 5, Value: []byte("plain")}}, r.poll(client, 1))
}

func TestKafkaClientsGetOldFormatsAndZstdAsTheyAre(t *testing.T) {
	t.Parallel()
	old := kmsg.MessageV1{Magic: 1, MessageSize: 25, Timestamp: testlog.FirstTimestamp, Value: []byte("old")}
	message := old.AppendTo(nil)
	binary.BigEndian.PutUint32(message[12:], crc32.ChecksumIEEE(message[16:]))
	encoder, err := zstd.NewWriter(nil)
	require.NoError(t, err)
	plain := testlog.Batch(1, 0, testlog.FirstTimestamp, []byte("new"))
	packed := encoder.EncodeAll(plain[batch.HeaderSize:], slices.Clone(plain[:batch.HeaderSize]))
	packed[22] = byte(batch.Zstd)
	binary.BigEndian.PutUint32(packed[8:], uint32(len(packed)-12))
	binary.BigEndian.PutUint32(packed[17:], crc32.Checksum(packed[21:], crc32.MakeTable(crc32.Castagnoli)))

	r := newRig(t, withListener)
	r.handInAs("t", topicID, 0, 0, slices.Concat(message, packed))
	assert.Equal(t, []testlog.Record{{Value: []byte("old")}, {Offset: 1, Value: []byte("new")}},
		r.poll(r.franz(kgo.ConsumeTopics("t")), 2))
	w, request := r.wire(), fetchOf(0, "t")
	request.Version = 9
	assert.Equal(t, slices.Concat(message, packed), w.fetch(request)[0].RecordBatches)
}

func TestKafkaClientsThatStopReadingKeepNoMemoryFromOthers(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "memory.budget.bytes=32MiB", "client.stall.timeout.ms=3600000")
	log := testlog.Log{Batches: 1, ValueSize: 18 * mib}
	r.handIn("large", log)
	r.produce("small", hundred(0))
	stuck := r.wire()
	require.NoError(t, stuck.Conn.(*net.TCPConn).SetReadBuffer(64<<10))
	stuck.send(fetchOf(0, "large"))
	_, err := io.ReadFull(stuck, make([]byte, 4))
	require.NoError(t, err)

	w := r.wire()
	assert.Equal(t, hundred(0).Bytes(), w.fetch(fetchOf(0, "small"))[0].RecordBatches)
	assert.Empty(t, r.listenerStatus(t).LastError)
	// The second large batch has no room until the first client is gone.
	request := fetchOf(0, "large")
	request.MaxWaitMillis = 500
	r.eventually(func(t *assert.CollectT) {
		assert.Equal(t, len(log.Bytes()), len(w.fetch(request)[0].RecordBatches))
		assert.Contains(t, r.listenerStatus(t).LastError, "has not read its reply")
	})
}

func TestAKafkaReaderAtTheEndIsToldOfAStoreThatHangs(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	r.handIn("t", hundred(0))
	w, atEnd := r.wire(), fetchOf(100, "t")
	atEnd.MinBytes, atEnd.MaxWaitMillis = 1, 100
	w.requireCode(nil, w.fetch(atEnd)[0].ErrorCode)
	_, release := r.steps.hold(readsStore)
	defer release()
	atEnd.MaxWaitMillis = 30_000
	w.requireCode(kerr.KafkaStorageError, w.fetch(atEnd)[0].ErrorCode)
}

func TestAKafkaReaderThatAlsoNamesAnUnknownTopicSharesTheCheckForNewSegments(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, quiet)
	r.handIn("t", hundred(0))
	w, atEnd := r.wire(), fetchOf(100, "t", "no such topic")
	atEnd.MinBytes, atEnd.MaxWaitMillis = 1, 1
	w.requireCode(nil, w.fetch(atEnd)[0].ErrorCode)
	before, started := r.steps.count("list", ""), time.Now()
	for time.Since(started) < 2*time.Second {
		w.requireCode(nil, w.fetch(atEnd)[0].ErrorCode)
	}
	assert.LessOrEqual(t, r.steps.count("list", "")-before, 2+int(time.Since(started)/time.Second))
}
