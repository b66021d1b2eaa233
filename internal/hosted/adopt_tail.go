package hosted

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"math"
	"slices"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/store"
)

// journalOf is not the shipper's view, even of this sidecar's own journal: the shipper must meet the fence as any owner does.
func (a *adopter) journalOf(id ids.ID) *tail.Reader {
	if a.journals[id] == nil {
		a.journals[id] = tail.Open(id, a.tails).NewReader()
	}
	return a.journals[id]
}

// byJournal calls work for each journal that idOf names, and gives its error to that journal's adoptions.
func (a *adopter) byJournal(open []*adoption, idOf func(*adoption) ids.ID, work func(ids.ID, []*adoption) error) {
	groups := map[ids.ID][]*adoption{}
	for _, one := range open {
		groups[idOf(one)] = append(groups[idOf(one)], one)
	}
	for id, group := range groups {
		if err := work(id, group); err != nil {
			for _, one := range group {
				one.Err, one.again = err, mayBeTrimming(err)
			}
		}
	}
}

// mayBeTrimming reports whether an error could come from a journal that has changed since it was loaded.
func mayBeTrimming(err error) bool {
	return errkind.DataLoss.Has(err) || errors.Is(err, store.ErrNotFound)
}

func refuseDamage(err error) error {
	return errkind.DataLoss.Errorf("%w; `tiercel adopt --skip-damaged` gives up what cannot be read", err)
}

func (a *adopter) fence(ctx context.Context, open []*adoption) {
	a.byJournal(open, func(one *adoption) ids.ID { return one.state.Journal }, func(id ids.ID, group []*adoption) error {
		if id.IsZero() {
			return nil
		}
		if err := a.catalog.ReadyToWrite(ctx); err != nil {
			return err
		}
		journal, logs := a.journalOf(id), []tail.Log{}
		for _, one := range group {
			logs = append(logs, tailOf(one.Partition, one.state))
		}
		if err := journal.CheckKeys(ctx, logs); err != nil {
			return err
		}
		err := journal.Fence(ctx, logs)
		for _, one := range group {
			one.FormerWrite = journal.LastWrite()
		}
		return err
	})
}

// recoverTail stores the tail as segments, and moves one.end past them.
func (a *adopter) recoverTail(ctx context.Context, one *adoption, giveUp bool) error {
	journal := a.journals[one.state.Journal]
	if journal == nil {
		return nil
	}
	segments, damage := journal.Tail(ctx, tailOf(one.Partition, one.state), one.end)
	// Nobody knows whose records a damaged entry has.
	damage = cmp.Or(damage, journal.Damage())
	for i := 0; i < len(segments) && (damage == nil || giveUp && mayBeTrimming(damage)); i++ {
		s := segments[i]
		download := func(w io.Writer) (int64, error) {
			next, err := journal.Copy(ctx, w, s)
			if giveUp && mayBeTrimming(err) {
				damage, segments = err, nil
				return next, nil
			}
			return next, err
		}
		save := func(ctx context.Context) (err error) {
			one.end, err = a.remote.storeRecovered(ctx, one.Partition, one.state.TieredUntil(one.end), download)
			return err
		}
		var err error
		if s.StoredBytes > pieceBytes/4 {
			err = a.large.run(ctx, save)
		} else {
			err = save(ctx)
		}
		if err != nil {
			damage, giveUp = err, false
		}
	}
	switch {
	case !mayBeTrimming(damage):
		return damage
	case giveUp:
		a.Log.Warn("an adoption passes over damage", "partition", one.Partition.String(), "error", damage)
		one.Skipped = damage
		return nil
	}
	one.again = true
	return refuseDamage(damage)
}

// takeGroups brings consumer groups' offsets into this sidecar's journal, before the logs' states point to it.
func (a *adopter) takeGroups(ctx context.Context, open []*adoption, giveUp bool) {
	if a.Groups == nil {
		return
	}
	ownerOf := func(one *adoption) ids.ID { return journalID(one.state.Owner) }
	a.byJournal(open, ownerOf, func(owner ids.ID, group []*adoption) error {
		journal, ends, hadTail := a.journalOf(owner), map[ids.Partition]int64{}, false
		for _, one := range group {
			// A group's offsets bear the id that clients see.
			p := one.Partition
			p.TopicID = cmp.Or(one.state.Identity, one.state.TopicID)
			ends[p], hadTail = one.end, hadTail || !one.state.Journal.IsZero()
		}
		if group[0].state.Journal != owner {
			if err := journal.Load(ctx); err != nil {
				return err
			}
		}
		offsets, err := journal.Groups(ctx)
		if mayBeTrimming(err) && !giveUp {
			return refuseDamage(err)
		} else if err != nil && !mayBeTrimming(err) {
			return err
		}
		for _, one := range group {
			one.Skipped = cmp.Or(one.Skipped, err)
		}
		if hadTail && offsets != nil {
			a.shipper(a.journal) // Offsets that were in the bucket stay there, whatever the default.
		}
		changed, err := a.Groups.Import(offsets, ends, a.wholeOwner)
		if err != nil || !changed && offsets == nil || !a.shipsGroups() {
			return err
		}
		return a.shipGroups(ctx)
	})
}

// sweep removes the former owners' copies of the tails. It is safe to leave them, and gc finds them.
func (a *adopter) sweep(ctx context.Context) {
	for _, id := range slices.SortedFunc(maps.Keys(a.journals), func(x, y ids.ID) int { return slices.Compare(x[:], y[:]) }) {
		if err := a.sweepJournal(ctx, a.journals[id].Journal); err != nil {
			a.Log.Warn("a former owner's tail is left for `tiercel gc`", "journal", id.String(), "error", err)
		}
	}
}

func (a *adopter) sweepJournal(ctx context.Context, journal *tail.Journal) error {
	if len(a.adopted) == 0 || journal.LastWrite().IsZero() {
		return nil
	}
	logs, err := journal.Logs(ctx)
	floors, lookUp := map[tail.Log]int64{}, true
	// Logs are usually adopted in order, so the search for one that is still needed begins at the other end.
	for _, log := range slices.Backward(logs) {
		if a.adopted[log] {
			floors[log] = math.MaxInt64
		} else if lookUp && err == nil {
			floors[log], err = a.floorOf(ctx, log)
			lookUp = floors[log] == math.MaxInt64
		}
	}
	return errors.Join(err, journal.Replace(ctx, floors), journal.Trim(ctx, floors))
}
