package hosted

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/localog"
)

// An adoption fences the former owner's journal, stores the log's tail as ordinary segments, and takes over its
// groups' offsets. Only then does it write the state. So it can be repeated from any point, by any sidecar.

// adoptAttempts is how often an adoption starts again because a former owner that still runs has moved on.
const adoptAttempts = 4

// errRaced means that a state was not written, because another sidecar wrote that number first.
var errRaced = errors.New("another sidecar has just changed the state")

// AdoptOptions are the choices of an adoption.
type AdoptOptions struct {
	// SkipDamaged goes on from the last record before any damage in a tail. Otherwise damage is an error.
	SkipDamaged bool
}

// Adoption is the outcome for one log.
type Adoption struct {
	Partition ids.Partition
	localog.Offsets
	// FormerOwner is empty if this sidecar was the owner already.
	FormerOwner string
	// RecoveredFrom is where the tiered records ended. Those from there to RecoveredUntil were brought back.
	RecoveredFrom, RecoveredUntil int64
	// FormerWrite is when the former owner last wrote its journal, if it has one.
	FormerWrite time.Time
	// Skipped is the damage that SkipDamaged has passed over.
	Skipped error
	Err     error
}

// adoption is an Adoption in progress.
type adoption struct {
	Adoption
	// state is the former owner's, and the bucket has the log's records up to end.
	state *logstate.State
	end   int64
	// log is set once the adoption has succeeded.
	log *Log
	// again is true if Err may go away with another attempt.
	again bool
}

// adopter has what the adoptions of one call share.
type adopter struct {
	*Logs
	AdoptOptions
	// wholeOwner is true if all of a former owner's offsets are wanted, also those for topics that it did not host.
	wholeOwner bool
	journals   map[ids.ID]*tail.Reader
	// adopted has the logs that are no longer the former owners'.
	adopted map[tail.Log]bool
	// large has a slot for each large tail that may be downloaded at once.
	large pool
}

func (ls *Logs) newAdopter(options AdoptOptions) *adopter {
	return &adopter{
		Logs: ls, AdoptOptions: options, journals: map[ids.ID]*tail.Reader{}, adopted: map[tail.Log]bool{},
		large: make(pool, parallelPieces),
	}
}

// Adopt makes this sidecar the writer of a hosted log, from the last record that
// the bucket has. Adopting a log that it owns changes nothing.
func (ls *Logs) Adopt(ctx context.Context, p ids.Partition, options AdoptOptions) (Adoption, error) {
	if err := ls.catalog.Writable(); err != nil {
		return Adoption{}, err
	}
	a := ls.newAdopter(options)
	done, err := a.adoptTogether(ctx, []ids.Partition{p})
	if err != nil {
		return Adoption{}, err
	}
	a.sweep(ctx)
	return done[0], done[0].Err
}

// adoptTogether adopts logs, which are in order, behind one fence.
func (a *adopter) adoptTogether(ctx context.Context, logs []ids.Partition) (done []Adoption, _ error) {
	// A topic has one adoption at a time, since each may change its settings.
	var topics, names []ids.Partition
	var all []*adoption
	for _, p := range logs {
		topics, names = append(topics, ids.Partition{Topic: p.Topic, Number: topicLock}), append(names, p.Name())
		all = append(all, &adoption{Adoption: Adoption{Partition: p}, again: true})
	}
	for _, name := range slices.Concat(slices.Compact(topics), names) {
		unlock, err := a.lock(ctx, name)
		if err != nil {
			return nil, err
		}
		defer unlock()
	}
	for attempt := range adoptAttempts {
		a.attempt(ctx, slices.DeleteFunc(slices.Clone(all), func(one *adoption) bool { return !one.again }), attempt)
	}
	for _, one := range all {
		if one.Err == nil {
			one.Partition, one.Offsets = one.log.Partition, one.log.Offsets()
			one.log.tiering.Kick()
			one.log.watching.Kick()
		}
		done = append(done, one.Adoption)
	}
	return done, nil
}

