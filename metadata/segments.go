package metadata

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"

	bolt "go.etcd.io/bbolt"

	"github.com/tiercel/tiercel/internal/ids"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Short names for the states.
const (
	CopyStarted    = pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_STARTED
	CopyFinished   = pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED
	DeleteStarted  = pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_DELETE_SEGMENT_STARTED
	DeleteFinished = pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_DELETE_SEGMENT_FINISHED
)

// successors is Kafka's state machine. State 0 is a segment that has no record, as after a finished delete.
var successors = map[pb.RemoteLogSegmentState][]pb.RemoteLogSegmentState{
	0:             {CopyStarted, DeleteFinished},
	CopyStarted:   {CopyStarted, CopyFinished, DeleteStarted},
	CopyFinished:  {CopyFinished, DeleteStarted},
	DeleteStarted: {DeleteStarted, DeleteFinished},
}

// Put moves segments to the states in their metadata, in order, all or none.
// Leaving CopyStarted drops a segment's journal, and DeleteFinished its record.
func (s *Store) Put(segments ...Segment) error {
	for _, segment := range segments {
		given := segment.Metadata.GetRemoteLogSegmentId()
		if id, err := ids.ParseSegmentID(given); err != nil {
			return err
		} else if id.Dir() != string(dirKey(given)) || segment.Metadata.StartOffset < 0 {
			return fmt.Errorf("segment %s: want ids of %d characters, and a start offset of 0 or more", id, idLength)
		}
	}
	return s.update(func(tx *bolt.Tx) error {
		changed := summaries{}
		for _, segment := range segments {
			if err := put(tx, changed, segment); err != nil {
				return err
			}
		}
		return changed.save(tx)
	})
}

func put(tx *bolt.Tx, changed summaries, segment Segment) error {
	m := segment.Metadata
	id, dir := m.RemoteLogSegmentId, dirKey(m.RemoteLogSegmentId)
	old, err := get(tx, dir, id)
	if err != nil && !errors.Is(err, ErrNotFound) {
		return err
	}
	if !slices.Contains(successors[old.Metadata.GetState()], m.State) {
		return fmt.Errorf("%w: segment %s from %v to %v", ErrTransition, id.Id, old.Metadata.GetState(), m.State)
	}
	if old.Metadata == nil && m.State == DeleteFinished {
		return nil
	}
	summary, err := changed.load(tx, partitionOf(id, segment.Hosted))
	if err != nil {
		return err
	}
	ids, pending := tx.Bucket(idsBucket), tx.Bucket(pendingBucket)
	if old.Metadata != nil {
		summary, err := changed.load(tx, partitionOf(id, old.Hosted))
		if err != nil {
			return err
		}
		key := segmentKey(summary.Partition, old.Metadata.StartOffset, id.Id)
		if err := errors.Join(ids.Delete(dir), pending.Delete(dir), tx.Bucket(segmentsBucket).Delete(key), summary.remove(tx, old)); err != nil {
			return err
		}
	}
	if m.State != CopyStarted {
		if err := deletePrefix(tx.Bucket(journalBucket), dir); err != nil || m.State == DeleteFinished {
			return err
		}
	}
	key := segmentKey(summary.Partition, m.StartOffset, id.Id)
	value, err := encodeSegment(key, segment)
	if err == nil && m.State != CopyFinished {
		err = pending.Put(dir, key)
	}
	place := seal(dir, append(be.AppendUint64(nil, uint64(m.StartOffset)), byte(m.State)))
	return errors.Join(err, ids.Put(dir, place), tx.Bucket(segmentsBucket).Put(key, value), summary.add(tx, segment))
}

func get(tx *bolt.Tx, dir []byte, id *pb.RemoteLogSegmentId) (Segment, error) {
	sealed, err := lookUp(tx, idsBucket, dir)
	if sealed == nil {
		return Segment{}, cmp.Or(err, ErrNotFound)
	}
	place, err := unseal(dir, sealed)
	if err != nil {
		return Segment{}, err
	}
	return segmentAt(tx, segmentKey(partitionOf(id, false), int64(be.Uint64(place)), id.Id))
}

