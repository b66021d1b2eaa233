package catalog

import (
	"cmp"
	"context"
	"slices"
	"strconv"
	"sync"

	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/store"
)

// TopicFormat is that of a hosted topic's record.
var TopicFormat = envelope.Format{Name: "hosted topic", Version: 1, MaxBytes: 1 << 20}

// recordsOf is beside the partitions' states, under a name that earlier releases pass over.
func recordsOf(topic string) series { return series(topic + "/" + hostedDir + "/topic/") }

// GetTopic reads and checks the record at one key of a topic.
func GetTopic(ctx context.Context, bucket store.Bucket, topic, key string) (logstate.Topic, error) {
	record := logstate.Topic{Stored: true}
	err := TopicFormat.Get(ctx, bucket, key, &record)
	if err == nil && (key != recordsOf(topic).key(record.Number) || record.ID.IsZero() || record.Partitions < 1) {
		err = errkind.DataLoss.Errorf("%s is damaged: its number, id or partition count are impossible", key)
	}
	return record, err
}

// ReadTopic returns a topic's newest record, or the zero value.
func (c *Catalog) ReadTopic(ctx context.Context, topic string) (record logstate.Topic, err error) {
	err = c.readNewest(ctx, recordsOf(topic), func(key string) (err error) {
		record, err = GetTopic(ctx, c.bucket, topic, key)
		return err
	})
	return record, err
}

// WriteTopic adds a record to a topic's series, or fails with ErrConflict.
func (c *Catalog) WriteTopic(ctx context.Context, topic string, record logstate.Topic) error {
	defer c.directory.Load().Doubt(topic, func(Layout) bool { return false })
	return c.add(ctx, recordsOf(topic), record.Number, TopicFormat, record)
}

// Topic returns the hosted topic of that name, which may not exist.
func (c *Catalog) Topic(ctx context.Context, topic string) (logstate.Topic, error) {
	record, err := c.ReadTopic(ctx, topic)
	if err != nil || record.Exists() {
		return record, err
	}
	return c.TopicOfLogs(ctx, topic, record.Number)
}

// TopicOfLogs works out a topic that has no record, as earlier releases leave them.
// It has the id of its lowest log, and partitions up to the highest. lastRecord is
// the number of the record of a deleted topic before it, or 0.
func (c *Catalog) TopicOfLogs(ctx context.Context, topic string, lastRecord int64) (logstate.Topic, error) {
	derived := logstate.Topic{Number: lastRecord}
	names, err := c.HostedNames(ctx, topic)
	if err != nil {
		return derived, err
	}
	low, state, err := c.firstLive(ctx, names, false)
	if state == nil {
		return derived, err
	}
	names = names[low:]
	slices.Reverse(names)
	high, _, err := c.firstLive(ctx, names[:len(names)-1], false)
	derived.ID, derived.Partitions = cmp.Or(state.Identity, state.TopicID), int64(names[high].Number)+1
	return derived, err
}

// SiblingState returns the state of a topic's lowest live log, or nil.
func (c *Catalog) SiblingState(ctx context.Context, topic string) (*LogState, error) {
	names, err := c.HostedNames(ctx, topic)
	if err != nil {
		return nil, err
	}
	_, state, err := c.firstLive(ctx, names, false)
	return state, err
}

// HasLogs reports whether any sidecar hosts a log of the topic, or may.
func (c *Catalog) HasLogs(ctx context.Context, topic string) (bool, error) {
	names, err := c.HostedNames(ctx, topic)
	if err != nil {
		return false, err
	}
	i, _, err := c.firstLive(ctx, names, true)
	return i < len(names), err
}

// Unusable reports whether an error comes from an object that is damaged or of a
// newer version, and not from a store that fails.
func Unusable(err error) bool { return errkind.DataLoss.Has(err) || errkind.Precondition.Has(err) }

// HostedNames returns the partitions of a topic that have states, in ascending order.
func (c *Catalog) HostedNames(ctx context.Context, topic string) (names []ids.Partition, err error) {
	dirs, err := c.listDirs(ctx, topic+"/"+hostedDir+"/")
	for _, dir := range dirs {
		if number, err := strconv.ParseInt(dir, 10, 32); err == nil {
			names = append(names, ids.Partition{Topic: topic, Number: int32(number)})
		}
	}
	slices.SortFunc(names, func(a, b ids.Partition) int { return cmp.Compare(a.Number, b.Number) })
	return names, err
}

// firstLive returns the index and state of the first live log, or len(names) and nil.
// With orUnusable, it also stops at a state that cannot be read.
func (c *Catalog) firstLive(ctx context.Context, names []ids.Partition, orUnusable bool) (int, *LogState, error) {
	// One of the first is nearly always live, so only a longer search is made in parallel.
	for done, size := 0, 1; done < len(names); done, size = done+size, min(done+size, storeclient.ParallelRequests) {
		states, errs := make([]*LogState, min(size, len(names)-done)), make([]error, size)
		read := func(i int) { states[i], errs[i] = c.ReadState(ctx, names[done+i]) }
		var others sync.WaitGroup
		for i := 1; i < len(states); i++ {
			others.Go(func() { read(i) })
		}
		read(0)
		others.Wait()
		for i, state := range states {
			if errs[i] != nil && !Unusable(errs[i]) {
				return done + i, nil, errs[i]
			} else if state.Live() || errs[i] != nil && orUnusable {
				return done + i, state, nil
			}
		}
	}
	return len(names), nil, nil
}
