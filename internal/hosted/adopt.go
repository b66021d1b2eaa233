package hosted

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// Adopt makes this sidecar the writer of a hosted log, from its last tiered
// offset on. Adopting a log that it owns changes nothing.
func (ls *Logs) Adopt(ctx context.Context, p ids.Partition) (localog.Offsets, error) {
	if err := ls.Tier.Catalog.Writable(); err != nil {
		return localog.Offsets{}, err
	}
	// Adoptions within a topic take turns too, since each may change its settings.
	for _, name := range []ids.Partition{{Topic: p.Topic, Number: -1}, p.Name()} {
		release, err := ls.locks.Lock(ctx, name)
		if err != nil {
			return localog.Offsets{}, err
		}
		defer release()
	}
	l, err := ls.adopt(ctx, p)
	if err != nil {
		return localog.Offsets{}, err
	}
	l.tiering.Kick()
	return l.Offsets(), nil
}

func (ls *Logs) adopt(ctx context.Context, p ids.Partition) (*Log, error) {
	state, view, err := ls.Tier.Catalog.Survey(ctx, p.Name())
	if err != nil {
		return nil, err
	}
	if state.Live() && !p.TopicID.IsZero() && p.TopicID != state.TopicID {
		return nil, errkind.Precondition.Errorf("topic_id is %s, but %s has id %s", p.TopicID, p, state.TopicID)
	}
	if l := ls.find(p.Name()); l != nil && l.Local.Err() == nil && l.claim.Load().damage == nil {
		if l.agreed = false; !state.Live() && !state.HasDeleted(l.Partition.TopicID) {
			return l, l.settleWrite(ctx, l.publish(ctx, true))
		}
		if err := l.agree(ctx); err != nil || !l.removed() && !l.claim.Load().Lost {
			return l, err
		}
	}
	if !state.Live() {
		return nil, errkind.NotFound.Errorf("the store has no hosted log %s", p)
	}
	if err := ls.checkRetention(p, state); err != nil {
		return nil, err
	}
	if err := ls.importSettings(p, state, ls.hostsOthers(p, true)); err != nil {
		return nil, err
	}
	if err := ls.keepFiles(p.Name()); err != nil {
		return nil, err
	}
	if err := ls.remove(p.Name()); err != nil {
		return nil, err
	}
	l, err := ls.createLocal(p, localog.Origin{TopicID: state.TopicID, FirstOffset: view.End, StartOffset: view.Start})
	if err != nil {
		return nil, err
	}
	next := *state
	epoch := ids.EpochStart{Epoch: state.Epochs[len(state.Epochs)-1].Epoch + 1, Offset: view.End}
	next.Epochs, next.HighestTieredOffset = append(slices.Clone(state.Epochs.Until(view.End)), epoch), view.End-1
	if err := l.Local.StartEpoch(epoch.Epoch); err != nil {
		return nil, errors.Join(err, ls.remove(p.Name()))
	}
	if err := l.settleWrite(ctx, l.write(ctx, next)); err != nil {
		return nil, err
	}
	ls.Log.Info("hosted log adopted", "partition", p.String(), "former_owner", state.Owner, "log_end_offset", view.End)
	return l, nil
}

// keepFiles keeps the files of a local log that is about to be replaced, under
// the name that Kafka gives a directory which it no longer serves.
func (ls *Logs) keepFiles(name ids.Partition) error {
	for _, dir := range ls.manager.Describe() {
		if !slices.ContainsFunc(dir.Logs, func(info localog.LogInfo) bool { return info.Partition == localName(name) }) {
			continue
		}
		from, id := filepath.Join(dir.Path, name.String()), ids.NewID()
		to := filepath.Join(dir.Path, fmt.Sprintf("%.200s-%d.%x-stray", name.Topic, name.Number, id[:]))
		entries, err := os.ReadDir(from)
		if err == nil {
			err = os.Mkdir(to, 0o700)
		}
		for i := 0; err == nil && i < len(entries); i++ {
			if entries[i].Type().IsRegular() {
				err = keepFile(filepath.Join(from, entries[i].Name()), filepath.Join(to, entries[i].Name()))
			}
		}
		if err := errors.Join(err, durable.SyncDir(to), durable.SyncDir(dir.Path)); err != nil {
			return fmt.Errorf("keeping the local files of %s: %w", name, err)
		}
		ls.Log.Warn("the files of a local log that is replaced are kept, until you remove them", "partition", name.String(), "dir", to)
	}
	return nil
}

// keepFile links a file, except the one that a live log overwrites in place.
func keepFile(from, to string) error {
	if filepath.Base(from) != "tiercel.checkpoint" {
		return os.Link(from, to)
	}
	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return durable.WriteFile(to, content)
}
