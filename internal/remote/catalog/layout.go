package catalog

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"path"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/store"
)

// Layout is the one topic that a name stands for: the hosted topic if there is one,
// and otherwise the newest of the topics that have had the name. It is never changed.
type Layout struct {
	ID ids.ID
	// Partitions is one more than the highest partition that is known, or 0 if there is no topic.
	Partitions int64
	Hosted     bool

	// The rest saves requests when the layout is read again.

	// newest has the newest key in each series of states or topic records, by the series' name.
	newest map[string]string
	record logstate.Topic
	logs   map[int32]ownedLog
	// copied has the time at which some segment of each topic id was copied.
	copied map[ids.ID]time.Time
}

// ownedLog is what a hosted log's state says. Its topic id is zero if the log was deleted.
type ownedLog struct {
	key     string
	topicID ids.ID
	epoch   int32
}

// Partition returns the partition to read. Its topic id is zero if its state must decide.
func (l Layout) Partition(name ids.Partition) ids.Partition {
	name.TopicID = l.ID
	if l.Hosted {
		name.TopicID = l.logs[name.Number].topicID
	}
	return name
}

// Epoch returns the leader epoch of a log that another sidecar hosts, and otherwise -1.
func (l Layout) Epoch(partition int32) int32 {
	if log := l.logs[partition]; !log.topicID.IsZero() {
		return log.epoch
	}
	return -1
}

func (d *Directory) readLayout(ctx context.Context, topic string, before Layout) (l Layout, _ error) {
	dirs, err := d.catalog.listDirs(ctx, topic+"/")
	if err != nil {
		return l, err
	}
	wasHosted := slices.Contains(dirs, hostedDir)
	if wasHosted {
		if l, err = d.readHosted(ctx, topic, before); err != nil || l.Hosted {
			return l, err
		}
	}
	var topicIDs []ids.ID
	for _, dir := range dirs {
		if id, err := ids.ParseID(dir); err == nil && id.String() == dir {
			topicIDs = append(topicIDs, id)
		}
	}
	if len(topicIDs) == 1 && !wasHosted {
		l.ID = topicIDs[0]
	} else if err := d.chooseNewest(ctx, topic, topicIDs, before, &l); err != nil || l.ID.IsZero() {
		return l, err
	}
	dirs, err = d.catalog.listDirs(ctx, topic+"/"+l.ID.String()+"/")
	for _, dir := range dirs {
		if number, ok := partitionNumber(dir); ok {
			l.Partitions = max(l.Partitions, int64(number)+1)
		}
	}
	return l, err
}

func partitionNumber(dir string) (int32, bool) {
	number, err := strconv.ParseInt(dir, 10, 32)
	return int32(number), err == nil && number >= 0 && strconv.FormatInt(number, 10) == dir
}

// chooseNewest compares one segment of each topic. Topics of one name lived one after
// another, so any segment of a later one was copied later.
func (d *Directory) chooseNewest(ctx context.Context, topic string, topicIDs []ids.ID, before Layout, l *Layout) error {
	l.copied = map[ids.ID]time.Time{}
	for _, id := range topicIDs {
		copied := before.copied[id]
		if copied.IsZero() {
			var err error
			if copied, err = d.copyTime(ctx, topic+"/"+id.String()+"/"); err != nil {
				return err
			}
		}
		l.copied[id] = copied
		if copied.After(l.copied[l.ID]) {
			l.ID = id
		}
	}
	return nil
}

// copyTime returns when the first segment under prefix was copied. It returns the zero
// time if there is none, or only what is left of a deleted hosted log.
func (d *Directory) copyTime(ctx context.Context, prefix string) (time.Time, error) {
	var damage error
	for walk := segment.NewWalk(d.catalog.bucket, prefix); !walk.Done(); {
		page, err := walk.Next(ctx)
		if err != nil {
			return time.Time{}, err
		}
		for _, found := range page {
			if !found.Published() || found.Deleting() {
				continue
			}
			m, err := segment.ReadManifest(ctx, d.catalog.bucket, found.ID)
			switch {
			case Unusable(err):
				damage = err
			case err != nil || m.Owner == segment.OwnerHosted:
				return time.Time{}, err
			default:
				return time.UnixMilli(m.Metadata().EventTimestampMs), nil
			}
		}
	}
	return time.Time{}, damage
}

// readHosted lists all states of a topic at once, and reads those that have changed.
func (d *Directory) readHosted(ctx context.Context, topic string, before Layout) (Layout, error) {
	l := Layout{newest: map[string]string{}, record: before.record}
	for request := (store.ListRequest{Prefix: topic + "/" + hostedDir + "/"}); ; {
		listing, err := d.catalog.bucket.List(ctx, request)
		if err != nil {
			return l, err
		}
		for _, object := range listing.Objects {
			name := path.Base(path.Dir(object.Key))
			l.newest[name] = max(l.newest[name], object.Key)
		}
		if request.Token = listing.Next; request.Token == "" {
			break
		}
	}
	damage, err := d.readLogs(ctx, topic, before, &l)
	if err != nil {
		return l, err
	}
	// A topic without a record is worked out from its states.
	records := path.Base(string(recordsOf(topic)))
	if l.newest[records] != before.newest[records] || !l.record.Stored && !maps.Equal(l.newest, before.newest) {
		if l.record, err = d.catalog.Topic(ctx, topic); err != nil {
			return l, err
		}
	}
	if !l.record.Exists() {
		return l, damage
	}
	l.ID, l.Partitions, l.Hosted = l.record.ID, l.record.Partitions, true
	// An earlier release adds partitions without changing the record.
	for number, log := range l.logs {
		if !log.topicID.IsZero() {
			l.Partitions = max(l.Partitions, int64(number)+1)
		}
	}
	return l, nil
}

// readLogs leaves out a log whose state is damaged: whoever reads that log is told.
func (d *Directory) readLogs(ctx context.Context, topic string, before Layout, l *Layout) (damage, _ error) {
	l.logs = map[int32]ownedLog{}
	var changed []ids.Partition
	for dir, key := range l.newest {
		number, ok := partitionNumber(dir)
		name := ids.Partition{Topic: topic, Number: number}
		if ok && before.logs[number].key == key {
			l.logs[number] = before.logs[number]
		} else if ok && !d.owns(name) {
			changed = append(changed, name)
		}
	}
	var mu sync.Mutex
	err := storeclient.InParallel(changed, func(name ids.Partition) error {
		log := ownedLog{key: l.newest[strconv.Itoa(int(name.Number))]}
		state, err := GetState(ctx, d.catalog.bucket, name, log.key)
		if errors.Is(err, store.ErrNotFound) {
			state, err = d.catalog.ReadState(ctx, name)
		}
		if state.Live() {
			log.topicID, log.epoch = state.TopicID, state.Epoch()
		}
		mu.Lock()
		defer mu.Unlock()
		if Unusable(err) {
			damage = cmp.Or(damage, err)
			return nil
		}
		l.logs[name.Number] = log
		return err
	})
	return damage, err
}
