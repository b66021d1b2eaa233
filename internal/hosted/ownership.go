package hosted

import (
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

// Everything in this file needs the log's turn.

// idlePasses is how rarely a log that has not grown asks whether it is still ours.
const idlePasses = 20

// checkOwnership asks the bucket at start-up, after a doubtful write, after
// appends, and now and then.
func (l *Log) checkOwnership(ctx context.Context) error {
	defer l.lookOnce()
	end, c := l.Local.Offsets().End, l.claim.Load()
	if l.agreed && c.Lost {
		return nil
	}
	due := !l.agreed || end != l.checkedEnd || time.Since(l.checked)/idlePasses > l.logs.Settings.Config().TaskInterval
	if due && l.agreed {
		if err := l.logs.Tier.Catalog.CheckState(ctx, l.Partition, c.State.Number); errors.Is(err, catalog.ErrConflict) {
			l.agreed = false
		} else if err != nil {
			return err
		}
	}
	if err := l.agree(ctx); err != nil || l.removed() || l.claim.Load().Lost {
		return err
	}
	if due {
		l.checkedEnd, l.checked = end, time.Now()
	}
	return l.change(ctx, func(*catalog.LogState) {})
}

// agree makes the claim match the bucket. The log may turn out to be lost, or
// be removed.
func (l *Log) agree(ctx context.Context) error {
	c := *l.claim.Load()
	if l.agreed || c.damage != nil {
		return c.damage
	}
	owning := c.State != nil && !c.Lost
	state, err := l.logs.Tier.Catalog.ReadState(ctx, l.Partition)
	switch {
	case errkind.DataLoss.Has(err) && owning && l.logs.Tier.Catalog.CheckState(ctx, l.Partition, c.State.Number) == nil:
		// The damaged state is our own, of which the claim has a copy.
		return l.write(ctx, *c.State)
	case err != nil:
		return err
	case state.HasDeleted(l.Partition.TopicID):
		return l.obeyDelete(ctx, state)
	case !state.Live() && !c.Lost:
		return l.publish(ctx, false)
	case state.Live() && (state.WriteID == c.Proposed || c.State != nil && state.WriteID == c.State.WriteID):
		return l.accept(state)
	case owning && slices.Contains(c.Elsewhere, state.WriteID):
		return l.returnTo(ctx, state)
	case owning && state.TopicID == c.State.TopicID && state.Number < c.State.Number && slices.Equal(state.Epochs, c.State.Epochs):
		// The store has lost our latest states, and nobody has written since. It may
		// have lost segments too, so those that are still here are shipped again.
		next := *c.State
		next.HighestTieredOffset = min(next.HighestTieredOffset, max(state.HighestTieredOffset, l.Local.Segments()[0].BaseOffset-1))
		return l.write(ctx, next)
	case c.State == nil && l.isEmpty():
		// Its creation or adoption lost a race, or was cut short.
		return l.logs.remove(l.Partition.Name())
	}
	if !c.Lost {
		l.logs.Log.Error("a hosted log has another writer", "partition", l.Partition.String(), "owner", state.Owner)
	}
	c.Lost = true
	l.claim.Store(&c) // in force even if the disk is full
	err = l.saveClaim(c)
	l.agreed = err == nil
	return err
}

// obeyDelete destroys records only if it was this directory that asked for it.
// Any other may be a backup that someone has just put here. Nor does it destroy
// what was appended after a request that seemed to have failed.
func (l *Log) obeyDelete(ctx context.Context, state *catalog.LogState) error {
	if c := l.claim.Load(); (state.WriteID != c.Proposed || l.Local.Offsets().End > c.DeleteEnd) && !l.isEmpty() {
		if c.State == nil {
			return errkind.Precondition.Errorf("%q has the topic id of a log that was deleted, so it is left alone: to host it, give it a new id in partition.metadata", l.Local.Dir())
		}
		if err := l.logs.keepFiles(l.Partition.Name()); err != nil {
			return err
		}
	}
	return l.logs.finishDelete(ctx, l.Partition)
}

// returnTo goes on from our own state in a store that was left for another.
func (l *Log) returnTo(ctx context.Context, state *catalog.LogState) error {
	next, offsets := *state, l.Offsets()
	if c := l.claim.Load(); offsets.Start == c.GivenUp {
		offsets.Start = c.DeletedBefore
	}
	next.StartOffset = max(state.StartOffset, offsets.Start)
	if end := catalog.HostedView(l.Partition, &next).End; offsets.LocalStart > end {
		return errkind.Precondition.Errorf("offsets %d to %d of %s were tiered into another store: set store.url to that one", end, offsets.LocalStart-1, l.Partition)
	}
	if err := l.leaveStore(); err != nil {
		return err
	}
	return l.write(ctx, next)
}

// catchUpWithState keeps a local log that has lost its tail from giving out
// offsets that are tiered or deleted. It runs at start-up, before any append.
func (l *Log) catchUpWithState() error {
	c := l.claim.Load()
	if c.State == nil || c.Lost {
		return nil
	}
	v, end := l.View(), l.Local.Offsets().End
	if end < v.End {
		l.logs.Log.Warn("a local log ends before its records in the store do, and starts again there", "partition", l.Partition.String(), "local_end", end, "offset", v.End)
		if err := l.logs.keepFiles(l.Partition.Name()); err != nil {
			return err
		}
		if err := l.Local.RestartAt(v.End, v.Start); err != nil {
			return err
		}
	} else if end == c.State.HighestTieredOffset+1 && !l.isEmpty() {
		// A tiered segment must not grow.
		if _, err := l.Local.Roll(); err != nil {
			return err
		}
	}
	// Appends in any other epoch than the state's would not be read from the store.
	have, want := historyOf(l.Local), v.History[len(v.History)-1].Epoch
	if have[len(have)-1].Epoch < want {
		return l.Local.StartEpoch(want)
	}
	return nil
}
