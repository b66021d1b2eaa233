// Package fetch reads logs across both tiers, under the fetch limits.
//
// Calls may run concurrently. The only state kept between them is a cache of what is known about
// transactions. The receiver of a frame owns it.
package fetch

import (
	"context"
	"errors"

	lru "github.com/hashicorp/golang-lru/v2"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

// Reader reads hosted logs, and partitions that exist only in the bucket.
type Reader struct {
	Logs   *hosted.Logs
	Tier   *remote.Tier
	Budget *limit.Budget
	// Priority is told of live readers, and holds replays back for them.
	Priority *limit.Priority
	// DeletedBefore, if set, gives the offset before which a broker's partition is not to be read.
	DeletedBefore func(ids.Partition) int64

	work         *background.Group
	runs         cache.Memo[runKey, run]
	transactions *lru.Cache[ids.Partition, *openTransactions]
	logLocks     background.Locks[ids.Partition]
}

// New returns a reader that must be closed.
func New(logs *hosted.Logs, tier *remote.Tier, budget *limit.Budget, priority *limit.Priority) *Reader {
	r := &Reader{Logs: logs, Tier: tier, Budget: budget, Priority: priority, work: background.NewGroup()}
	r.runs = cache.NewMemo[runKey](r.work, summaryCacheBytes, run.weight)
	r.transactions, _ = lru.New[ids.Partition, *openTransactions](rememberedLogs) // fails only for a size below 1
	return r
}

// Close stops any running scans for transactions.
func (r *Reader) Close() error {
	r.work.Stop()
	return nil
}

// log is a snapshot of a partition. The Start and End of its View cover both the disk and the bucket.
type log struct {
	catalog.View
	// hosted is nil for a partition that is only in the bucket.
	hosted *hosted.Log
	// localStart is End if nothing is on the disk.
	localStart int64
	// written is past End while the newest records of a hosted log wait for the bucket.
	written int64
	// stable is the offset after the last that may be read: End, or under read_committed the last stable
	// offset.
	stable int64
	// Every transaction that begins below stable has its marker below markersEnd.
	markersEnd int64
}

func (r *Reader) remoteLog(v catalog.View) log {
	if r.DeletedBefore != nil && !v.Hosted {
		v.Start = max(v.Start, r.DeletedBefore(v.Partition))
		v.End = max(v.End, v.Start)
	}
	return log{View: v, localStart: v.End, stable: v.End}
}

func hostedLog(l *hosted.Log) log {
	offsets, v := l.Offsets(), l.View()
	v.Start, v.End = offsets.Start, offsets.HighWatermark
	return log{View: v, hosted: l, localStart: offsets.LocalStart, written: offsets.End, stable: v.End}
}

// open returns a partition's log. If offset is outside the known range, or is -1, it checks the bucket
// first.
func (r *Reader) open(ctx context.Context, p ids.Partition, offset int64) (log, error) {
	if l, err := r.Logs.Hosted(p); err != nil {
		return log{}, err
	} else if l != nil {
		err := l.AwaitVisible(ctx)
		return hostedLog(l), err
	}
	if offset >= 0 {
		if v, err := r.Tier.Catalog.View(ctx, p, false); err != nil || v.Start <= offset && offset < v.End {
			return r.remoteLog(v), err
		}
	}
	v, err := r.Tier.Catalog.View(ctx, p, true)
	return r.remoteLog(v), err
}

// openAt returns the log that a partition of a fetch is read from. A fetch that
// waits shares its check for new segments with all others.
func (f *fetch) openAt(ctx context.Context, p ids.Partition, offset int64) (log, error) {
	if f.MaxWait > 0 {
		if l, err := f.Logs.Hosted(p); l == nil && err == nil {
			if waiting, atEnd, err := f.follow(ctx, p, offset); atEnd {
				return waiting, err
			}
		}
	}
	l, err := f.open(ctx, p, offset)
	if err == nil {
		err = f.prepare(ctx, &l, offset)
	}
	if err != nil || l.hosted != nil || offset < l.stable || offset == l.End {
		return l, err
	}
	// An open transaction blocks the reader, but its marker may have reached the bucket by now.
	l, err = f.open(ctx, p, -1)
	if err == nil {
		err = f.prepare(ctx, &l, offset)
	}
	return l, err
}

// follow serves a waiting reader from the catalog's shared check of the bucket. It does so only if the
// reader is at the known end of the partition, or the partition is not known to exist. Otherwise atEnd is
// false, and the caller opens the log as usual.
func (f *fetch) follow(ctx context.Context, p ids.Partition, offset int64) (_ log, atEnd bool, _ error) {
	// A partition's first read uses open, which can answer from the metadata while the store is down.
	if !f.Tier.Catalog.WasListed(p) {
		return log{}, false, nil
	}
	if v, ok := f.Tier.Catalog.Listed(p); ok && offset != v.End {
		l := f.remoteLog(v)
		// If prepare fails, the caller's own attempt reports why.
		behindOpenTransaction := f.ReadCommitted && f.prepare(ctx, &l, offset) == nil && offset >= l.stable
		if !behindOpenTransaction {
			return log{}, false, nil
		}
	}
	v, err := f.Tier.Catalog.Follow(ctx, p)
	l := f.remoteLog(v)
	if err == nil {
		err = f.prepare(ctx, &l, offset)
	}
	return l, !errkind.OutOfRange.Has(err) || errors.Is(err, catalog.ErrHole), err
}

// prepare checks that a log has an offset, and finds how far it may be read.
func (f *fetch) prepare(ctx context.Context, l *log, offset int64) error {
	if err := l.check(offset); err != nil || !f.ReadCommitted {
		return err
	}
	return f.findStable(ctx, l)
}

func (l log) check(offset int64) error {
	if offset < l.Start || offset > max(l.End, l.written) {
		return errkind.OutOfRange.Errorf("offset %d is outside the range of %s, which is %d to %d", offset, l.Partition, l.Start, l.End)
	}
	return nil
}

// reopen returns a new snapshot of the log, for a read that found data missing.
func (r *Reader) reopen(ctx context.Context, l log) (log, error) {
	if l.hosted != nil {
		return hostedLog(l.hosted), l.hosted.Local.Err()
	}
	return r.open(ctx, l.Partition, -1)
}
