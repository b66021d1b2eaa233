package hosted

import (
	"context"
	"errors"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// Adopt makes this sidecar the writer of a hosted log, from its last tiered
// offset on. Adopting a log that it owns changes nothing.
func (ls *Logs) Adopt(ctx context.Context, p ids.Partition) (localog.Offsets, error) {
	if err := ls.catalog.Writable(); err != nil {
		return localog.Offsets{}, err
	}
	// A topic has one adoption at a time, since each may change its settings.
	for _, name := range []ids.Partition{{Topic: p.Topic, Number: topicLock}, p.Name()} {
		unlock, err := ls.lock(ctx, name)
		if err != nil {
			return localog.Offsets{}, err
		}
		defer unlock()
	}
	if err := ls.checkNotDeleting(p.Topic); err != nil {
		return localog.Offsets{}, err
	}
	l, err := ls.adopt(ctx, p)
	if err != nil {
		return localog.Offsets{}, err
	}
	l.tiering.Kick()
	return l.Offsets(), nil
}

func (ls *Logs) adopt(ctx context.Context, p ids.Partition) (*Log, error) {
	state, end, err := ls.remote.Survey(ctx, p.Name())
	if err != nil {
		return nil, err
	}
	if state.Live() && !p.TopicID.IsZero() && p.TopicID != state.TopicID {
		return nil, wrongTopicID(p, state.TopicID)
	}
	if l := ls.find(p.Name()); l != nil && l.local.Err() == nil && l.claim.Load().damage == nil {
		l.agreed = false
		if !state.Live() && !state.HasDeleted(l.Partition.TopicID) {
			return l, l.resolveConflict(ctx, l.publish(ctx, true))
		}
		if err := l.reconcile(ctx); err != nil || !l.gone() {
			return l, err
		}
	}
	if !state.Live() {
		return nil, errkind.NotFound.Errorf("the store has no hosted log %s", p)
	}
	return ls.takeOver(ctx, p, state, end)
}

// takeOver replaces any local log by an empty one that begins at end, and then
// writes the state that makes it the owner.
func (ls *Logs) takeOver(ctx context.Context, p ids.Partition, state *logstate.State, end int64) (*Log, error) {
	if err := ls.checkRetention(p, state); err != nil {
		return nil, err
	}
	if err := ls.importSettings(p, state, ls.hostsOthers(p, true)); err != nil {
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
	if err := l.local.StartEpoch(next.Epoch()); err != nil {
		return nil, errors.Join(err, ls.remove(p.Name()))
	}
	if err := l.resolveConflict(ctx, l.write(ctx, next)); err != nil {
		return nil, err
	}
	ls.Log.Info("hosted log adopted", "partition", p.String(), "former_owner", state.Owner, "log_end_offset", end)
	return l, nil
}
