// Package fetch reads logs across both tiers, under the fetch limits.
//
// Between calls it keeps only what it has learnt of transactions, and calls may
// run at once. A frame belongs to whoever it is sent to.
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

	work        *background.Group
	runs        cache.Memo[runKey, run]
	stabilities *lru.Cache[ids.Partition, *stability]
	logLocks    background.Locks[ids.Partition]
}

// New returns a reader that must be closed.
func New(logs *hosted.Logs, tier *remote.Tier, budget *limit.Budget) *Reader {
	r := &Reader{Logs: logs, Tier: tier, Budget: budget, work: background.NewGroup()}
	r.runs = cache.NewMemo[runKey](r.work, summaryCacheBytes, run.weight)
	r.stabilities, _ = lru.New[ids.Partition, *stability](rememberedLogs) // fails only for a size below 1
	return r
}

// Close ends the scans for transactions that are running.
func (r *Reader) Close() error {
	r.work.Stop()
	return nil
}

// log is a partition at one moment. Its view's range is that of both tiers.
type log struct {
	catalog.View
	// hosted is nil for a partition that is only in the bucket.
	hosted *hosted.Log
	// localStart is End if nothing is on the disk.
	localStart int64
	// stable follows the last offset that may be read. It is End, except under read_committed.
	stable int64
	// settledBy is an offset by which every transaction below stable has its marker.
	settledBy int64
}

func remoteLog(v catalog.View) log { return log{View: v, localStart: v.End, stable: v.End} }

func hostedLog(l *hosted.Log) log {
	offsets, v := l.Offsets(), l.View()
	v.Start, v.End = offsets.Start, offsets.End
	return log{View: v, hosted: l, localStart: offsets.LocalStart, stable: v.End}
}

// open looks in the bucket again before it says that offset is not in the log.
func (r *Reader) open(ctx context.Context, p ids.Partition, offset int64) (log, error) {
	if l, err := r.Logs.Hosted(p); err != nil {
		return log{}, err
	} else if l != nil {
		return hostedLog(l), nil
	}
	if offset >= 0 {
		if v, err := r.Tier.Catalog.View(ctx, p, false); err != nil || v.Start <= offset && offset < v.End {
			return remoteLog(v), err
		}
	}
	v, err := r.Tier.Catalog.View(ctx, p, true)
	return remoteLog(v), err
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
	// The marker that the reader needs may have reached the bucket by now.
	if l, err = f.open(ctx, p, -1); err == nil {
		err = f.prepare(ctx, &l, offset)
	}
	return l, err
}

// follow reports whether a reader has reached the end of what is known, or knows no such partition.
func (f *fetch) follow(ctx context.Context, p ids.Partition, offset int64) (_ log, atEnd bool, _ error) {
	// The first read of a partition takes the usual way, which can do without a store that is down.
	if !f.Tier.Catalog.WasListed(p) {
		return log{}, false, nil
	}
	if v, ok := f.Tier.Catalog.Listed(p); ok && offset != v.End {
		l := remoteLog(v)
		if !f.ReadCommitted || f.prepare(ctx, &l, offset) != nil || offset < l.stable {
			return log{}, false, nil
		}
	}
	v, err := f.Tier.Catalog.Follow(ctx, p)
	l := remoteLog(v)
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
	if offset < l.Start || offset > l.End {
		return errkind.OutOfRange.Errorf("offset %d is outside the range of %s, which is %d to %d", offset, l.Partition, l.Start, l.End)
	}
	return nil
}

// reopen returns the log as it is now, to explain a read that found something gone.
func (r *Reader) reopen(ctx context.Context, l log) (log, error) {
	if l.hosted != nil {
		return hostedLog(l.hosted), l.hosted.Local.Err()
	}
	return r.open(ctx, l.Partition, -1)
}
