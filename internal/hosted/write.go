package hosted

import (
	"context"
	"errors"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

// This file writes a log's state. Except for lockAndChange, callers hold the log's lock.

// writeAttempts is how often a write is tried after conflicts. A conflict is often
// with our own write, which was retried after its reply was lost.
const writeAttempts = 3

// edit returns a changed copy of a state.
type edit func(logstate.State) logstate.State

func (l *Log) lockAndChange(ctx context.Context, edit edit) error {
	return l.withLock(ctx, func(ctx context.Context) error { return l.change(ctx, edit) })
}

// change writes the edited state with today's settings, unless that changes nothing.
func (l *Log) change(ctx context.Context, edit edit) (err error) {
	for range writeAttempts {
		if err := l.reconcile(ctx); err != nil {
			return err
		}
		if l.removed() {
			return localog.ErrClosed
		} else if l.claim.Load().Lost {
			return l.lostError()
		}
		next := edit(*l.state())
		if l.withSettings(next).Equal(*l.state()) {
			return nil
		}
		if err = l.write(ctx, next); !errors.Is(err, catalog.ErrConflict) {
			break
		}
	}
	return err
}

func (l *Log) withSettings(s logstate.State) logstate.State {
	settings := l.settings()
	s = s.WithSettings(l.logs.Settings.Overrides(l.Partition.Topic))
	s.Owner, s.Retention, s.RemoteAck = l.logs.SidecarID, retentionOf(settings), waitsForBucket(settings)
	if s.Journal.IsZero() && (tailInterval(settings) >= 0 || settings.RemoteStorageEnable && l.tail.asked.Load()) {
		s.Journal = l.logs.journal
	}
	return s
}

// write adds next to the series, after the state whose number it bears. The claim
// names the write first, so that it is recognized whenever it lands.
func (l *Log) write(ctx context.Context, next logstate.State) error {
	c := l.claim.Load()
	if err := l.recoverSettings(c.State); err != nil {
		return err
	}
	next = l.withSettings(next)
	next.Number, next.WriteID = next.Number+1, c.Proposed
	if c.Proposed.IsZero() || !next.Equal(l.proposal) {
		next.WriteID = ids.NewID()
		if err := l.saveClaim(c.Proposing(next.WriteID)); err != nil {
			return err
		}
	}
	l.proposal, l.agreed, l.agreedAt = next, false, l.logs.doubts()
	if err := l.logs.catalog.WriteState(ctx, l.Partition, &next); errors.Is(err, catalog.ErrConflict) {
		return errkind.Unavailable.Errorf("%s: %w", l.Partition, err)
	} else if err != nil {
		return err
	}
	if !next.Live() {
		return l.finishDelete(ctx)
	}
	return l.accept(&next)
}

// accept takes a state of our own writing as the newest.
func (l *Log) accept(state *logstate.State) error {
	if err := l.recoverSettings(state); err != nil {
		return err
	}
	if c := l.claim.Load(); !c.Owning() || c.State.WriteID != state.WriteID {
		if err := l.saveClaim(c.Accepting(state)); err != nil {
			return err
		}
	}
	if err := l.local.AdvanceStartOffset(state.StartOffset); err != nil {
		return err
	}
	l.agreed = true
	t := &l.tail
	t.update(func() {
		if t.stored = max(t.stored, state.End()); t.stored >= l.local.Offsets().End {
			t.failure = nil
		}
	})
	if s := l.joined(); s != nil {
		s.schedule(l)
	}
	return nil
}

// resolveConflict takes the outcome of a log's first write. After a conflict, it
// finds out whether the state that was in the way is ours.
func (l *Log) resolveConflict(ctx context.Context, err error) error {
	if !errors.Is(err, catalog.ErrConflict) {
		return err
	}
	if err := l.reconcile(ctx); err != nil {
		return err
	}
	if l.gone() {
		return errkind.Precondition.Errorf("%w of %s", errRaced, l.Partition)
	}
	return nil
}
