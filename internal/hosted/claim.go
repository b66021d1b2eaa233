package hosted

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

// ClaimFormat is that of the file that ties a partition directory to its state.
var ClaimFormat = envelope.Format{Name: "hosted log claim", Version: 1, MaxBytes: catalog.StateFormat.MaxBytes + 1024}

const claimFile = "tiercel-claim.json"

// claim is this directory's evidence that it wrote the newest state. Being in
// the directory, it is lost or copied along with the records.
type claim struct {
	// State is the last that is known to be ours, or nil before the first.
	State *catalog.LogState `json:"state,omitempty"`
	// Proposed is the WriteID of a state that may have been written since.
	Proposed ids.ID `json:"proposed,omitzero"`
	// Lost is true once another writer's state has been seen.
	Lost bool `json:"lost,omitempty"`
	// Elsewhere are the last WriteIDs that this directory left in other stores, so
	// that store.url can be changed back.
	Elsewhere []ids.ID `json:"elsewhere,omitempty"`
	// GivenUp is a start offset that was set only because a store lacked the older
	// records. The store that has them keeps those from DeletedBefore on.
	GivenUp       int64 `json:"given_up,omitempty"`
	DeletedBefore int64 `json:"deleted_before,omitempty"`
	// DeleteEnd is where the log ended when it was last asked to be deleted.
	DeleteEnd int64 `json:"delete_end,omitempty"`

	damage error
}

func readClaim(dir string) *claim {
	c, path := new(claim), filepath.Join(dir, claimFile)
	text, err := os.ReadFile(path)
	if err == nil {
		err = ClaimFormat.Decode(path, text, c)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return &claim{damage: err}
	}
	return c
}

func (l *Log) saveClaim(c claim) error {
	text, err := ClaimFormat.Encode(c)
	if err == nil {
		err = durable.WriteFile(filepath.Join(l.Local.Dir(), claimFile), text)
	}
	if err == nil {
		l.claim.Store(&c)
	}
	return err
}

func (l *Log) lost() error {
	return errkind.Precondition.Errorf("another writer has taken over %s; its records here that were never tiered stay in %q, and `tiercel adopt` takes it back",
		l.Partition, l.Local.Dir())
}

// Everything below needs the log's turn.

func (l *Log) isEmpty() bool {
	offsets := l.Local.Offsets()
	return offsets.LocalStart == offsets.End
}

// recoverSettings is for a new data.dir: the altered settings were lost with the old one.
func (l *Log) recoverSettings(state *catalog.LogState) error {
	if state == nil || state.Owner == l.logs.SidecarID {
		return nil
	}
	// A damaged log beside this one had the same settings.
	return l.logs.importSettings(l.Partition, state, l.logs.hostsOthers(l.Partition, false))
}

// accept takes a state of our own writing as the newest.
func (l *Log) accept(state *catalog.LogState) error {
	if err := l.recoverSettings(state); err != nil {
		return err
	}
	// A proposal that has not shown up yet still may.
	old := l.claim.Load()
	next := *old
	next.State, next.Lost = state, false
	if old.Proposed == state.WriteID {
		next.Proposed = ids.ID{}
	}
	if old.State == nil || old.State.WriteID != state.WriteID || old.Lost {
		if err := l.saveClaim(next); err != nil {
			return err
		}
	}
	if err := l.Local.AdvanceStartOffset(state.StartOffset); err != nil {
		return err
	}
	l.agreed = true
	return nil
}

// publish writes the first state of a log that the store does not know: a new
// one, a restored one, or one from another store. If older records are not here,
// it goes on only when told to give them up.
func (l *Log) publish(ctx context.Context, giveUpMissing bool) error {
	offsets := l.Offsets()
	if offsets.LocalStart > offsets.Start && !giveUpMissing {
		return errkind.Precondition.Errorf("the store has no state of %s, whose offsets %d to %d were tiered: check store.url, or give them up with `tiercel adopt`",
			l.Partition, offsets.Start, offsets.LocalStart-1)
	}
	before, _, err := l.logs.Tier.Catalog.Survey(ctx, l.Partition.Name())
	if err != nil {
		return err
	}
	if before.Live() {
		return errkind.Unavailable.Errorf("%s: %w", l.Partition, catalog.ErrConflict)
	}
	if err := l.leaveStore(); err != nil {
		return err
	}
	if c := *l.claim.Load(); offsets.LocalStart > offsets.Start {
		c.GivenUp = offsets.LocalStart
		if err := l.saveClaim(c); err != nil {
			return err
		}
	}
	return l.writeFirst(ctx, before)
}

