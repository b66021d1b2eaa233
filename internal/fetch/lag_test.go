package fetch

import (
	"testing"
	"time"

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
	// rests reads three times from one place, each after a read from another, and reports whether anything was held back.
	rests := func(other, read Partition) bool {
		r.Priority = limit.NewPriority()
		for range 3 {
			// Replays give way for longer the longer live reads have gone on.
			time.Sleep(50 * time.Millisecond)
			for _, p := range []Partition{other, read} {
				assert.Len(t, r.fetch(Request{Partitions: []Partition{p}, MaxBytes: p.MaxBytes})[0].batches, int(p.MaxBytes))
			}
		}
		return r.Priority.Rested() > 0
	}
	taking := func(count int, p Partition) Partition {
		p.MaxBytes = int64(count * len(large))
		return p
	}
	last, near := taking(1, from("local", batches-1)), taking(1, from("local", batches-10))
	far, remote := taking(1, from("local", 0)), taking(1, from("remote", 0))
	assert.True(t, rests(last, far))
	assert.True(t, rests(last, remote))
	assert.False(t, rests(last, near), "a reader that is a little behind is no replay")
	assert.False(t, rests(last, last))
	assert.False(t, rests(near, far), "a reader that is a little behind is not live")
	assert.True(t, rests(taking(4, from("local", batches-4)), far))
	assert.False(t, rests(taking(5, from("local", batches-5)), far), "a large read to the end is the end of a replay")
	assert.False(t, rests(remote, far), "the end of a broker's history is not live")
}
