package hosted

import (
	"context"
	"errors"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// DeleteRecords moves a log's start offset, and returns where it is then.
func (ls *Logs) DeleteRecords(ctx context.Context, p ids.Partition, before int64) (int64, error) {
	l, err := ls.owned(ctx, p)
	if err != nil {
		return 0, err
	}
	if offsets := l.Offsets(); before < 0 || before > offsets.End {
		return 0, errkind.OutOfRange.Errorf("before_offset %d is outside the range of %s, which is %d to %d",
			before, p, offsets.Start, offsets.End)
	}
	defer l.tiering.Kick()
	if err := l.advanceStart(ctx, before); err != nil {
		return 0, err
	}
	if before > l.claim.Load().GivenUp {
		return l.state().StartOffset, nil
	}
	// The start offset has not moved, and another store may still have these records.
	return l.state().StartOffset, l.withLock(ctx, func(context.Context) error {
		c := l.claim.Load().Claim
		if before <= c.DeletedBefore {
			return nil
		}
		c.DeletedBefore = before
		return l.saveClaim(c)
	})
}

// Delete deletes a hosted log from both tiers, if there is one.
func (ls *Logs) Delete(ctx context.Context, p ids.Partition) error {
	if err := ls.catalog.Writable(); err != nil {
		return err
	}
	unlock, err := ls.lock(ctx, p.Name())
	if err != nil {
		return err
	}
	defer unlock()
	l, err := ls.open(p)
	if err != nil {
		return errkind.Precondition.Errorf("`tiercel adopt` must first replace the local log: %w", err)
	}
	if l != nil && l.isNamed(p) {
		// The local log may also be removed because it never was the one in the store.
		if err := l.delete(ctx); !errors.Is(err, localog.ErrClosed) || ls.find(p.Name()) != nil {
			return err
		}
	}
	state, _, err := ls.remote.Survey(ctx, p.Name())
	if state.Live() && (p.TopicID.IsZero() || p.TopicID == state.TopicID) {
		return errkind.Precondition.Errorf("%s is not hosted by this sidecar: delete it there, or adopt it first", p)
	}
	return err
}

// delete writes the state that ends the log. The caller holds the log's lock.
func (l *Log) delete(ctx context.Context) error {
	c := *l.claim.Load()
	end := l.local.Offsets().End
	// Unless they are synced, a power loss could give the offsets before DeleteEnd to later appends.
	synced := l.local.Sync() == nil
	if synced && c.damage == nil && end != c.DeleteEnd {
		c.DeleteEnd = end
		if err := l.saveClaim(c.Claim); err != nil {
			return err
		}
	}
	// The other writer of a lost log may have deleted it since.
	l.agreed = l.agreed && !c.Lost
	return l.change(ctx, logstate.State.AsDeleted)
}

// finishDelete follows a state that says that the log is deleted. The local log
// goes last, because while it is there a restart comes here again.
func (l *Log) finishDelete(ctx context.Context) error {
	ctx, ls, p := context.WithoutCancel(ctx), l.logs, l.Partition
	l.stop()
	if err := ls.remote.DeletePartition(ctx, p, true); err != nil {
		return err
	}
	ls.Log.Info("hosted log deleted", "partition", p.String())
	if err := ls.endTopic(ctx, p.Topic, ids.ID{}); err != nil {
		ls.Log.Warn("the topic's record is left as it is, so a new topic of this name keeps its identity",
			"topic", p.Topic, "error", err)
	}
	if err := ls.forgetSettings(p); err != nil {
		return err
	}
	return ls.remove(p.Name())
}
