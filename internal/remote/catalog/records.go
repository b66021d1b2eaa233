package catalog

import (
	"context"
	"errors"
	"slices"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// KeyOf returns the key under which the metadata store has a partition.
func KeyOf(p ids.Partition, hosted bool) metadata.Partition {
	return metadata.Partition{Topic: p.Topic, TopicID: p.TopicID.String(), Number: p.Number, Hosted: hosted}
}

// PartitionOf is the inverse of KeyOf. The metadata store takes only ids that parse.
func PartitionOf(key metadata.Partition) ids.Partition {
	p, _ := ids.ParsePartition(key.Topic, key.TopicID, key.Number)
	return p
}

// IDOf returns a record's id. The metadata store takes only ids that parse.
func IDOf(record metadata.Segment) ids.SegmentID {
	id, _ := ids.ParseSegmentID(record.Metadata.RemoteLogSegmentId)
	return id
}

// RecordOf returns the record of a published segment.
func RecordOf(m *segment.Manifest) metadata.Segment {
	record := metadata.Segment{
		Metadata: m.Metadata(), Hosted: m.Owner == segment.OwnerHosted, MaxBatchBytes: m.MaxBatchBytes,
		Compacted: m.Compacted, ExactRange: m.ExactRange, EndsEarly: m.EndsEarly,
		NoTransactions: m.Transactions != nil && m.Transactions.Len() == 0,
	}
	// A broker's producer snapshot says as much of all segments before it, so only others need an outline.
	hasSnapshot := !record.Hosted && slices.ContainsFunc(m.Indexes, func(index segment.StoredIndex) bool {
		return index.Type == segment.IndexNames[pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT]
	})
	if m.Transactions != nil && !record.NoTransactions && !hasSnapshot {
		record.TransactionOutline = m.Transactions.Outline()
	}
	if m.EpochBefore != nil {
		record.EpochBefore, record.EpochBeforeEnd = m.EpochBefore.Epoch, m.EpochBefore.Offset
	}
	return record
}

// InState returns a copy of record that has just entered a state.
func InState(record metadata.Segment, state pb.RemoteLogSegmentState) metadata.Segment {
	record.Metadata = proto.CloneOf(record.Metadata)
	record.Metadata.State, record.Metadata.EventTimestampMs = state, time.Now().UnixMilli()
	return record
}

// Write makes a write to the metadata store.
func (c *Catalog) Write(write func() error) error {
	if c.options.AroundWrite != nil {
		return c.options.AroundWrite(write)
	}
	return write()
}

// Record returns a segment's record. Its Metadata is nil if there is none.
func (c *Catalog) Record(id ids.SegmentID) (metadata.Segment, error) {
	record, err := c.meta.Get(id.Proto())
	if errors.Is(err, metadata.ErrNotFound) {
		return metadata.Segment{}, nil
	}
	return record, err
}

// Move records a segment in the state that next has. It first records any state that Kafka's state machine
// requires in between. The caller holds the segment's lock.
func (c *Catalog) Move(next metadata.Segment) error {
	id := IDOf(next)
	old, err := c.Record(id)
	if err != nil {
		return err
	}
	var steps []metadata.Segment
	switch to := next.Metadata.State; {
	case old.Metadata == nil && (to == metadata.CopyFinished || to == metadata.DeleteStarted):
		steps = append(steps, InState(next, metadata.CopyStarted))
	case old.Metadata != nil && to == metadata.DeleteFinished:
		steps = append(steps, InState(next, metadata.DeleteStarted))
	}
	if old.Metadata != nil || next.Metadata.State != metadata.DeleteFinished {
		if err := c.Write(func() error { return c.meta.Put(append(steps, next)...) }); err != nil {
			return err
		}
	}
	if old.Metadata != nil && next.Metadata.State == metadata.DeleteFinished {
		c.forgotten.Add(1)
	}
	if c.options.Writer != nil {
		c.options.Writer.RecordChanged(id)
	}
	if next.Metadata.State == metadata.CopyFinished {
		c.directory.Load().noteSegment(id.Partition)
	}
	c.noteUnreadable(id, nil)
	return nil
}

// NoteNoTransactions records that a scan found no transactions in a segment, so that it is not scanned
// again.
func (c *Catalog) NoteNoTransactions(ctx context.Context, id ids.SegmentID) error {
	return c.WhenIdle(ctx, id, func(record metadata.Segment) error {
		if record.Metadata.GetState() != metadata.CopyFinished {
			return nil
		}
		record.NoTransactions = true
		return c.Write(func() error { return c.meta.Put(record) })
	})
}

// Forget drops the record of a segment that the bucket does not have.
func (c *Catalog) Forget(id ids.SegmentID) error {
	return c.Move(metadata.Segment{Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: id.Proto(), State: metadata.DeleteFinished}})
}

func (c *Catalog) noteUnreadable(id ids.SegmentID, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil {
		delete(c.unreadable, id)
		return
	}
	if c.unreadable[id] == nil {
		c.options.Log.Error("a segment cannot be indexed", "error", err)
	}
	c.unreadable[id] = err
}

// Unreadable returns the error of a manifest of p that could not be indexed. While there is one, no offset
// may be reported as absent, since that segment might hold it. p's topic id may be zero.
func (c *Catalog) Unreadable(p ids.Partition) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for id, err := range c.unreadable {
		if id.Partition == p || id.Name() == p {
			return err
		}
	}
	return nil
}
