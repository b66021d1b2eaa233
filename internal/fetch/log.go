// Package fetch reads logs across both tiers, under the fetch limits.
//
// Between calls it keeps only what it has learnt of transactions, and calls may
// run at once. A frame belongs to whoever it is sent to.
package fetch

import (
	"cmp"
	"context"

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

// openAt is open for a read from an offset, at an isolation level.
func (r *Reader) openAt(ctx context.Context, p ids.Partition, offset int64, readCommitted bool) (log, error) {
	l, err := r.open(ctx, p, offset)
	if err == nil {
		err = l.check(offset)
	}
	if err != nil || !readCommitted {
		return l, err
	}
	err = r.findStable(ctx, &l)
	if err != nil || l.hosted != nil || offset < l.stable || offset == l.End {
		return l, err
	}
	// The marker that the reader waits for may have reached the bucket by now.
	if l, err = r.open(ctx, p, -1); err == nil {
		err = cmp.Or(l.check(offset), r.findStable(ctx, &l))
	}
	return l, err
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
