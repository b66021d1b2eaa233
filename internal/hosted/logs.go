// Package hosted runs the logs that a sidecar owns: it creates them, ships their
// sealed segments to the remote tier, and applies retention to both tiers.
//
// A log's state in the bucket is written before anything is deleted, and after
// each segment is shipped; a copy in the partition directory lets appends go on
// without the store. All background work is one repeatable pass for each log.
// Everything is safe for concurrent use.
package hosted

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/localog"
)

const (
	// firstLookPatience is how long after start-up an append waits to learn
	// whether its log was adopted meanwhile.
	firstLookPatience = 2 * time.Second
)

// Options are the arguments of Open.
type Options struct {
	Settings *config.Live
	Tier     *remote.Tier
	// SidecarID lasts as long as the altered settings do.
	SidecarID string
	Log       *slog.Logger
}

// Logs is the set of hosted logs.
type Logs struct {
	Options
	manager *localog.Manager
	work    *background.Group
	opened  time.Time
	// locks orders the changes to each log's state, by its name.
	locks background.Locks[ids.Partition]
	slots slots

	mu     sync.RWMutex
	byName map[ids.Partition]*Log
	// newTopics gives partitions that are created at the same time one topic id.
	newTopics map[string]ids.ID
}

// Open recovers the logs in log.dirs. It makes no request to the store.
func Open(options Options) (*Logs, error) {
	ls := &Logs{
		Options: options, work: background.NewGroup(), slots: newSlots(options.Settings.Config().CopyThreads),
		byName: map[ids.Partition]*Log{}, newTopics: map[string]ids.ID{},
	}
	settings := options.Settings.Config()
	var err error
	ls.manager, err = localog.OpenManager(settings.LogDirs, localog.Options{
		ConfigFor:    func(p localog.Partition) localog.Config { return ls.localConfig(p.Topic) },
		MaxOpenFiles: settings.MaxOpenFiles,
		Logger:       options.Log,
		OnSealed: func(local *localog.Log) {
			if l := ls.find(nameOf(local.Partition())); l != nil {
				l.tiering.Kick()
			}
		},
	})
	if err != nil {
		return nil, err
	}
	for _, p := range ls.manager.Partitions() {
		if local, err := ls.manager.Log(p); err == nil {
			l := ls.newLog(local)
			if err := l.catchUpWithState(); err != nil {
				l.claim.Store(&claim{damage: err})
			}
			ls.add(l)
		}
	}
	ls.opened = time.Now()
	options.Settings.OnChange(ls.applySettings)
	return ls, nil
}

// Close ends the background work, and syncs and closes every log.
func (ls *Logs) Close() error {
	ls.work.Stop()
	return ls.manager.Close()
}

// Kick starts a background pass of every log.
func (ls *Logs) Kick() {
	for _, l := range ls.All() {
		l.watching.Kick()
		l.tiering.Kick()
	}
}

// Dirs describes the log directories, offline logs included.
func (ls *Logs) Dirs() []localog.DirInfo { return ls.manager.Describe() }

// Stats returns the counters of all logs together.
func (ls *Logs) Stats() localog.Stats { return ls.manager.Stats() }

// Segments lists a log's local segments, if it is open.
func (ls *Logs) Segments(p localog.Partition) []localog.SegmentInfo {
	if local, err := ls.manager.Log(p); err == nil {
		return local.Segments()
	}
	return nil
}

// All returns every open log, whether or not this sidecar still owns it.
func (ls *Logs) All() []*Log {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	return slices.Collect(maps.Values(ls.byName))
}

// Hosted returns the log that p names, whose topic id may be zero, or nil if
// this sidecar is not its owner.
func (ls *Logs) Hosted(p ids.Partition) (*Log, error) {
	l, err := ls.open(p)
	if l == nil || !p.TopicID.IsZero() && p.TopicID != l.Partition.TopicID {
		return nil, err
	}
	if c := l.claim.Load(); c.damage != nil || c.State == nil || c.Lost {
		return nil, c.damage
	}
	if l.removed() {
		return nil, errkind.Unavailable.Errorf("%s is being deleted or replaced: if that has failed, repeat it", p)
	}
	return l, l.Local.Err()
}

// open returns nil if there is no local log of that name.
func (ls *Logs) open(p ids.Partition) (*Log, error) {
	if l := ls.find(p.Name()); l != nil {
		return l, nil
	}
	if _, err := ls.manager.Log(localName(p)); err != nil && !errors.Is(err, localog.ErrNotFound) {
		return nil, err
	}
	return nil, nil
}

// owned is Hosted for a caller that wants to change the log.
func (ls *Logs) owned(ctx context.Context, p ids.Partition) (*Log, error) {
	if err := ls.Tier.Catalog.Writable(); err != nil {
		return nil, err
	}
	if l, err := ls.Hosted(p); l != nil || err != nil {
		return l, err
	}
	if _, err := ls.Tier.Catalog.View(ctx, p, false); err != nil {
		return nil, err
	}
	return nil, errkind.Precondition.Errorf("%s is not hosted by this sidecar", p)
}

func (ls *Logs) find(name ids.Partition) *Log {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	return ls.byName[name]
}

func (ls *Logs) add(l *Log) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.byName[l.Partition.Name()] = l
}

// remove deletes a local log. It needs the name's turn.
func (ls *Logs) remove(name ids.Partition) error {
	if l := ls.find(name); l != nil {
		l.stop()
	}
	if err := ls.manager.Delete(localName(name)); err != nil {
		return err
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	delete(ls.byName, name)
	delete(ls.newTopics, name.Topic)
	return nil
}

func nameOf(p localog.Partition) ids.Partition {
	return ids.Partition{Topic: p.Topic, Number: p.Index}
}

func localName(p ids.Partition) localog.Partition {
	return localog.Partition{Topic: p.Topic, Index: p.Number}
}

func (ls *Logs) localConfig(topic string) localog.Config {
	t := ls.Settings.Topic(topic)
	return localog.Config{
		SegmentBytes: t.SegmentBytes, SegmentMs: t.SegmentMs, SegmentJitterMs: t.SegmentJitterMs,
		SegmentIndexBytes: t.SegmentIndexBytes, IndexIntervalBytes: t.IndexIntervalBytes, MaxMessageBytes: t.MaxMessageBytes,
		FlushMessages: t.FlushMessages, FlushMs: t.FlushMs,
	}
}

func (ls *Logs) applySettings() {
	for _, l := range ls.All() {
		l.applySettings()
	}
	ls.Kick()
}
