// Package limit holds the memory budget and the byte-rate quotas. Everything
// in it is safe for concurrent use.
package limit

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// Budget bounds the memory of work in progress. Half is for transfers to and
// from the store, which wait their turn. Half is for reply frames, which shrink
// instead: so a client that stops reading holds up no transfer, and a read of
// the local tail waits for nobody.
type Budget struct {
	half      int64
	transfers *semaphore.Weighted
	inUse     atomic.Int64
	frames    atomic.Int64
}

// NewBudget returns a budget of that many bytes.
func NewBudget(bytes int64) *Budget {
	return &Budget{half: bytes / 2, transfers: semaphore.NewWeighted(bytes / 2)}
}

// Acquire waits for n bytes for a transfer.
func (b *Budget) Acquire(ctx context.Context, n int64) error {
	if err := b.transfers.Acquire(ctx, n); err != nil {
		return err
	}
	b.inUse.Add(n)
	return nil
}

// TryAcquire takes n bytes for a transfer that nobody needs yet. It leaves a
// quarter for those that somebody does.
func (b *Budget) TryAcquire(n int64) bool {
	if b.inUse.Load()+n > b.half-b.half/4 || !b.transfers.TryAcquire(n) {
		return false
	}
	b.inUse.Add(n)
	return true
}

// Release returns what Acquire or TryAcquire took.
func (b *Budget) Release(n int64) {
	b.inUse.Add(-n)
	b.transfers.Release(n)
}

// TransferBytes is the most that transfers can hold together.
func (b *Budget) TransferBytes() int64 { return b.half }

// Used returns the bytes held now.
func (b *Budget) Used() int64 { return b.inUse.Load() + b.frames.Load() }
