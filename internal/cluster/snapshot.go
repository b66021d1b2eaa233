// Package cluster records in the bucket what only a Kafka cluster knows: its topics, the range of
// each partition, and its groups' offsets. It also sets those up in a new cluster.
//
// A snapshot can hide history or condemn it, so it changes only on positive evidence. What
// could not be read keeps its earlier value. Snapshots are never changed once they are shared.
package cluster

import (
	"cmp"
	"slices"

	"github.com/tiercel/tiercel/internal/ids"
)

// Snapshot is a cluster at one time. Its methods take a nil snapshot as one that knows nothing.
type Snapshot struct {
	Number  int64 `json:"number"`
	TakenMs int64 `json:"taken_ms"`
	// IntervalMs is how soon its writer records a change.
	IntervalMs int64  `json:"interval_ms"`
	ClusterID  string `json:"cluster_id"`
	// MetadataTopicID is that of __remote_log_metadata. It tells apart clusters that were given one id.
	MetadataTopicID ids.ID `json:"metadata_topic_id,omitzero"`
	// Topics and Groups are in order of name.
	Topics []Topic `json:"topics"`
	Groups []Group `json:"groups"`
}

// Topic is one of Kafka's topics.
type Topic struct {
	Name string `json:"name"`
	ID   ids.ID `json:"id"`
	// DeletedMs is when the topic was found to be deleted, or 0.
	DeletedMs int64 `json:"deleted_ms,omitempty"`
	// Tiered is true if Kafka has ever tiered it. Otherwise any segments of it were uploaded, and are not Kafka's.
	Tiered   bool `json:"tiered,omitempty"`
	Replicas int  `json:"replicas"`
	// Settings are those that were altered for the topic. SegmentBytes is in force, from whatever source.
	Settings     map[string]string `json:"settings,omitempty"`
	SegmentBytes int64             `json:"segment_bytes,omitempty"`
	Partitions   []Partition       `json:"partitions"`
}

// Partition has a partition's offsets.
type Partition struct {
	Start      int64 `json:"start"`
	LocalStart int64 `json:"local_start"`
	// TieredEnd follows the last offset that Kafka has tiered.
	TieredEnd int64 `json:"tiered_end"`
	End       int64 `json:"end"`
	// LocalBytes is the size of the largest replica.
	LocalBytes int64 `json:"local_bytes,omitempty"`
	// WaitingSinceMs is when records were first seen to wait for the next copy, or 0.
	WaitingSinceMs int64 `json:"waiting_since_ms,omitempty"`
}

// Group is a consumer group.
type Group struct {
	Name    string   `json:"name"`
	Offsets []Offset `json:"offsets"`
}

// Offset is one that a group has committed.
type Offset struct {
	Topic     string `json:"topic"`
	TopicID   ids.ID `json:"topic_id"`
	Partition int32  `json:"partition"`
	Offset    int64  `json:"offset"`
	Metadata  string `json:"metadata,omitempty"`
}

// Place returns the partition that an offset belongs to.
func (o Offset) Place() ids.Partition {
	return ids.Partition{Topic: o.Topic, TopicID: o.TopicID, Number: o.Partition}
}

// Live reports whether the cluster still has the topic.
func (t *Topic) Live() bool { return t != nil && t.DeletedMs == 0 }

// Orphaned reports whether Kafka has tiered the topic and then deleted it.
func (t *Topic) Orphaned() bool { return t != nil && t.DeletedMs != 0 && t.Tiered }

// Place returns one of the topic's partitions.
func (t *Topic) Place(number int) ids.Partition {
	return ids.Partition{Topic: t.Name, TopicID: t.ID, Number: int32(number)}
}

// Named returns the topics that have had a name.
func (s *Snapshot) Named(name string) []Topic {
	if s == nil {
		return nil
	}
	from, _ := slices.BinarySearchFunc(s.Topics, name, func(t Topic, name string) int { return cmp.Compare(t.Name, name) })
	until := from
	for until < len(s.Topics) && s.Topics[until].Name == name {
		until++
	}
	return s.Topics[from:until]
}

func (s *Snapshot) find(name string, matches func(*Topic) bool) *Topic {
	named := s.Named(name)
	for i := range named {
		if matches(&named[i]) {
			return &named[i]
		}
	}
	return nil
}

// Topic returns the topic of a name and id, or nil.
func (s *Snapshot) Topic(name string, id ids.ID) *Topic {
	return s.find(name, func(t *Topic) bool { return t.ID == id })
}

// Current returns the live topic of a name, or nil.
func (s *Snapshot) Current(name string) *Topic { return s.find(name, (*Topic).Live) }

// Partition returns the offsets of a partition that Kafka tiers, or nil.
func (s *Snapshot) Partition(p ids.Partition) *Partition {
	if t := s.Topic(p.Topic, p.TopicID); t != nil && t.Tiered && p.Number >= 0 && int(p.Number) < len(t.Partitions) {
		return &t.Partitions[p.Number]
	}
	return nil
}

// Start returns the offset before which Kafka has deleted a tiered partition's records, or 0.
func (s *Snapshot) Start(p ids.Partition) int64 {
	if known := s.Partition(p); known != nil {
		return known.Start
	}
	return 0
}

// AllTopics returns the topics, deleted ones included.
func (s *Snapshot) AllTopics() []Topic {
	if s == nil {
		return nil
	}
	return s.Topics
}

// AllGroups returns the groups.
func (s *Snapshot) AllGroups() []Group {
	if s == nil {
		return nil
	}
	return s.Groups
}

// Offsets returns a group's offsets.
func (s *Snapshot) Offsets(group string) []Offset {
	groups := s.AllGroups()
	i, ok := slices.BinarySearchFunc(groups, group, func(g Group, name string) int { return cmp.Compare(g.Name, name) })
	if !ok {
		return nil
	}
	return groups[i].Offsets
}

// StoredEnd follows the last offset that Kafka believes to be in the bucket. It is at least Start.
func (p Partition) StoredEnd() int64 { return max(p.TieredEnd, p.LocalStart, p.Start) }

// Lag is what a partition has that is not tiered, its active segment included.
type Lag struct {
	Offsets int64
	// Bytes is an estimate, since Kafka gives only the size of the whole local log.
	Bytes int64
	// Behind is true if that is more than the active segment can explain.
	Behind bool
}

// Lag returns the lag of a partition. A topic that Kafka does not tier now has none.
func (t *Topic) Lag(number int) (lag Lag) {
	p := t.Partitions[number]
	if !t.Live() || t.Settings["remote.storage.enable"] != "true" || p.End <= p.StoredEnd() {
		return lag
	}
	lag.Offsets = p.End - p.StoredEnd()
	lag.Bytes = int64(float64(p.LocalBytes) * float64(lag.Offsets) / float64(p.End-max(p.LocalStart, p.Start)))
	lag.Behind = t.SegmentBytes > 0 && lag.Bytes > t.SegmentBytes+t.SegmentBytes/2
	return lag
}
