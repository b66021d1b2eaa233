package repair

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
)

// The states of a topic.
const (
	// Live and Deleted are by the cluster's snapshot.
	Live    = "live"
	Deleted = "deleted"
	Hosted  = "hosted"
	// Unknown is history of which no snapshot says that Kafka tiered it.
	Unknown = "unknown"
)

// Topic is the history of one topic id.
type Topic struct {
	Name           string `json:"topic"`
	ID             ids.ID `json:"topic_id"`
	State          string `json:"state"`
	PartitionCount int    `json:"partition_count"`
	Usage
	// Partitions has those with segments.
	Partitions []TopicPartition `json:"partitions"`
	// Removed is true once its segments have been deleted.
	Removed bool `json:"removed,omitempty"`

	segments  []ids.SegmentID
	deletedMs int64
}

// Usage is what segments take.
type Usage struct {
	Segments int64 `json:"segments"`
	// LogicalBytes are those of the logs. StoredBytes are those of all objects, after compression.
	LogicalBytes int64 `json:"logical_bytes"`
	StoredBytes  int64 `json:"stored_bytes"`
}

// TopicPartition is one partition's history.
type TopicPartition struct {
	Partition int32 `json:"partition"`
	// EndOffset follows the last offset.
	StartOffset int64 `json:"start_offset"`
	EndOffset   int64 `json:"end_offset"`
	Usage
	// Error says why some of its history cannot be read. That part counts only in StoredBytes.
	Error string `json:"error,omitempty"`
}

type topicKey struct {
	name string
	id   ids.ID
}

// Topics lists the topics of a name, or all for "".
func (s *Store) Topics(ctx context.Context, name string) ([]Topic, error) {
	snapshot, err := s.Snapshot(ctx)
	if err != nil {
		return nil, err
	}
	prefix := ""
	if name != "" {
		prefix = name + "/"
	}
	return s.topicsUnder(ctx, prefix, snapshot, func(t cluster.Topic) bool { return name == "" || t.Name == name })
}

// topicsUnder also returns the live tiered topics that are wanted, and have no segment yet.
func (s *Store) topicsUnder(
	ctx context.Context, prefix string, snapshot *cluster.Snapshot, wanted func(cluster.Topic) bool,
) (topics []Topic, _ error) {
	byKey, stored, hostedNames := map[topicKey]*Topic{}, map[ids.Partition]int64{}, map[ids.Partition][]string{}
	of := func(name string, id ids.ID) *Topic {
		if byKey[topicKey{name, id}] == nil {
			byKey[topicKey{name, id}] = &Topic{Name: name, ID: id, State: Unknown, Partitions: []TopicPartition{}}
		}
		return byKey[topicKey{name, id}]
	}
	err := walk(ctx, stateSpotter{s.bucket, hostedNames}, prefix, func(found segment.Objects) {
		t := of(found.ID.Topic, found.ID.TopicID)
		t.segments = append(t.segments, found.ID)
		for _, object := range found.ByName {
			stored[found.ID.Partition] += object.Size
		}
	})
	for _, t := range snapshot.AllTopics() {
		if t.Live() && t.Tiered && wanted(t) {
			of(t.Name, t.ID)
		}
	}
	if err == nil {
		err = s.withCatalog(func(known *catalog.Catalog) error {
			if err := addHosted(ctx, known, hostedNames, of); err != nil {
				return err
			}
			return addPartitions(ctx, known, stored, of)
		})
	}
	for _, t := range byKey {
		if recorded := snapshot.Topic(t.Name, t.ID); t.State != Hosted && (recorded.Live() || recorded.Orphaned()) {
			t.State, t.deletedMs, t.PartitionCount = Live, recorded.DeletedMs, max(t.PartitionCount, len(recorded.Partitions))
			if !recorded.Live() {
				t.State = Deleted
			}
		}
		topics = append(topics, *t)
	}
	slices.SortFunc(topics, func(a, b Topic) int {
		return cmp.Or(cmp.Compare(a.Name, b.Name), cmp.Compare(a.ID.String(), b.ID.String()))
	})
	return topics, err
}

func addHosted(
	ctx context.Context, known *catalog.Catalog, names map[ids.Partition][]string, of func(string, ids.ID) *Topic,
) error {
	seen := map[string]bool{}
	for name := range names {
		if seen[name.Topic] {
			continue
		}
		seen[name.Topic] = true
		record, err := known.Topic(ctx, name.Topic)
		if err != nil {
			return err
		} else if record.Exists() {
			t := of(name.Topic, record.ID)
			t.State, t.PartitionCount = Hosted, int(record.Partitions)
		}
	}
	return nil
}