func (a *adopter) attempt(ctx context.Context, open []*adoption, attempt int) {
	settle := func() {
		open = slices.DeleteFunc(open, func(one *adoption) bool { return one.Err != nil || one.log != nil })
	}
	inParallel := func(step func(*adoption) error) {
		_ = a.tails.InParallel(len(open), func(i int) error {
			open[i].Err = errkind.Internal.Errorf("the adoption has panicked")
			open[i].Err = step(open[i])
			return nil
		})
		settle()
	}
	inParallel(func(one *adoption) error { return a.examine(ctx, one) })
	// Whatever can refuse an adoption comes before the fence, which cannot be undone.
	for _, one := range open {
		one.Err = a.takeSettings(one.Partition, one.state)
	}
	settle()
	a.fence(ctx, open)
	settle()
	// What looks like damage at first may be the work of a former owner that is still trimming.
	giveUp := a.SkipDamaged && attempt >= adoptAttempts/2
	inParallel(func(one *adoption) error { return a.recoverTail(ctx, one, giveUp) })
	a.takeGroups(ctx, open, giveUp)
	settle()
	taking := slices.Clone(open)
	inParallel(func(one *adoption) (err error) {
		one.log, err = a.takeOver(ctx, one.Partition, one.state, one.end)
		one.again = errors.Is(err, errRaced)
		return err
	})
	for _, one := range taking {
		if one.Err == nil {
			one.FormerOwner, one.RecoveredUntil = one.state.Owner, one.end
			a.adopted[tailOf(one.Partition, one.state)] = true
		}
	}
}

// examine reads the state. It sets one.log if this sidecar is the owner already.
func (a *adopter) examine(ctx context.Context, one *adoption) error {
	p, before := one.Partition, one.state
	one.again = false
	if err := a.checkNotDeleting(p.Topic); err != nil {
		return err
	}
	state, end, err := a.remote.Survey(ctx, p.Name())
	switch {
	case err != nil:
		return err
	case state.Live() && !p.TopicID.IsZero() && p.TopicID != state.TopicID:
		return wrongTopicID(p, state.TopicID)
	case before != nil && (!state.Live() || tailOf(p, state) != tailOf(p, before)):
		return errkind.Precondition.Errorf("another sidecar has just become the owner of %s, or deleted it", p)
	}
	if l := a.find(p.Name()); l != nil && l.local.Err() == nil && l.claim.Load().damage == nil {
		if err := l.confirm(ctx, state); err != nil || !l.gone() {
			one.log = l
			return err
		}
	}
	if !state.Live() {
		return errkind.NotFound.Errorf("the store has no hosted log %s", p)
	}
	if before == nil {
		one.RecoveredFrom = state.End()
	}
	one.state, one.end = state, end
	return nil
}

// confirm finds out whether a local log is the one in the bucket. The caller holds the log's lock.
func (l *Log) confirm(ctx context.Context, state *logstate.State) error {
	l.agreed = false
	if !state.Live() && !state.HasDeleted(l.Partition.TopicID) {
		return l.resolveConflict(ctx, l.publish(ctx, true))
	}
	// An adoption elsewhere may have been cut short after its fence.
	if c := l.claim.Load(); c.Owning() && !c.State.Journal.IsZero() {
		s := l.logs.shipper(c.State.Journal)
		if err := s.withLock(ctx, func() error { return s.Refresh(ctx) }); err != nil {
			return err
		}
	}
	return l.reconcile(ctx)
}

func (ls *Logs) takeSettings(p ids.Partition, state *logstate.State) error {
	if err := ls.checkRetention(p, state); err != nil {
		return err
	}
	return ls.importSettings(p, state, ls.hostsOthers(p, true))
}

// takeOver replaces any local log by an empty one that begins at end, and then
// writes the state that makes it the owner.
func (ls *Logs) takeOver(ctx context.Context, p ids.Partition, state *logstate.State, end int64) (*Log, error) {
	snapshot, err := ls.remote.producersAt(ctx, p, state.TieredUntil(end))
	// Another log that is adopted with this one may have changed the topic's settings.
	if err := cmp.Or(err, ls.checkRetention(p, state)); err != nil {
		return nil, err
	}
	if err := ls.disk.keepFiles(localName(p)); err != nil {
		return nil, err
	}
	if err := ls.remove(p.Name()); err != nil {
		return nil, err
	}
	origin := localog.Origin{TopicID: state.TopicID, FirstOffset: end, StartOffset: state.StartOffset}
	l, err := ls.createLocal(p, origin)
	if err != nil {
		return nil, err
	}
	next := state.AdoptedAt(end)
	err = l.local.StartEpoch(next.Epoch())
	if err == nil && snapshot != nil {
		err = l.producers.Inherit(snapshot)
	}
	if err != nil {
		return nil, errors.Join(err, ls.remove(p.Name()))
	}
	if err := l.resolveConflict(ctx, l.write(ctx, next)); err != nil {
		return nil, err
	}
	ls.Log.Info("hosted log adopted", "partition", p.String(), "former_owner", state.Owner, "log_end_offset", end)
	return l, nil
}
