package fetch

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/internal/txn"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// event is a batch of one record. Its offset is its place in the history.
type event struct {
	epoch int32
	// producer is 0 for a record outside any transaction.
	producer       int64
	marker, commit bool
}

type history []event

func (h history) grow(random *rand.Rand, count int, epoch int32) history {
	h = slices.Clone(h)
	for range count {
		e := event{epoch: epoch, producer: random.Int64N(4), commit: random.IntN(2) == 0}
		// The transactions of producer 1 are long.
		e.marker = e.producer > 0 && random.IntN(2) == 0 && (e.producer != 1 || random.IntN(3) == 0)
		h = append(h, e)
	}
	return h
}

func (h history) batches(first, until int) (all [][]byte) {
	for i := first; i < until; i++ {
		switch e, offset := h[i], int64(i); {
		case e.marker:
			all = append(all, testlog.Marker(offset, e.epoch, e.producer, e.commit))
		case e.producer > 0:
			all = append(all, testlog.Transactional(offset, e.epoch, e.producer, make([]byte, i%7)))
		default:
			all = append(all, testlog.Batch(offset, e.epoch, 0, nil))
		}
	}
	return all
}

// replay does what a broker does: it returns the open transactions, and the aborted ones.
func (h history) replay() (open map[int64]int64, aborts []kafkafile.AbortedTransaction) {
	open = map[int64]int64{}
	for i, e := range h {
		first, begun := open[e.producer]
		switch {
		case e.marker && begun && !e.commit:
			aborts = append(aborts, kafkafile.AbortedTransaction{ProducerID: e.producer, FirstOffset: first, LastOffset: int64(i)})
			fallthrough
		case e.marker:
			delete(open, e.producer)
		case e.producer > 0 && !begun:
			open[e.producer] = int64(i)
		}
	}
	return open, aborts
}

// committed returns the offsets that a read_committed consumer gets, and the last stable offset.
func (h history) committed(start int64) (visible []int64, stable int64) {
	open, aborts := h.replay()
	stable = int64(len(h))
	for _, first := range open {
		stable = min(stable, first)
	}
	for offset := start; offset < stable; offset++ {
		if !h[offset].marker && !slices.ContainsFunc(aborts, func(a kafkafile.AbortedTransaction) bool {
			return a.ProducerID == h[offset].producer && a.FirstOffset <= offset && offset < a.LastOffset
		}) {
			visible = append(visible, offset)
		}
	}
	return visible, stable
}

// indexes returns the producer snapshot and the transaction index that a broker writes.
func (h history) indexes(first, until int) (snapshot segment.Index, aborted []segment.Index) {
	open, aborts := h[:until].replay()
	body := binary.BigEndian.AppendUint32(nil, 3)
	for producer := int64(3); producer > 0; producer-- {
		state := kafkafile.ProducerState{ProducerID: producer, TransactionFirstOffset: -1}
		if offset, ok := open[producer]; ok {
			state.TransactionFirstOffset = offset
		}
		body, _ = binary.Append(body, binary.BigEndian, state)
	}
	head := binary.BigEndian.AppendUint32([]byte{0, 1}, crc32.Checksum(body, crc32.MakeTable(crc32.Castagnoli)))
	snapshot = segment.Index{Type: pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, Data: segment.InMemory(append(head, body...))}
	aborts = slices.DeleteFunc(aborts, func(a kafkafile.AbortedTransaction) bool { return a.LastOffset < int64(first) })
	if entries, _ := binary.Append(nil, binary.BigEndian, aborts); len(entries) > 0 {
		aborted = []segment.Index{{Type: pb.IndexType_INDEX_TYPE_TRANSACTION, Data: segment.InMemory(entries)}}
	}
	return snapshot, aborted
}

// storeSomehow stores a segment with any choice of indexes, as this release or the first would.
func (r *rig) storeSomehow(random *rand.Rand, h history, first, until int) {
	snapshot, aborted := h.indexes(first, until)
	damaged := segment.Index{Type: snapshot.Type, Data: segment.InMemory([]byte("not a snapshot"))}
	choices := [][]segment.Index{nil, {snapshot}, aborted, append(aborted, snapshot), append(aborted, snapshot), {damaged}}
	m := r.store("t", slices.Concat(h.batches(first, until)...), choices[random.IntN(len(choices))]...)
	if random.IntN(2) == 0 {
		r.asFirstRelease(m)
	}
}