func addPartitions(
	ctx context.Context, known *catalog.Catalog, stored map[ids.Partition]int64, of func(string, ids.ID) *Topic,
) error {
	for _, p := range slices.SortedFunc(maps.Keys(stored), func(a, b ids.Partition) int { return cmp.Compare(a.Number, b.Number) }) {
		t, partition := of(p.Topic, p.TopicID), TopicPartition{Partition: p.Number, Usage: Usage{StoredBytes: stored[p]}}
		// A partition with only leftovers, or with damage, still takes room. verify and gc say more.
		described, err := known.Describe(ctx, p)
		if err == nil {
			partition.Segments, partition.LogicalBytes = described.Segments, described.Bytes
			partition.StartOffset, partition.EndOffset = described.View.Start, described.View.End
			if described.Partition.Hosted {
				t.State = Hosted
			}
		} else if !errkind.NotFound.Has(err) && !catalog.Unusable(err) {
			return err
		}
		if !catalog.Unusable(err) {
			err = known.Unreadable(p)
		}
		if err != nil {
			partition.Error = err.Error()
		}
		t.Partitions, t.PartitionCount = append(t.Partitions, partition), max(t.PartitionCount, int(p.Number)+1)
		t.Usage = Usage{t.Segments + partition.Segments, t.LogicalBytes + partition.LogicalBytes, t.StoredBytes + stored[p]}
	}
	return nil
}

// AllSegments also counts those that cannot be read, and what failed copies have left.
func (t *Topic) AllSegments() int64 { return int64(len(t.segments)) }

// CheckDeletable refuses a hosted topic, and without force one that Kafka has. It asks the cluster if it can.
func (s *Store) CheckDeletable(ctx context.Context, t Topic, force bool) error {
	if t.State == Hosted {
		return errkind.Precondition.Errorf("%s is a hosted topic: delete it through the sidecar that owns it", t.Name)
	} else if force {
		return nil
	}
	live := t.State == Live
	if !live {
		now, err := s.askCluster(ctx, nil)
		if err != nil {
			return errkind.Unavailable.Errorf("the cluster cannot say whether it has %s, which --force overrides: %w", t.Name, err)
		} else if now == nil && t.State == Unknown {
			return errkind.Precondition.Errorf("no snapshot knows %s, so a broker may still need its history: "+
				"set cluster.bootstrap.servers, or use --force", t.Name)
		}
		live = now.Topic(t.Name, t.ID).Live()
	}
	if live {
		return errkind.Precondition.Errorf("Kafka still has %s, and its consumers would fail at the missing history: "+
			"delete the topic there, or use --force", t.Name)
	}
	return nil
}

// DeleteTopic deletes the segments that Topics found. It can be repeated.
func (s *Store) DeleteTopic(ctx context.Context, t *Topic) error {
	if s.writable == nil {
		return errkind.Precondition.Errorf("nothing can be deleted, since store.read.only is true")
	}
	err := storeclient.InParallel(t.segments, func(id ids.SegmentID) error {
		if s.sourceOnly {
			// There is no place for the marker of a delete, and no sidecar that would look for it.
			return s.writable.(segment.Overlay).DeleteForeign(ctx, id)
		}
		return segment.Delete(ctx, s.writable, id)
	})
	if err == nil {
		err = s.source.DeleteUnfinished(ctx, ids.Partition{Topic: t.Name, TopicID: t.ID})
	}
	t.Removed = err == nil
	return err
}

// isKafkas reports whether a segment's id has the form of a random UUID, as those that a broker
// hands in have. `tiercel upload` hashes its ids.
func isKafkas(id ids.SegmentID) bool { return id.ID[6]>>4 == 4 && id.ID[8]>>6 == 2 }

// collectOrphans lists the history that Kafka has left behind of deleted topics.
func (c *collector) collectOrphans(ctx context.Context) error {
	snapshot, err := c.Snapshot(ctx)
	if catalog.Unusable(err) {
		c.report.Failed = append(c.report.Failed, Finding{cluster.Prefix, err.Error()})
		return nil
	}
	for _, recorded := range snapshot.AllTopics() {
		if err != nil || !recorded.Orphaned() {
			continue
		}
		var topics []Topic
		topics, err = c.topicsUnder(ctx, recorded.Name+"/"+recorded.ID.String()+"/", snapshot, func(cluster.Topic) bool { return false })
		for _, t := range topics {
			uploaded := slices.ContainsFunc(t.segments, func(id ids.SegmentID) bool { return !isKafkas(id) })
			if err != nil || t.State != Deleted || uploaded {
				continue
			}
			if c.DeleteOrphans && time.Since(time.UnixMilli(t.deletedMs)) >= c.Grace {
				err = c.DeleteTopic(ctx, &t)
			}
			c.report.Orphans = append(c.report.Orphans, t)
		}
	}
	return err
}
