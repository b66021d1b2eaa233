// Package fetch reads logs across both tiers, under the fetch limits.
//
// It keeps nothing between calls, and calls may run at once. A frame belongs to
// whoever it is sent to.
package fetch

import (
	"context"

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
}

// log is a partition at one moment. Its view's range is that of both tiers.
type log struct {
	catalog.View
	// hosted is nil for a partition that is only in the bucket.
	hosted *hosted.Log
	// localStart is End if nothing is on the disk.
	localStart int64
}

func hostedLog(l *hosted.Log) log {
	offsets, v := l.Offsets(), l.View()
	v.Start, v.End = offsets.Start, offsets.End
	return log{v, l, offsets.LocalStart}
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
			return log{View: v, localStart: v.End}, err
		}
	}
	v, err := r.Tier.Catalog.View(ctx, p, true)
	return log{View: v, localStart: v.End}, err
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
