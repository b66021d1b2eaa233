package limit

import (
	"context"
	"sync"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/tiercel/tiercel/internal/errkind"
)

const (
	// SmallRequestBytes is the largest request that is read before it has memory
	// reserved. The network layer buffers this much of any request anyway.
	SmallRequestBytes = 64 << 10
	// FreeRequestBytes is the memory that a request may use with no reservation.
	// The limits on the number of calls bound the sum.
	FreeRequestBytes = 16 << 10

	mediumRequestBytes = 4 << 20
	// maxQueuedBytes bounds what has already arrived of the requests that wait for one pool.
	maxQueuedBytes = 1024 * SmallRequestBytes
)

// Lane is the memory for one kind of request. A request waits only for others in
// its own lane. It reserves from Received before its bytes are read, and then
// from Decoded once it is known what decoding them takes. Reserving from each at
// most once, and in that order, rules out a deadlock.
type Lane struct{ Received, Decoded *Pool }

// Contended reports whether a request is waiting in the lane.
func (l Lane) Contended() bool { return l.Received.Contended() || l.Decoded.Contended() }

// Requests returns the lane for a request of that size that is answered promptly,
// such as an append.
func (b *Budget) Requests(size int64) Lane {
	switch {
	case size <= SmallRequestBytes:
		return b.small
	case size <= mediumRequestBytes:
		return b.medium
	}
	return b.large
}

// Pool is a part of the budget that is handed out in order of arrival. A
// reservation that is larger than the pool waits until it can have all of it.
type Pool struct {
	budget   *Budget
	capacity int64
	free     *semaphore.Weighted
	queued   atomic.Int64
}

// newPool returns a pool with that many 128ths of the budget, which are MiB by default.
func (b *Budget) newPool(share int64) *Pool {
	capacity := max(b.half/64*share, 1)
	return &Pool{budget: b, capacity: capacity, free: semaphore.NewWeighted(capacity)}
}

// Reserve waits for n bytes, or fails at once if the queue is full. Calling
// release more than once does no harm.
func (p *Pool) Reserve(ctx context.Context, n int64) (release func(), err error) {
	if release, ok := p.TryReserve(n); ok {
		return release, nil
	}
	held := min(n, SmallRequestBytes)
	defer p.queued.Add(-held)
	if p.queued.Add(held) > maxQueuedBytes {
		return nil, errkind.Exhausted.Errorf("too many requests are waiting for memory: " +
			"send fewer at once, or raise memory.budget.bytes")
	}
	if err := p.free.Acquire(ctx, min(n, p.capacity)); err != nil {
		return nil, err
	}
	return p.charge(n), nil
}

// TryReserve takes n bytes only if that needs no wait.
func (p *Pool) TryReserve(n int64) (release func(), ok bool) {
	if !p.free.TryAcquire(min(n, p.capacity)) {
		return nil, false
	}
	return p.charge(n), true
}

// Contended reports whether a reservation is waiting.
func (p *Pool) Contended() bool { return p.queued.Load() > 0 }

func (p *Pool) charge(n int64) (release func()) {
	within := min(n, p.capacity)
	p.budget.requests.Add(within)
	p.budget.excess.Add(n - within)
	return sync.OnceFunc(func() {
		p.budget.requests.Add(-within)
		p.budget.excess.Add(within - n)
		p.free.Release(within)
	})
}