// consumeCommitted filters as librdkafka does, which takes one entry of the list for each abort marker.
func (r *rig) consumeCommitted(offset, maxBytes int64) (visible []int64, stable int64) {
	for {
		a := r.fetch(Request{Partitions: []Partition{from("t", offset)}, MaxBytes: maxBytes, ReadCommitted: true})[0]
		require.NoError(r.t, a.Err)
		if a.NextOffset == offset {
			return visible, a.LastStable
		}
		slices.SortFunc(a.aborted, func(a, b txn.Aborted) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
		for rest := a.batches; len(rest) > 0; {
			h, err := batch.Verify(rest)
			require.NoError(r.t, err)
			i := slices.IndexFunc(a.aborted, func(x txn.Aborted) bool { return x.ProducerID == h.ProducerID && x.FirstOffset <= h.BaseOffset })
			if i >= 0 && h.IsControl() {
				a.aborted = slices.Delete(a.aborted, i, i+1)
			} else if i < 0 && !h.IsControl() {
				visible = append(visible, h.BaseOffset)
			}
			rest = rest[h.Size:]
		}
		offset = a.NextOffset
	}
}

func (r *rig) requireCommitted(random *rand.Rand, h history) {
	offsets, err := r.Offsets(r.t.Context(), ids.Partition{Topic: "t"}, nil, true)
	require.NoError(r.t, err)
	for _, start := range []int64{0, random.Int64N(int64(len(h))), random.Int64N(int64(len(h)))} {
		want, wantStable := h.committed(start)
		got, stable := r.consumeCommitted(start, []int64{1, 300, 1 << 20}[random.IntN(3)])
		require.Equal(r.t, want, got, "from offset %d", start)
		require.Equal(r.t, []int64{wantStable, wantStable}, []int64{stable, offsets.LastStable})
	}
}

func TestReadCommittedMatchesABrokerWhateverTheSegmentsCameWith(t *testing.T) {
	for seed := range uint64(15) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			r, random := newRig(t), rand.New(rand.NewPCG(seed, 0))
			var h history
			for epoch := int32(0); len(h) < 80; {
				first := len(h)
				// A new leader's segment begins earlier, and it may lack the old leader's last records.
				if first > 12 && random.IntN(3) == 0 {
					epoch++
					kept := first - random.IntN(4)
					h, first = h[:kept], kept-1-random.IntN(8)
				}
				h = h.grow(random, 1+random.IntN(15), epoch)
				r.storeSomehow(random, h, first, len(h))
				if random.IntN(3) == 0 {
					r.requireCommitted(random, h)
				}
			}
			r.requireCommitted(random, h)
		})
	}
}

func TestReadCommittedOfAHostedLog(t *testing.T) {
	r, random := newRig(t), rand.New(rand.NewPCG(1, 0))
	var h history
	for round := range 12 {
		h = h.grow(random, 10, 0)
		r.append("t", h.batches(len(h)-10, len(h))...)
		if round%3 == 0 {
			_, err := r.Logs.Roll(t.Context(), ids.Partition{Topic: "t"})
			require.NoError(t, err)
		}
		r.requireCommitted(random, h)
	}
}

