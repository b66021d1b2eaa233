package hosted

import (
	"context"
	"errors"
)

// pass is a log's background work. It goes on to each step even if the one before
// failed, so that retention can get a log past a segment that cannot be copied.
func (l *Log) pass(running context.Context) error {
	ctx, cancel := context.WithCancel(l.stopped)
	defer cancel()
	defer context.AfterFunc(running, cancel)()
	if l.removed() || l.logs.catalog.ReadOnly() {
		return nil
	}
	// An adoption may hold a lost log's lock for long, and waiting for it would take a slot from other logs.
	if l.claim.Load().Lost && l.checkedOnce.Load() {
		return l.withLock(ctx, l.checkOwnership)
	}
	return l.logs.slots.passes.run(ctx, func(ctx context.Context) error {
		if err := l.withLock(ctx, l.checkOwnership); err != nil || l.gone() {
			return err
		}
		if err := l.logs.remote.EnsureIndexed(ctx, l.Partition); err != nil {
			return err
		}
		return errors.Join(l.expire(ctx), l.ship(ctx), l.release(ctx), l.trim(ctx), l.learnIdentity(ctx))
	})
}

// watch is the background work that must not wait for a long copy.
func (l *Log) watch(ctx context.Context) error {
	if l.producers != nil {
		l.producers.Expire()
	}
	if !l.claim.Load().Owning() || l.offline() || l.logs.catalog.ReadOnly() {
		return nil
	}
	return l.logs.slots.checks.run(ctx, func(ctx context.Context) error {
		_, err := l.local.RollIfDue()
		return errors.Join(err, l.withLock(ctx, l.checkOwnership), l.withLock(ctx, l.saveVisible))
	})
}

// report logs a failure once, not at each retry.
func (l *Log) report(err error) {
	if l.removed() {
		return
	}
	old := l.failure.Swap(&err)
	if failing := old != nil && *old != nil; err != nil && (!failing || (*old).Error() != err.Error()) {
		l.logs.Log.Warn("tiering failed, and will be retried", "partition", l.Partition.String(), "error", err)
	} else if err == nil && failing {
		l.logs.Log.Info("tiering works again", "partition", l.Partition.String())
	}
}
