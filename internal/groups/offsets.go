package groups

import (
	"errors"
	"fmt"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
)

// Offset is a group's position in a partition.
//
// Offsets are kept by topic id as well as by name, so a topic that takes over a name does not inherit them.
type Offset struct {
	Offset      int64
	LeaderEpoch int32
	Metadata    string
}

// storedOffset has its times in Unix milliseconds. expiresAt is 0 unless the client chose a retention.
type storedOffset struct {
	Offset
	committedAt, expiresAt int64
}

func offsetBytes(partition ids.Partition, offset Offset) int64 {
	return int64(offsetOverhead + len(partition.Topic) + len(offset.Metadata))
}

// CommitRequest stores offsets. A client outside the group has no Identity, and a negative Generation.
type CommitRequest struct {
	Group string
	Identity
	Generation int32
	Offsets    map[ids.Partition]Offset
	// Retention, if positive, replaces the coordinator's for these offsets, and counts from now.
	Retention time.Duration
}

// Commit stores all of the offsets or none, and returns once they are synced.
func (c *Coordinator) Commit(request CommitRequest) error {
	c.mu.Lock()
	w, err := c.startCommit(request)
	if errors.Is(err, ErrTooManyOffsets) {
		c.failedCommits++
		c.failedAt, c.failure = time.Now(), fmt.Errorf("a consumer group's commit was refused: %w", err)
	}
	c.mu.Unlock()
	if w == nil {
		return err
	}
	return w.wait()
}

func (c *Coordinator) startCommit(r CommitRequest) (w *write, err error) {
	var g *group
	if r.Generation < 0 {
		g, err = c.findOrAdd(r.Group, ErrTooManyOffsets)
	} else {
		g, err = c.find(r.Group, ErrIllegalGeneration)
	}
	if err != nil {
		return nil, err
	}
	defer g.forgetIfNew()
	err = g.admitCommit(r)
	if err != nil || len(r.Offsets) == 0 {
		return nil, err
	}
	w = &write{change: change{put: make(map[ids.Partition]storedOffset, len(r.Offsets))}}
	now := time.Now()
	for partition, offset := range r.Offsets {
		if len(offset.Metadata) > MaxCommitMetadataBytes {
			return nil, ErrMetadataTooLarge
		}
		stored := storedOffset{Offset: offset, committedAt: now.UnixMilli()}
		if r.Retention > 0 {
			stored.expiresAt = now.Add(r.Retention).UnixMilli()
		}
		w.put[partition] = stored
		if former, ok := g.offsets[partition]; ok {
			w.reservedBytes += int64(max(0, len(offset.Metadata)-len(former.Metadata)))
		} else {
			w.reservedBytes += offsetBytes(partition, offset)
			w.newOffsets++
		}
	}
	if w.newOffsets > 0 && len(g.offsets)+g.incoming+w.newOffsets > c.limits.offsetsPerGroup {
		return nil, c.refuse(ErrTooManyOffsets, g.id, "a group may have %d offsets", c.limits.offsetsPerGroup)
	}
	if w.reservedBytes > 0 && c.offsetBytes+w.reservedBytes > c.limits.offsetBytes {
		return nil, c.refuse(ErrTooManyOffsets, g.id, "the offsets of all groups may take %d bytes", c.limits.offsetBytes)
	}
	return g.enqueue(w), nil
}

// admitCommit lets members commit while a rebalance is being prepared, which is when they hand over their partitions.
func (g *group) admitCommit(r CommitRequest) error {
	if r.Generation < 0 && g.state == Empty {
		return nil
	}
	m, err := g.currentMember(r.Identity, r.Generation)
	if err != nil {
		return err
	}
	if g.state == CompletingRebalance {
		return ErrRebalancing
	}
	g.renewSession(m)
	return nil
}

// Offsets returns a group's synced offsets, for every topic id that it has committed to.
func (c *Coordinator) Offsets(group string) (map[ids.Partition]Offset, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	g, err := c.find(group, nil)
	if g == nil {
		return nil, err
	}
	offsets := make(map[ids.Partition]Offset, len(g.offsets))
	for partition, stored := range g.offsets {
		offsets[partition] = stored.Offset
	}
	return offsets, nil
}

// DeleteOffsets removes a group's offsets, and returns the outcome for each partition.
func (c *Coordinator) DeleteOffsets(group string, partitions []ids.Partition) ([]error, error) {
	outcomes := make([]error, len(partitions))
	c.mu.Lock()
	w, err := c.startDeleteOffsets(group, partitions, outcomes)
	c.mu.Unlock()
	if w != nil {
		err = w.wait()
	}
	if err != nil {
		return nil, err
	}
	return outcomes, nil
}

func (c *Coordinator) startDeleteOffsets(group string, partitions []ids.Partition, outcomes []error) (*write, error) {
	if group == "" {
		return nil, ErrInvalidGroupID
	}
	g, err := c.find(group, ErrGroupNotFound)
	if err != nil {
		return nil, err
	}
	if g.state != Empty && g.protocolType != consumerProtocolType {
		return nil, ErrNotEmpty
	}
	subscribed := g.subscriptions()
	var remove []ids.Partition
	for i, partition := range partitions {
		if subscribed(partition.Topic) {
			outcomes[i] = ErrSubscribed
		} else {
			remove = append(remove, partition)
		}
	}
	if len(remove) == 0 {
		return nil, nil
	}
	return g.enqueue(&write{change: change{remove: remove}}), nil
}