func segmentAt(tx *bolt.Tx, key []byte) (Segment, error) {
	return decodeSegment(key, tx.Bucket(segmentsBucket).Get(key))
}

// Get returns a segment in any state, or ErrNotFound.
func (s *Store) Get(id *pb.RemoteLogSegmentId) (segment Segment, err error) {
	err = s.view(func(tx *bolt.Tx) error {
		segment, err = get(tx, dirKey(id), id)
		return err
	})
	return segment, err
}

// States returns the states of the segments whose directories in the bucket
// sort after the first name and not after the second.
func (s *Store) States(after, through string) (map[string]pb.RemoteLogSegmentState, error) {
	states := map[string]pb.RemoteLogSegmentState{}
	return states, s.view(func(tx *bolt.Tx) error {
		cursor := newCursor(tx, idsBucket)
		for dir, sealed := cursor.seek([]byte(after + "\x00")); dir != nil && string(dir) <= through; dir, sealed = cursor.next() {
			place, err := unseal(dir, sealed)
			if err != nil {
				return err
			}
			states[string(dir)] = pb.RemoteLogSegmentState(place[8])
		}
		return cursor.err
	})
}

// Query selects segments. A field left at zero selects all.
type Query struct {
	Topic       string
	TopicID     string
	Partition   *int32
	LeaderEpoch *int32
	// TopicFilter, if set, selects the topics for which it returns true.
	TopicFilter func(topic string) bool
	// After is the Next of the page before.
	After []byte
	// Limit is the most segments in a page; 0 means 1,000.
	Limit int
}

// Page is part of a listing.
type Page struct {
	Segments []Segment
	// Next is nil on the last page.
	Next []byte
}

const (
	defaultPageSegments = 1000
	// A page ends early at either bound, so that it fits in a gRPC message and its transaction stays short.
	maxPageBytes   = 2 << 20
	maxPageScanned = 100_000
)

// List returns segments by topic, topic id, partition and start offset.
func (s *Store) List(q Query) (page Page, err error) {
	if q.Limit <= 0 {
		q.Limit = defaultPageSegments
	}
	prefix := topicKey(q.Topic)
	if q.Topic != "" {
		prefix = append(prefix, q.TopicID...)
	}
	from := prefix
	if bytes.Compare(q.After, from) > 0 {
		from = q.After
	}
	err = s.view(func(tx *bolt.Tx) error {
		cursor, size, scanned := newCursor(tx, segmentsBucket), 0, 0
		for key, value := cursor.seek(from); key != nil && bytes.HasPrefix(key, prefix); {
			p := parsePartitionKey(key)
			if q.TopicFilter != nil && !q.TopicFilter(p.Topic) {
				key, value = cursor.seek(past(topicKey(p.Topic)))
				continue
			}
			if q.Partition != nil && p.Number != *q.Partition {
				next := Partition{Topic: p.Topic, TopicID: p.TopicID, Number: *q.Partition}.listKey()
				if p.Number > *q.Partition {
					next = past(append(topicKey(p.Topic), p.TopicID...))
				}
				key, value = cursor.seek(next)
				continue
			}
			scanned++
			if len(page.Segments) == q.Limit || size > maxPageBytes || scanned > maxPageScanned {
				page.Next = bytes.Clone(key)
				return nil
			}
			segment, err := decodeSegment(key, value)
			if err != nil {
				return err
			}
			if q.LeaderEpoch == nil || hasKey(segment.Metadata.SegmentLeaderEpochs, *q.LeaderEpoch) {
				page.Segments, size = append(page.Segments, segment), size+len(value)
			}
			key, value = cursor.next()
		}
		return cursor.err
	})
	return page, err
}

func hasKey(epochs map[int32]int64, epoch int32) bool {
	_, ok := epochs[epoch]
	return ok
}