const rememberedStores = 8

func (l *Log) leaveStore() error {
	c := *l.claim.Load()
	if c.State == nil || slices.Contains(c.Elsewhere, c.State.WriteID) {
		return nil
	}
	c.Elsewhere = slices.Concat(c.Elsewhere[max(len(c.Elsewhere)-2*rememberedStores, 0):], []ids.ID{c.State.WriteID})
	if !c.Proposed.IsZero() {
		c.Elsewhere, c.Proposed = append(c.Elsewhere, c.Proposed), ids.ID{}
	}
	return l.saveClaim(c)
}

func (l *Log) writeFirst(ctx context.Context, before *catalog.LogState) error {
	start := l.Local.Offsets().LocalStart
	first := catalog.LogState{TopicID: l.Partition.TopicID, StartOffset: start, HighestTieredOffset: start - 1, Epochs: historyOf(l.Local)}
	if before != nil {
		first.Number, first.Deleted = before.Number, before.Deleted
	}
	return l.write(ctx, first)
}

// historyOf covers every offset, also those before the first epoch known.
func historyOf(local *localog.Log) ids.History {
	var history ids.History
	for _, e := range local.Epochs() {
		history = append(history, ids.EpochStart(e))
	}
	if len(history) == 0 {
		return ids.History{{}}
	}
	if history[0].Epoch > 0 && history[0].Offset > local.Offsets().LocalStart {
		return append(ids.History{{}}, history...)
	}
	history[0].Offset = 0
	return history
}

// write adds next to the series, after the state whose number it bears.
func (l *Log) write(ctx context.Context, next catalog.LogState) error {
	c := *l.claim.Load()
	if err := l.recoverSettings(c.State); err != nil {
		return err
	}
	// One WriteID stands for all tries at one number, since any may land late.
	if c.Proposed.IsZero() {
		c.Proposed = ids.NewID()
		if err := l.saveClaim(c); err != nil {
			return err
		}
	}
	next.Number++
	next.WriteID, next.Owner, next.Overrides = c.Proposed, l.logs.SidecarID, l.logs.Settings.Overrides(l.Partition.Topic)
	next.Retention = retentionOf(l.logs.Settings.Topic(l.Partition.Topic))
	l.agreed = false
	if err := l.logs.Tier.Catalog.WriteState(ctx, l.Partition, &next); errors.Is(err, catalog.ErrConflict) {
		return errkind.Unavailable.Errorf("%s: %w", l.Partition, err)
	} else if err != nil {
		return err
	}
	if !next.Live() {
		return l.logs.finishDelete(ctx, l.Partition)
	}
	return l.accept(&next)
}

// change writes the state as edit leaves it, with today's overrides, unless that
// changes nothing. edit must not change slices in place.
func (l *Log) change(ctx context.Context, edit func(*catalog.LogState)) (err error) {
	// A conflict is often our own write, retried after its reply was lost.
	for range 3 {
		if err := l.agree(ctx); err != nil {
			return err
		}
		c := l.claim.Load()
		if l.removed() {
			return localog.ErrClosed
		} else if c.Lost {
			return l.lost()
		}
		now, next := c.State, *c.State
		edit(&next)
		if next.StartOffset == now.StartOffset && next.HighestTieredOffset == now.HighestTieredOffset && next.Live() &&
			now.Retention == retentionOf(l.logs.Settings.Topic(l.Partition.Topic)) &&
			now.Owner == l.logs.SidecarID && maps.Equal(now.Overrides, l.logs.Settings.Overrides(l.Partition.Topic)) {
			return nil
		}
		if err = l.write(ctx, next); !errors.Is(err, catalog.ErrConflict) {
			break
		}
	}
	return err
}
