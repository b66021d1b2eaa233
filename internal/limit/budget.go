// Package limit holds the memory budget, the byte-rate quotas, and the priority of live readers.
// Everything in it is safe for concurrent use.
package limit

import (
	"context"
	"sync/atomic"

	"golang.org/x/sync/semaphore"
)

// Budget bounds the memory of work in progress. Half is for transfers to and from
// the store, which wait for it. The other half is for clients. Their requests wait
// in lanes, and the frames of replies and uploads shrink to fit what is left.
//
// A transfer never waits for the clients' half, so a slow client holds up no
// transfer, and the two halves cannot deadlock.
type Budget struct {
	// Reads and Copies are the lanes for the requests of streaming calls. Those can
	// last for minutes, so they are kept apart from [Budget.Requests].
	Reads, Copies Lane
	// Searches is for the remote batches that searches by time hold.
	Searches *Pool

	small, medium, large Lane

	half      int64
	transfers *semaphore.Weighted
	// remoteTurns are for the replies that are read from the store while memory is short.
	remoteTurns *semaphore.Weighted

	// These count the bytes in use. Excess is the part of requests that is beyond their pools' sizes.
	transferring, frames, requests, excess atomic.Int64
	// overdraft is the part of replies that is beyond what they could reserve.
	overdraft atomic.Int64
}

// NewBudget returns a budget of that many bytes.
func NewBudget(bytes int64) *Budget {
	b := &Budget{half: bytes / 2, transfers: semaphore.NewWeighted(bytes / 2)}
	b.remoteTurns = semaphore.NewWeighted(max(b.half/2/remoteReplyBytes, 1))
	// The shares add up to 56 of the clients' 64, so that requests never take all the room for frames.
	b.small = Lane{b.newPool(0), b.newPool(6)}
	b.medium = Lane{b.newPool(18), b.newPool(8)}
	b.large = Lane{b.newPool(4), b.newPool(4)}
	b.Reads = Lane{b.newPool(2), b.newPool(6)}
	b.Copies = Lane{b.newPool(2), b.newPool(2)}
	b.Searches = b.newPool(4)
	return b
}

// Acquire waits for n bytes for a transfer.
func (b *Budget) Acquire(ctx context.Context, n int64) error {
	if err := b.transfers.Acquire(ctx, n); err != nil {
		return err
	}
	b.transferring.Add(n)
	return nil
}

// TryAcquire takes n bytes for read-ahead, without waiting. It leaves a quarter
// of the transfers' memory for the reads that a client is waiting for.
func (b *Budget) TryAcquire(n int64) bool {
	if b.transferring.Load()+n > b.half-b.half/4 || !b.transfers.TryAcquire(n) {
		return false
	}
	b.transferring.Add(n)
	return true
}

// Release returns what Acquire or TryAcquire took.
func (b *Budget) Release(n int64) {
	b.transferring.Add(-n)
	b.transfers.Release(n)
}

// TransferBytes is the most that transfers can hold together.
func (b *Budget) TransferBytes() int64 { return b.half }

// Used returns the bytes held now. It passes the budget while a request that is larger than its lane runs.
func (b *Budget) Used() int64 {
	return b.transferring.Load() + b.frames.Load() + b.requests.Load() + b.excess.Load() + b.overdraft.Load()
}
