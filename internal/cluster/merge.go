package cluster

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/ids"
)

// ErrOtherCluster means that the bucket's snapshots are of another cluster than the one that was asked.
var ErrOtherCluster = errors.New("store.url is the prefix of ANOTHER CLUSTER")

func (o *observation) checkSame(before *Snapshot) error {
	const remedy = "give each cluster a prefix of its own"
	switch {
	case before == nil:
	case before.ClusterID != o.clusterID:
		return fmt.Errorf("%w: its snapshots are of cluster %.40q, and this is %.40q; %s",
			ErrOtherCluster, before.ClusterID, o.clusterID, remedy)
	case !before.MetadataTopicID.IsZero() && !o.metadataTopicID.IsZero() && before.MetadataTopicID != o.metadataTopicID:
		return fmt.Errorf("%w: the cluster's id is the same, but %s had the id %s and now has %s; %s",
			ErrOtherCluster, metadataTopic, before.MetadataTopicID, o.metadataTopicID, remedy)
	}
	return nil
}

// merge returns the snapshot after before, with its number. unknownBefore is unknown of the observation before.
func (o *observation) merge(before *Snapshot, unknownBefore map[ids.ID]bool, nowMs int64) Snapshot {
	next := Snapshot{ClusterID: o.clusterID, MetadataTopicID: o.metadataTopicID}
	// A cluster that was formatted again with the old id knows no old topic, and may have no metadata topic yet.
	surelySame := true
	if before != nil {
		surelySame = before.MetadataTopicID.IsZero() || before.MetadataTopicID == o.metadataTopicID
		next.Number, next.MetadataTopicID = before.Number, cmp.Or(before.MetadataTopicID, o.metadataTopicID)
	}
	// A topic that has just taken over a name comes before the one that is not yet known to be deleted.
	for _, t := range o.topics {
		next.Topics = append(next.Topics, o.mergeTopic(t, before.Topic(t.Name, t.ID), nowMs))
	}
	for _, t := range before.AllTopics() {
		if o.topics[t.Name].ID == t.ID {
			continue
		}
		if t.Live() && surelySame && o.unknown[t.ID] && unknownBefore[t.ID] {
			t.DeletedMs = nowMs
		}
		if t.Live() || t.Tiered {
			next.Topics = append(next.Topics, t)
		}
	}
	slices.SortStableFunc(next.Topics, func(a, b Topic) int { return cmp.Compare(a.Name, b.Name) })
	next.Groups = o.mergeGroups(before, &next, surelySame)
	return next
}

func (o *observation) mergeTopic(t Topic, before *Topic, nowMs int64) Topic {
	if before != nil {
		t.Tiered, t.Settings, t.SegmentBytes = before.Tiered, before.Settings, before.SegmentBytes
		t.Partitions = append(slices.Clone(before.Partitions), t.Partitions[min(len(before.Partitions), len(t.Partitions)):]...)
	}
	if settings, ok := o.settings[t.Name]; ok {
		t.Settings = map[string]string{}
		for _, s := range settings {
			if s.Source == kmsg.ConfigSourceDynamicTopicConfig && s.Value != nil {
				t.Settings[s.Key] = *s.Value
			}
			if s.Key == "segment.bytes" {
				t.SegmentBytes, _ = strconv.ParseInt(s.MaybeValue(), 10, 64)
			}
		}
	}
	t.Tiered = t.Tiered || t.Settings["remote.storage.enable"] == "true"
	for i, p := range t.Partitions {
		read := func(listed kadm.ListedOffsets, otherwise int64) int64 {
			if answer, ok := listed.Lookup(t.Name, int32(i)); ok && answer.Err == nil && answer.Offset >= 0 {
				return answer.Offset
			}
			return otherwise
		}
		storedEnd := p.StoredEnd()
		p.Start = max(p.Start, read(o.starts, 0))
		p.LocalStart, p.End = read(o.localStarts, p.LocalStart), read(o.ends, p.End)
		// A new leader reports nothing as tiered until it has read its metadata.
		p.TieredEnd = max(p.TieredEnd, read(o.lastTiered, -1)+1)
		if bytes, ok := o.localBytes[ids.Partition{Topic: t.Name, Number: int32(i)}]; ok {
			p.LocalBytes = bytes
		}
		t.Tiered = t.Tiered || p.TieredEnd > 0
		if p.End <= p.StoredEnd() {
			p.WaitingSinceMs = 0
		} else if p.WaitingSinceMs == 0 || p.StoredEnd() > storedEnd {
			p.WaitingSinceMs = nowMs
		}
		t.Partitions[i] = p
	}
	return t
}

// mergeGroups drops an offset only if its group's coordinator has answered without it, and its topic is visible.
func (o *observation) mergeGroups(before, next *Snapshot, surelySame bool) (groups []Group) {
	names := slices.Collect(maps.Keys(o.groups))
	for _, group := range before.AllGroups() {
		names = append(names, group.Name)
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		answer, answered := o.groups[name]
		offsets := map[ids.Partition]Offset{}
		for _, old := range before.Offsets(name) {
			fetched, _ := answer.Fetched.Lookup(old.Topic, old.Partition)
			unread := !answered || answer.Err != nil || fetched.Err != nil || o.topics[old.Topic].ID != old.TopicID
			if (unread || !surelySame) && next.Topic(old.Topic, old.TopicID).Live() {
				offsets[old.Place()] = old
			}
		}
		answer.Fetched.Each(func(fetched kadm.OffsetResponse) {
			if t, ok := o.topics[fetched.Topic]; ok && fetched.Err == nil && fetched.At >= 0 {
				offset := Offset{t.Name, t.ID, fetched.Partition, fetched.At, fetched.Metadata}
				offsets[offset.Place()] = offset
			}
		})
		if len(offsets) > 0 {
			groups = append(groups, Group{name, slices.SortedFunc(maps.Values(offsets), func(a, b Offset) int {
				return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition),
					slices.Compare(a.TopicID[:], b.TopicID[:]))
			})})
		}
	}
	return groups
}
