package limit

// replyShare is what the free memory is divided by for one reply.
const replyShare = 4

// Reply is the memory of a reply that states its length first, and so is held whole
// until it has been sent. One goroutine at a time uses it.
type Reply struct {
	budget *Budget
	// held counts among the frames. overdraft is held beyond the budget.
	held, overdraft int64
}

// NewReply returns a reply that holds nothing yet.
func (b *Budget) NewReply() *Reply { return &Reply{budget: b} }

// Reserve takes want bytes, or fewer if memory is short, and returns how many. It never waits.
func (r *Reply) Reserve(want int64) int64 {
	for b := r.budget; ; {
		frames := b.frames.Load()
		n := min(want, max((b.half-frames-b.requests.Load())/replyShare, minFrameBytes))
		if b.frames.CompareAndSwap(frames, frames+n) {
			r.held += n
			return n
		}
	}
}

// Grow makes the reply hold at least size bytes, for a batch that cannot be cut. All
// replies together may so pass the budget by half of it, and one alone by any amount.
func (r *Reply) Grow(size int64) bool {
	n := size - r.held - r.overdraft
	for b := r.budget; n > 0; {
		all := b.overdraft.Load()
		if all > r.overdraft && all+n > b.half {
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
