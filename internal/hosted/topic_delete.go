package hosted

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/storeclient"
)

// A topic's logs are deleted one by one. So that a crash cannot leave some of them, the
// sidecar first notes the topic in a file. From then on the topic is gone for its
// clients, and a pass deletes what is left of it, also after a restart.

// DeletionsFormat is that of the file of topics that are being deleted.
var DeletionsFormat = envelope.Format{Name: "list of topics being deleted", Version: 1, MaxBytes: 64 << 20}

const deletionsFile = "deleting-topics.json"

// deletion holds ids, so that a file from a backup never deletes a later topic of the same name.
type deletion struct {
	ID ids.ID `json:"id"`
	// LogIDs has each distinct TopicID of the topic's logs.
	LogIDs []ids.ID `json:"log_topic_ids"`
}

type deletions struct {
	// byTopic is replaced, never changed, and only under mu.
	byTopic atomic.Pointer[map[string]deletion]
	mu      sync.Mutex
	path    string
	pass    *background.Pass
}

func (ls *Logs) openDeletions() error {
	d := &ls.deletions
	d.path = filepath.Join(ls.Settings.Config().DataDir, deletionsFile)
	d.pass = background.NewPass(ls.work, ls.finishDeletions, func(err error) {
		if err != nil {
			ls.Log.Warn("deleting a topic failed, and will be retried", "error", err)
		}
	})
	var byTopic map[string]deletion
	text, err := os.ReadFile(d.path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err == nil {
		err = DeletionsFormat.Decode(d.path, text, &byTopic)
	}
	if err != nil {
		return fmt.Errorf("%w; remove the file, and delete again any topic that comes back", err)
	}
	d.byTopic.Store(&byTopic)
	return nil
}

func (d *deletions) all() map[string]deletion {
	if byTopic := d.byTopic.Load(); byTopic != nil {
		return *byTopic
	}
	return nil
}

func (d *deletions) change(edit func(map[string]deletion)) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	byTopic := map[string]deletion{}
	maps.Copy(byTopic, d.all())
	edit(byTopic)
	text, err := DeletionsFormat.Encode(byTopic)
	if err == nil {
		err = durable.WriteFile(d.path, text)
	}
	if err == nil {
		d.byTopic.Store(&byTopic)
	}
	return err
}

// Deleting reports whether a topic has been deleted, and some of it may still be there.
func (ls *Logs) Deleting(topic string) bool {
	_, deleting := ls.deletions.all()[topic]
	return deleting
}

func (ls *Logs) checkNotDeleting(topic string) error {
	if ls.Deleting(topic) {
		return errkind.Unavailable.Errorf("topic %s is still being deleted", topic)
	}
	return nil
}

// DeleteTopic deletes a hosted topic whose logs are all here. id may be zero. If ctx ends
// or the store fails once the delete has begun, it succeeds, and a pass does the rest.
func (ls *Logs) DeleteTopic(ctx context.Context, name string, id ids.ID) (ids.ID, error) {
	t, unlock, err := ls.lockExisting(ctx, name)
	if err != nil {
		return id, err
	}
	defer unlock()
	if !id.IsZero() && id != t.ID {
		return id, errkind.NotFound.Errorf("%w: %s with id %s", ErrNoTopic, name, id)
	}
	if err := ls.checkOwnsAll(ctx, name); err != nil {
		return id, err
	}
	d := deletion{ID: t.ID}
	for _, l := range ls.logsOf(name) {
		if !slices.Contains(d.LogIDs, l.Partition.TopicID) {
			d.LogIDs = append(d.LogIDs, l.Partition.TopicID)
		}
	}
	if err := ls.deletions.change(func(byTopic map[string]deletion) { byTopic[name] = d }); err != nil {
		return id, err
	}
	if ls.finishDeletion(ctx, name, d) != nil {
		ls.deletions.pass.Kick()
	}
	return t.ID, nil
}

// checkOwnsAll fails if a log of the topic has another owner, or cannot be used.
func (ls *Logs) checkOwnsAll(ctx context.Context, topic string) error {
	names, err := ls.catalog.HostedNames(ctx, topic)
	if err != nil {
		return err
	}
	return storeclient.InParallel(names, func(p ids.Partition) error {
		l, err := ls.Hosted(p)
		if err != nil {
			return errkind.Precondition.Errorf("%s must be repaired or adopted first: %w", p, err)
		}
		state, err := ls.catalog.ReadState(ctx, p)
		if state.Live() && (l == nil || state.TopicID != l.Partition.TopicID || state.Epoch() != l.state().Epoch()) {
			return errkind.Precondition.Errorf("%s is hosted by sidecar %.40q: delete it there, or adopt it first",
				p, state.Owner)
		}
		return err
	})
}

func (ls *Logs) finishDeletions(ctx context.Context) (failures error) {
	for name := range ls.deletions.all() {
		unlock, err := ls.lock(ctx, ids.Partition{Topic: name, Number: topicLock})
		if err != nil {
			return err
		}
		if d, ok := ls.deletions.all()[name]; ok {
			failures = errors.Join(failures, ls.finishDeletion(ctx, name, d))
		}
		unlock()
	}
	return failures
}

// finishDeletion can be repeated. The caller holds the topic's lock.
func (ls *Logs) finishDeletion(ctx context.Context, name string, d deletion) error {
	doomed := slices.DeleteFunc(ls.All(), func(l *Log) bool {
		return l.Partition.Topic != name || !slices.Contains(d.LogIDs, l.Partition.TopicID)
	})
	err := storeclient.InParallel(doomed, func(l *Log) error {
		// A log that another sidecar has adopted meanwhile is no longer ours to delete.
		if err := ls.Delete(ctx, l.Partition); err != nil && !l.claim.Load().Lost {
			l.failure.Store(&err)
			return err
		}
		return nil
	})
	if err == nil && len(ls.logsOf(name)) == 0 {
		err = errors.Join(ls.endTopic(ctx, name, d.ID), ls.replaceSettings(name, nil, false))
	}
	if err != nil {
		return fmt.Errorf("topic %s: %w", name, err)
	}
	ls.mu.Lock()
	delete(ls.topics, name)
	ls.mu.Unlock()
	ls.Log.Info("hosted topic deleted", "topic", name)
	return ls.deletions.change(func(byTopic map[string]deletion) { delete(byTopic, name) })
}
