package kafkaapi

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/groups"
	"github.com/tiercel/tiercel/internal/ids"
)

// inheritOffsets adds what a group had committed in Kafka, for the partitions in which it has
// committed nothing here. An offset past the bucket's end is lowered to that end, because a
// consumer would otherwise reset its position and read everything, or nothing.
func (s *Server) inheritOffsets(
	c *call, group string, own map[ids.Partition]groups.Offset, asked []askedTopic,
) (map[ids.Partition]groups.Offset, error) {
	wanted := func(topic string) bool {
		return asked == nil || slices.ContainsFunc(asked, func(t askedTopic) bool { return t.Topic == topic })
	}
	work := newLookups(c)
	snapshot := s.Snapshots.Last()
	var failure error
	// Hosted logs need no store, so a group that reads only those goes on while that is down.
	local := s.localLogs()
	if asked == nil || slices.ContainsFunc(asked, func(t askedTopic) bool { return len(local[t.Topic]) == 0 }) {
		snapshot, failure = s.Snapshots.Current(work.ctx)
	}
	var mu sync.Mutex
	all := map[ids.Partition]groups.Offset{}
	maps.Copy(all, own)
	for _, offset := range snapshot.Offsets(group) {
		p := offset.Place()
		if _, committed := own[p]; committed || !wanted(p.Topic) || !c.rights.Topic(auth.Read, p.Topic) {
			continue
		}
		work.start(func(ctx context.Context) {
			log, err := s.offsets(ctx, p, nil, false)
			mu.Lock()
			defer mu.Unlock()
			all[p] = groups.Offset{Offset: min(offset.Offset, log.End), LeaderEpoch: noEpoch, Metadata: offset.Metadata}
			if err != nil {
				failure = err
			}
		})
	}
	if err := work.wait(); err != nil {
		return nil, err
	}
	return all, failure
}

// inheritedGroups returns the groups that had offsets in Kafka. Without the store, it knows of none.
func (s *Server) inheritedGroups(c *call) map[string]bool {
	ctx, cancel := context.WithTimeout(c.ctx, lookupGrace*4)
	defer cancel()
	snapshot, _ := s.Snapshots.Current(ctx)
	names := map[string]bool{}
	for _, group := range snapshot.AllGroups() {
		names[group.Name] = true
	}
	return names
}
