package hosted

import (
	"context"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/storeclient"
)

// One write of a topic's record creates the topic, or adds partitions to it, so a crash
// leaves all or nothing. The logs follow. A partition that has none yet is empty, and
// gets one with its first append.

// NewTopic describes a topic to create.
type NewTopic struct {
	Name       string
	Partitions int32
	// Settings replace any that were altered under that name before. If it is nil, those stay.
	Settings     map[string]string
	ValidateOnly bool
}

// CreateTopic returns the new topic's id. It fails with errkind.Exists if there is a hosted topic of that
// name. The caller has checked that the name does not stand for a broker's history.
func (ls *Logs) CreateTopic(ctx context.Context, wanted NewTopic) (ids.ID, error) {
	name := wanted.Name
	t, unlock, err := ls.lockTopic(ctx, name)
	if err != nil {
		return ids.ID{}, err
	}
	defer unlock()
	if t.Exists() || len(ls.logsOf(name)) > 0 {
		return ids.ID{}, errkind.Exists.Errorf("topic %s already exists", name)
	}
	// The settings come first, so that no record is ever written without them.
	before := ls.Settings.Overrides(name)
	if wanted.Settings != nil {
		err = ls.replaceSettings(name, wanted.Settings, wanted.ValidateOnly)
	}
	if err != nil || wanted.ValidateOnly {
		return ids.ID{}, err
	}
	t = logstate.Topic{Number: t.Number, ID: ids.NewID()}
	err = ls.writePartitionCount(ctx, name, t, wanted.Partitions)
	if errors.Is(err, catalog.ErrConflict) {
		err = errors.Join(errkind.Exists.Errorf("topic %s already exists", name), ls.replaceSettings(name, before, false))
	}
	return t.ID, err
}

func (ls *Logs) replaceSettings(topic string, settings map[string]string, validateOnly bool) error {
	dropped := slices.DeleteFunc(slices.Collect(maps.Keys(ls.Settings.Overrides(topic))), func(key string) bool {
		_, set := settings[key]
		return set
	})
	_, err := ls.Settings.Alter(topic, settings, dropped, validateOnly)
	return err
}

// ErrNoMorePartitions means that a topic already has as many partitions as were asked for.
var ErrNoMorePartitions = errors.New("the partition count can only grow")

// GrowTopic raises a topic's partition count. This sidecar hosts the new partitions.
func (ls *Logs) GrowTopic(ctx context.Context, name string, partitions int32, validateOnly bool) error {
	t, unlock, err := ls.lockExisting(ctx, name)
	if err != nil {
		return err
	}
	defer unlock()
	if int64(partitions) <= t.Partitions {
		return errkind.Invalid.Errorf("%w, and topic %s has %d", ErrNoMorePartitions, name, t.Partitions)
	} else if validateOnly {
		return nil
	}
	err = ls.writePartitionCount(ctx, name, t, partitions)
	if errors.Is(err, catalog.ErrConflict) {
		return errkind.Unavailable.Errorf("another writer has just changed topic %s", name)
	}
	return err
}

// lockTopic keeps a topic from being created, grown, adopted or deleted by others, and reads it.
func (ls *Logs) lockTopic(ctx context.Context, name string) (_ logstate.Topic, unlock func(), err error) {
	if err := ls.catalog.Writable(); err != nil {
		return logstate.Topic{}, nil, err
	}
	unlock, err = ls.lock(ctx, ids.Partition{Topic: name, Number: topicLock})
	if err != nil {
		return logstate.Topic{}, nil, err
	}
	t, err := ls.catalog.Topic(ctx, name)
	if err = errors.Join(err, ls.checkNotDeleting(name)); err != nil {
		unlock()
	}
	return t, unlock, err
}

// ErrNoTopic means that there is no hosted topic of a name, or that it has no such partition.
var ErrNoTopic = errors.New("no such hosted topic or partition")

func (ls *Logs) lockExisting(ctx context.Context, name string) (logstate.Topic, func(), error) {
	t, unlock, err := ls.lockTopic(ctx, name)
	if err == nil && !t.Exists() {
		unlock()
		err = errkind.NotFound.Errorf("%w: %s", ErrNoTopic, name)
	}
	return t, unlock, err
}

// writePartitionCount writes the record after t, and then creates the logs that it adds.
func (ls *Logs) writePartitionCount(ctx context.Context, name string, t logstate.Topic, count int32) error {
	first := int32(t.Partitions)
	t.Number, t.Partitions, t.Stored = t.Number+1, int64(count), true
	err := ls.catalog.WriteTopic(ctx, name, t)
	if errors.Is(err, catalog.ErrConflict) {
		// The write in the way may be our own, whose reply was lost.
		newest, readErr := ls.catalog.ReadTopic(ctx, name)
		if readErr != nil || newest.ID == t.ID && newest.Counts(count-1) {
			err = readErr
		}
	}
	if err != nil {
		return err
	}
	var added []ids.Partition
	// The highest goes first, so that the disk alone shows the count while the store is down.
	for number := count - 1; number >= first; number-- {
		added = append(added, ids.Partition{Topic: name, Number: number})
	}
	// A creation that is cut short costs more to settle than to finish, so the caller's deadline only stops new ones.
	creating, cancel := context.WithTimeout(context.WithoutCancel(ctx), createTimeout)
	defer cancel()
	err = storeclient.InParallel(added, func(p ids.Partition) error {
		if err := ctx.Err(); err != nil {
			return err
		}
		_, err := ls.create(creating, p, noAppend)
		return err
	})
	if err != nil {
		ls.Log.Warn("some partitions get their logs only with their first records", "topic", name, "cause", err)
	}
	ls.Log.Info("hosted topic has new partitions", "topic", name, "partitions", count)
	return nil
}

const createTimeout = time.Minute

func noAppend(*Log) error { return nil }

// fillPartition creates the log of a partition that its topic counts.
func (ls *Logs) fillPartition(ctx context.Context, p ids.Partition) (*Log, error) {
	t, unlock, err := ls.lockExisting(ctx, p.Topic)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if int64(p.Number) >= t.Partitions {
		return nil, errkind.NotFound.Errorf("%w: %s", ErrNoTopic, p)
	}
	if _, err := ls.create(ctx, p, noAppend); err != nil {
		return nil, err
	}
	l, err := ls.Hosted(p)
	if l == nil && err == nil {
		err = errkind.Unavailable.Errorf("%s was removed just after it was created", p)
	}
	return l, err
}

// logsOf returns a topic's open logs that are neither removed nor lost.
func (ls *Logs) logsOf(topic string) []*Log {
	return slices.DeleteFunc(ls.All(), func(l *Log) bool { return l.Partition.Topic != topic || l.gone() })
}