func TestAbortsAreListedIfTheirSegmentLeavesTheDiskDuringTheFetch(t *testing.T) {
	r, name := newRig(t), ids.Partition{Topic: "t"}
	// These fill more than a frame, so the transaction comes in the second.
	for range 3 {
		r.append("t", testlog.Batch(0, 0, time.Now().UnixMilli(), make([]byte, 400<<10)))
	}
	r.append("t", testlog.Transactional(0, 0, 1, nil), testlog.Marker(0, 0, 1, false))
	sealedEnd, err := r.Logs.Roll(t.Context(), name)
	require.NoError(t, err)
	r.append("t", testlog.Batch(0, 0, time.Now().UnixMilli(), nil))
	l, err := r.Logs.Hosted(name)
	require.NoError(t, err)
	r.Logs.Kick()
	require.Eventually(t, func() bool { return l.View().End == sealedEnd }, time.Minute, 5*time.Millisecond)

	opened := hostedLog(l)
	var aborted []int64
	request := Request{Partitions: []Partition{from("t", 0)}, MinBytes: 1, MaxBytes: 8 << 20, ReadCommitted: true}
	_, err = r.Fetch(t.Context(), request, func(reply Reply) error {
		assert.NoError(t, reply.Err)
		for _, a := range reply.Aborted {
			aborted = append(aborted, a.FirstOffset)
		}
		if reply.Frame != nil {
			reply.Frame.Free()
		}
		return l.Local.Release(sealedEnd)
	})
	require.NoError(t, err)
	require.Equal(t, sealedEnd, l.Offsets().LocalStart)
	assert.Equal(t, []int64{3}, aborted)

	// The same can happen during the first search for the last stable offset.
	r.transactions.Purge()
	require.NoError(t, r.findStable(t.Context(), &opened))
	assert.Equal(t, opened.End, opened.stable)
}

func TestASegmentWithMoreTransactionsThanOneSummaryHolds(t *testing.T) {
	r := newRig(t)
	r.writer.ChunkBytes = 0
	h := history{{producer: 1}, {producer: 3}}
	for range maxSummaryEntries + 10 {
		h = append(h, event{producer: 2}, event{producer: 2, marker: true})
	}
	h = append(h, event{}, event{producer: 1, marker: true}, event{producer: 3, marker: true, commit: true})
	assert.Nil(t, r.store("t", slices.Concat(h.batches(0, len(h))...)).Transactions)
	visible, stable := r.consumeCommitted(0, 100_000)
	assert.Equal(t, []int64{1, int64(len(h) - 3)}, visible)
	assert.EqualValues(t, len(h), stable)
}

func TestReadCommittedDownloadsNoDataThatItDoesNotReturn(t *testing.T) {
	for _, segments := range []int{10, 100} {
		r := newRig(t)
		r.writer.ChunkBytes = 0
		h := append(make(history, segments), event{producer: 1, marker: true})
		h[0].producer = 1
		for i := range h {
			r.store("t", h.batches(i, i+1)[0])
		}
		a := r.fetch(Request{Partitions: []Partition{from("t", 0)}, MaxBytes: 1, ReadCommitted: true})[0]
		require.NoError(t, a.Err)
		assert.Equal(t, []txn.Aborted{{ProducerID: 1, MarkerOffset: int64(segments)}}, a.aborted)
		assert.LessOrEqual(t, r.bucket.count(segment.DataName), 2)
	}
}

func TestASegmentOfTheFirstReleaseIsScannedOnceAndOnlyForReadCommitted(t *testing.T) {
	r := newRig(t)
	m := r.store("t", records(0, 5))
	r.asFirstRelease(m)
	_, err := r.Offsets(t.Context(), ids.Partition{Topic: "t"}, nil, false)
	require.NoError(t, err)
	assert.Zero(t, r.bucket.count(segment.DataName))
	offsets, err := r.Offsets(t.Context(), ids.Partition{Topic: "t"}, nil, true)
	require.NoError(t, err)
	assert.EqualValues(t, 5, offsets.LastStable)
	record, err := r.Tier.Catalog.Record(m.SegmentID())
	require.NoError(t, err)
	assert.True(t, record.NoTransactions)
}

func TestAHoleThatMayHaveHeldAMarkerIsAnError(t *testing.T) {
	r := newRig(t)
	h := history{{producer: 1}, {producer: 1, marker: true}, {producer: 1}, {producer: 1, marker: true, commit: true}}
	r.store("t", h.batches(0, 1)[0])
	r.store("t", slices.Concat(h.batches(2, 4)...))
	a := r.fetch(Request{Partitions: []Partition{from("t", 0)}, MaxBytes: 1 << 20, ReadCommitted: true})[0]
	assert.ErrorContains(t, a.Err, "holds offsets 1 to 1")
	assert.Empty(t, a.batches)
}
