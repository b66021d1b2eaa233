package remote

import (
	"errors"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func keyOf(p ids.Partition, hosted bool) metadata.Partition {
	return metadata.Partition{Topic: p.Topic, TopicID: p.TopicID.String(), Number: p.Number, Hosted: hosted}
}

// The metadata store takes only ids that parse, so these two cannot fail.

func partitionOf(key metadata.Partition) ids.Partition {
	p, _ := ids.ParsePartition(key.Topic, key.TopicID, key.Number)
	return p
}

func idOf(record metadata.Segment) ids.SegmentID {
	id, _ := ids.ParseSegmentID(record.Metadata.RemoteLogSegmentId)
	return id
}

func recordOf(m *segment.Manifest) metadata.Segment {
	record := metadata.Segment{Metadata: m.Metadata(), Hosted: m.Owner == segment.OwnerHosted, Compacted: m.Compacted, MaxBatchBytes: m.MaxBatchBytes}
	if m.EpochBefore != nil {
		record.EpochBefore, record.EpochBeforeEnd = m.EpochBefore.Epoch, m.EpochBefore.Offset
	}
	return record
}

func inState(record metadata.Segment, state pb.RemoteLogSegmentState) metadata.Segment {
	record.Metadata = proto.CloneOf(record.Metadata)
	record.Metadata.State, record.Metadata.EventTimestampMs = state, time.Now().UnixMilli()
	return record
}

func (t *Tier) write(write func() error) error {
	if t.options.AroundWrite != nil {
		return t.options.AroundWrite(write)
	}
	return write()
}

// journal is a segment's journal in the metadata.
type journal struct {
	metadata.Journal
	tier *Tier
}

func (j journal) Put(name string, value []byte) error {
	return j.tier.write(func() error { return j.Journal.Put(name, value) })
}

func (j journal) Clear() error { return j.tier.write(j.Journal.Clear) }

// record returns a segment with nil Metadata if there is none.
func (t *Tier) record(id ids.SegmentID) (metadata.Segment, error) {
	record, err := t.meta.Get(id.Proto())
	if errors.Is(err, metadata.ErrNotFound) {
		return metadata.Segment{}, nil
	}
	return record, err
}

// move takes a segment to the state in next by way of those that Kafka's state
// machine puts between. The caller has the segment's turn.
func (t *Tier) move(next metadata.Segment) error {
	id := idOf(next)
	old, err := t.record(id)
	if err != nil {
		return err
	}
	var steps []metadata.Segment
	switch to := next.Metadata.State; {
	case old.Metadata == nil && (to == metadata.CopyFinished || to == metadata.DeleteStarted):
		steps = append(steps, inState(next, metadata.CopyStarted))
	case old.Metadata != nil && to == metadata.DeleteFinished:
		steps = append(steps, inState(next, metadata.DeleteStarted))
	}
	if old.Metadata != nil || next.Metadata.State != metadata.DeleteFinished {
		if err := t.write(func() error { return t.meta.Put(append(steps, next)...) }); err != nil {
			return err
		}
	}
	t.cache.Forget(id)
	t.noteUnreadable(id, nil)
	return nil
}

// forget drops the record of a segment that the bucket does not have.
func (t *Tier) forget(id ids.SegmentID) error {
	return t.move(metadata.Segment{Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: id.Proto(), State: metadata.DeleteFinished}})
}

func (t *Tier) noteUnreadable(id ids.SegmentID, err error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if err == nil {
		delete(t.unreadable, id)
		return
	}
	if t.unreadable[id] == nil {
		t.options.Log.Error("a segment cannot be indexed", "error", err)
	}
	t.unreadable[id] = err
}

// damage says why "no such offset" would not be an honest answer for p, whose
// topic id may be zero.
func (t *Tier) damage(p ids.Partition) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	for id, err := range t.unreadable {
		if id.Partition == p || id.Name() == p {
			return err
		}
	}
	return nil
}
