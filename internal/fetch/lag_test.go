package fetch

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/localog/batch"
)

func TestOnlyReplaysGiveWayAndOnlyToLiveReaders(t *testing.T) {
	const batchBytes, batches = 1_000_000, 80
	r := newRig(t)
	large := batch.Encode(nil, []batch.Record{{Value: make([]byte, batchBytes)}})
	r.store("remote", large)
	for range batches {
		r.append("local", large)
	}
	// rests reads three batches from one place, each after a read from another, and reports whether anything was held back.
	rests := func(other, read Partition) bool {
		r.Priority = limit.NewPriority()
		for range 3 {
			for _, p := range []Partition{other, read} {
				assert.Len(t, r.fetch(Request{Partitions: []Partition{p}, MaxBytes: batchBytes + 1000})[0].batches, len(large))
			}
		}
		return r.Priority.Rested() > 0
	}
	last, near, far, remote := from("local", batches-1), from("local", batches-10), from("local", 0), from("remote", 0)
	assert.True(t, rests(last, far))
	assert.True(t, rests(last, remote))
	assert.False(t, rests(last, near), "a reader that is a little behind is no replay")
	assert.False(t, rests(last, last))
	assert.False(t, rests(near, far), "a reader that is a little behind is not live")
	assert.False(t, rests(remote, far), "the end of a broker's history is not live")
}
