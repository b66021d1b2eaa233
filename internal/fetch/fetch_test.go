package fetch

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
)

func records(start int64, count int) []byte {
	return testlog.Log{Start: start, Batches: count, ValueSize: 30}.Bytes()
}

var batchBytes = int64(len(records(0, 1)))

func TestPartitionsShareTheLimitInOrderAndTheFirstBatchIsWhole(t *testing.T) {
	r := newRig(t)
	r.store("remote", records(0, 2))
	r.store("remote", records(2, 2))
	r.append("local", records(0, 1), records(1, 1), records(2, 1))
	for limit, want := range map[int64][]int64{
		1: {1, 0}, 3*batchBytes + 1: {3, 0}, 6 * batchBytes: {4, 2}, 100 * batchBytes: {4, 3},
	} {
		// The lookup is done first, so that the remote partition keeps its place on a slow machine.
		_, err := r.Offsets(t.Context(), ids.Partition{Topic: "remote"}, nil, false)
		require.NoError(t, err)
		answers := r.fetch(Request{Partitions: []Partition{from("remote", 0), from("local", 0)}, MaxBytes: limit})
		var total int64
		for _, a := range answers {
			require.NoError(t, a.Err)
			require.Equal(t, a.NextOffset*batchBytes, int64(len(a.batches)))
			total += a.NextOffset
		}
		assert.Equal(t, want[0]+want[1], total, limit)
	}
}

func TestEachPartitionGetsItsOwnError(t *testing.T) {
	r := newRig(t)
	r.store("holed", records(0, 2))
	r.store("holed", records(5, 2))
	r.store("whole", records(0, 2))
	answers := r.fetch(Request{MaxBytes: 1 << 20, Partitions: []Partition{from("absent", 0), from("holed", 0), from("whole", 3)}})
	assert.True(t, errkind.NotFound.Has(answers[0].Err))
	assert.ErrorIs(t, answers[1].Err, catalog.ErrHole)
	assert.Equal(t, records(0, 2), answers[1].batches)
	assert.True(t, errkind.OutOfRange.Has(answers[2].Err))
	assert.NotErrorIs(t, answers[2].Err, catalog.ErrHole)
}

func TestAWaitEndsWhenEitherTierGrowsOrOnHurry(t *testing.T) {
	r := newRig(t)
	r.store("remote", records(0, 1))
	r.append("local", records(0, 1))
	hurry := make(chan struct{})
	for _, step := range []struct {
		offsets, want [2]int64
		event         func()
	}{
		{[2]int64{1, 1}, [2]int64{1, 2}, func() { r.append("local", records(0, 1)) }},
		{[2]int64{1, 2}, [2]int64{2, 2}, func() { r.store("remote", records(1, 1)) }},
		{[2]int64{2, 2}, [2]int64{2, 2}, func() { close(hurry) }},
	} {
		answered := make(chan []answer)
		go func() {
			partitions := []Partition{from("remote", step.offsets[0]), from("local", step.offsets[1])}
			answered <- r.fetch(Request{Partitions: partitions, MaxBytes: 1 << 20, MaxWait: time.Hour, Hurry: hurry})
		}()
		step.event()
		answers := <-answered
		assert.Equal(t, step.want, [2]int64{answers[0].NextOffset, answers[1].NextOffset})
	}
}

func TestASearchByTimeFindsTheFirstRecordAtOrAfterIt(t *testing.T) {
	r := newRig(t)
	for start := int64(0); start < 30; start += 10 {
		r.store("t", testlog.Log{Start: start, Batches: 2, PerBatch: 5}.Bytes())
	}
	for offset := range int64(31) {
		offsets, err := r.Offsets(t.Context(), ids.Partition{Topic: "t"}, new(testlog.FirstTimestamp+10*offset-3), false)
		require.NoError(t, err)
		if offset < 30 {
			assert.Equal(t, &offset, offsets.Found)
		} else {
			assert.Nil(t, offsets.Found)
		}
	}
}
