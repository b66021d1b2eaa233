package tier

import (
	"context"
	"errors"
	"time"

	"github.com/tiercel/tiercel/localog"
)

const (
	firstRetryDelay = time.Second
	// stepTimeout keeps a silent sidecar from stopping the passes unnoticed. A copy has no timeout, since a segment
	// may have any size.
	stepTimeout = 5 * time.Minute
)

// run makes a pass whenever a segment is committed, and at each interval.
func (l *Log) run() {
	for retryDelay := firstRetryDelay; ; {
		committed, delay := l.local.NextCommit(), l.options.Interval
		err := l.Maintain(l.open)
		if l.open.Err() != nil || l.local.Err() != nil {
			return
		}
		if err == nil {
			retryDelay = firstRetryDelay
		} else {
			// New segments do not hurry a retry.
			committed, delay = nil, min(retryDelay, delay)
			retryDelay = 2 * delay
			l.options.Logger.Warn("tiering failed, and will be tried again", "error", err, "retry_in", delay)
		}
		select {
		case <-committed:
		case <-l.kicks:
		case <-time.After(delay):
		case <-l.open.Done():
			return
		}
	}
}

func (l *Log) kick() {
	select {
	case l.kicks <- struct{}{}:
	default:
	}
}

// Maintain makes one pass now, as the background does: it seals a segment that has
// been open for segment.ms, applies retention, and on a leader copies the committed
// segments. So when it returns nil on a replica that led throughout, every segment
// that was committed before the call has been copied.
func (l *Log) Maintain(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.open, cancel)()
	if err := l.passLock.Acquire(ctx, 1); err != nil {
		return err
	}
	defer l.passLock.Release(1)
	if l.open.Err() != nil {
		return localog.ErrClosed
	}
	err := l.pass(ctx)
	if ctx.Err() == nil {
		l.mu.Lock()
		l.err = err
		l.mu.Unlock()
	}
	return err
}

// pass goes on after a step has failed, because the others may free the disk.
func (l *Log) pass(ctx context.Context) error {
	if err := l.local.Err(); err != nil {
		return err
	}
	_, rollErr := l.local.RollIfDue()
	if err := step(ctx, l.restoreEpochs); err != nil {
		return errors.Join(rollErr, err)
	}
	return errors.Join(rollErr, step(ctx, l.expire), step(ctx, l.deleteRemote), l.copyCommitted(ctx), l.release(ctx))
}

func step(ctx context.Context, work func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	return work(ctx)
}
