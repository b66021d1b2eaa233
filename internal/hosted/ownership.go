package hosted

import (
	"context"
	"errors"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

// This file compares a log's claim with the bucket. Callers hold the log's lock.

// idlePasses is how many passes a log that has not grown lets go by between checks.
const idlePasses = 20

// checkOwnership asks the bucket who owns the log: at start-up, and after a write whose outcome is unknown. Unless
// a journal answers for the log, it also asks after appends, and now and then. It stores changed settings.
func (l *Log) checkOwnership(ctx context.Context) error {
	end, c := l.local.Offsets().End, l.claim.Load()
	if l.agreed && c.Lost {
		return nil
	}
	interval := l.logs.Settings.Config().TaskInterval
	due := !l.agreed || end != l.checkedEnd || time.Since(l.checkedAt)/idlePasses > interval
	if c.State != nil && !c.State.Journal.IsZero() {
		due = !l.agreed || l.suspect.Swap(false)
	}
	if due && l.agreed {
		if err := l.logs.catalog.CheckState(ctx, l.Partition, c.State.Number); errors.Is(err, catalog.ErrConflict) {
			l.agreed = false
		} else if err != nil {
			l.suspect.Store(true)
			return err
		}
	}
	if err := l.reconcile(ctx); err != nil || l.gone() {
		return err
	}
	if due {
		l.checkedEnd, l.checkedAt = end, time.Now()
	}
	if err := l.change(ctx, func(s logstate.State) logstate.State { return s }); err != nil {
		return err
	}
	return l.join(ctx)
}

// reconcile makes the claim and the bucket agree, unless they are known to. The
// log may turn out to be lost, or be removed.
func (l *Log) reconcile(ctx context.Context) error {
	c := l.claim.Load()
	if l.agreed || c.damage != nil {
		return c.damage
	}
	if c.State != nil && !c.State.Journal.IsZero() {
		if _, err := l.logs.loadedShipper(ctx, c.State.Journal); err != nil {
			return err
		}
	}
	l.agreedAt = l.logs.doubts()
	newest, err := l.logs.catalog.ReadState(ctx, l.Partition)
	if errkind.DataLoss.Has(err) && c.Owning() && l.logs.catalog.CheckState(ctx, l.Partition, c.State.Number) == nil {
		// The damaged state is our own, and the claim has a copy of it.
		defer l.checkedOnce.Store(true)
		return l.write(ctx, *c.State)
	} else if err != nil {
		return err
	}
	defer l.checkedOnce.Store(true)
	if c.State != nil && newest.HasDeleted(l.Partition.TopicID) {
		l.stop() // No append is acknowledged after the snapshot by which the files are judged.
	}
	local := l.snapshot()
	verdict := logstate.Judge(c.Claim, local, newest)
	if verdict != logstate.Accept {
		l.tail.update(func() { l.tail.shipper = nil })
	} else if outrun, err := l.outrun(ctx, newest); err != nil {
		return err
	} else if outrun {
		verdict = logstate.Lose
	}
	switch verdict {
	case logstate.Accept:
		// A late write of ours may have filled a number that another owner had used and pruned
		// since the listing. So a proposal counts only if a later listing has nothing newer.
		if c.State == nil || newest.WriteID != c.State.WriteID {
			if err := l.logs.catalog.CheckState(ctx, l.Partition, newest.Number); err != nil {
				return errkind.Unavailable.Errorf("%s: %w", l.Partition, err)
			}
		}
		return l.accept(newest)
	case logstate.Publish:
		return l.publish(ctx, false)
	case logstate.Rewrite:
		return l.write(ctx, logstate.Rewritten(c.Claim, local, newest))
	case logstate.Return:
		return l.returnToStore(ctx, logstate.Returned(c.Claim, newest))
	case logstate.Discard:
		return l.logs.remove(l.Partition.Name())
	case logstate.SetAside:
		if err := l.logs.disk.keepFiles(l.local.Partition()); err != nil {
			return err
		}
		return l.finishDelete(ctx)
	case logstate.Erase:
		return l.finishDelete(ctx)
	case logstate.LeaveAlone:
		return errkind.Precondition.Errorf("%q has the topic id of a log that was deleted, so it is left alone: "+
			"to host it, give it a new id in partition.metadata", l.local.Dir())
	}
	return l.lose(newest)
}

func (l *Log) lose(newest *logstate.State) error {
	c := *l.claim.Load()
	if !c.Lost {
		l.logs.Log.Error("a hosted log has another writer", "partition", l.Partition.String(), "owner", newest.Owner)
	}
	c.Lost = true
	l.claim.Store(&c) // in force even if the disk is full
	l.tail.update(func() {})
	err := l.saveClaim(c.Claim)
	l.agreed = err == nil
	return err
}

func (l *Log) lostError() error {
	return errkind.Precondition.Errorf("another writer has taken over %s; its records here that the store lacks "+
		"stay in %q, and `tiercel adopt` takes it back", l.Partition, l.local.Dir())
}

// publish writes the first state of a log that the store does not have. If older
// records are not on the disk, it goes on only when told to give them up.
func (l *Log) publish(ctx context.Context, giveUpMissing bool) error {
	offsets := l.Offsets()
	missing := offsets.LocalStart > offsets.Start
	if missing && !giveUpMissing {
		return errkind.Precondition.Errorf("the store has no state of %s, whose offsets %d to %d were tiered: "+
			"check store.url, or give them up with `tiercel adopt`", l.Partition, offsets.Start, offsets.LocalStart-1)
	}
	before, _, err := l.logs.remote.Survey(ctx, l.Partition.Name())
	if err != nil {
		return err
	}
	if before.Live() {
		return errkind.Unavailable.Errorf("%s: %w", l.Partition, catalog.ErrConflict)
	}
	c := l.claim.Load().LeavingStore()
	if missing {
		c.GivenUp = offsets.LocalStart
	}
	if err := l.saveClaim(c); err != nil {
		return err
	}
	return l.write(ctx, logstate.First(before, l.snapshot()))
}

// returnToStore goes on from our own state in a store that was left for another.
func (l *Log) returnToStore(ctx context.Context, next logstate.State) error {
	if localStart := l.Offsets().LocalStart; localStart > next.End() {
		return errkind.Precondition.Errorf("offsets %d to %d of %s were tiered into another store: "+
			"set store.url to that one", next.End(), localStart-1, l.Partition)
	}
	if err := l.saveClaim(l.claim.Load().LeavingStore()); err != nil {
		return err
	}
	return l.write(ctx, next)
}
