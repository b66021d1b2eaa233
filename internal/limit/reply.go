package limit

import (
	"context"
	"time"
)

const (
	// replyShare is what the free memory is divided by for one reply.
	replyShare = 4
	// remoteReplyBytes is the least that a reply from the store should hold, since chunks are downloaded whole.
	remoteReplyBytes = 2 << 20
	// longestTurnWait is less than any client waits for a reply.
	longestTurnWait = 8 * time.Second
)

// Reply is the memory of a reply that states its length first, and so is held whole
// until it has been sent. One goroutine at a time uses it.
type Reply struct {
	budget *Budget
	// held counts among the frames. overdraft is held beyond the budget.
	held, overdraft int64
	hasTurn         bool
}

// NewReply returns a reply that holds nothing yet.
func (b *Budget) NewReply() *Reply { return &Reply{budget: b} }

// Reserve takes want bytes, or fewer if memory is short, and returns how many. It never waits.
func (r *Reply) Reserve(want int64) int64 {
	for b := r.budget; ; {
		frames := b.frames.Load()
		n := min(want, max(b.replyRoom(), minFrameBytes))
		if b.frames.CompareAndSwap(frames, frames+n) {
			r.held += n
			return n
		}
	}
}

// ReserveRemote is Reserve for a reply that is read from the store. Hundreds of tiny replies would push each
// other's chunks out of the cache, and download them again and again. So when memory is short, it waits
// for a turn, and then borrows enough for a larger reply. The caller calls EndTurn once it has read.
func (r *Reply) ReserveRemote(ctx context.Context, want int64) int64 {
	b, least := r.budget, min(want, remoteReplyBytes)
	if b.replyRoom() < least {
		ctx, cancel := context.WithTimeout(ctx, longestTurnWait)
		defer cancel()
		r.hasTurn = b.remoteTurns.Acquire(ctx, 1) == nil
	}
	n := r.Reserve(want)
	if n < least && r.hasTurn && r.borrow(least, b.half/2) {
		return least
	}
	return n
}

// EndTurn lets the next remote reply be read. A client that is slow to take this one holds up nobody.
func (r *Reply) EndTurn() {
	if r.hasTurn {
		r.hasTurn = false
		r.budget.remoteTurns.Release(1)
	}
}

func (b *Budget) replyRoom() int64 {
	return (b.half - b.frames.Load() - b.requests.Load()) / replyShare
}

// Grow makes the reply hold at least size bytes, for a batch that cannot be cut. All
// replies together may so pass the budget by half of it, and one alone by any amount.
func (r *Reply) Grow(size int64) bool { return r.borrow(size, r.budget.half) }

// borrow fails if other replies have an overdraft too, and all together would pass most.
func (r *Reply) borrow(size, most int64) bool {
	n := size - r.held - r.overdraft
	for b := r.budget; n > 0; {
		all := b.overdraft.Load()
		if all > r.overdraft && all+n > most {
			return false
		}
		if b.overdraft.CompareAndSwap(all, all+n) {
			r.overdraft += n
			break
		}
	}
	return true
}

// Keep sets what the reply holds, as it is put together and sent. Keep(0) ends it.
func (r *Reply) Keep(size int64) {
	overdraft := min(r.overdraft, max(size-r.held, 0))
	r.budget.overdraft.Add(overdraft - r.overdraft)
	r.budget.frames.Add(size - overdraft - r.held)
	r.held, r.overdraft = size-overdraft, overdraft
}

// RepliesShrunk reports whether memory is so short that a reply gets less than a full frame.
func (b *Budget) RepliesShrunk() bool { return b.FramesShrunk() || b.overdraft.Load() > b.half/2 }
