package metadata

import (
	"bytes"

	bolt "go.etcd.io/bbolt"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// Pending returns the segments whose copy or delete has started and not
// finished: those of one partition, or for the zero Partition all.
func (s *Store) Pending(p Partition) (pending []Segment, err error) {
	var prefix []byte
	if p != (Partition{}) {
		prefix = bytes.TrimSuffix(dirKey(&pb.RemoteLogSegmentId{Topic: p.Topic, TopicId: p.TopicID, Partition: p.Number}), []byte("/"))
	}
	err = s.view(func(tx *bolt.Tx) error {
		cursor := tx.Bucket(pendingBucket).Cursor()
		for dir, key := cursor.Seek(prefix); dir != nil && bytes.HasPrefix(dir, prefix); dir, key = cursor.Next() {
			segment, err := segmentAt(tx, key)
			if err != nil {
				return err
			}
			if prefix == nil || segment.Hosted == p.Hosted {
				pending = append(pending, segment)
			}
		}
		return nil
	})
	return pending, err
}

// StartPartitionDelete records that all of a partition's segments are to go.
func (s *Store) StartPartitionDelete(p Partition) error {
	return s.update(func(tx *bolt.Tx) error { return tx.Bucket(doomedBucket).Put(p.key(), seal(p.key(), nil)) })
}

// FinishPartitionDelete drops that record, and the summary of an empty partition.
func (s *Store) FinishPartitionDelete(p Partition) error {
	return s.update(func(tx *bolt.Tx) error {
		summary, err := loadSummary(tx, p)
		if err == nil && summary.Records == 0 {
			err = tx.Bucket(partitionsBucket).Delete(p.key())
		}
		if err != nil {
			return err
		}
		return tx.Bucket(doomedBucket).Delete(p.key())
	})
}

// PartitionDeletes returns the partitions whose delete has started.
func (s *Store) PartitionDeletes() (partitions []Partition, err error) {
	err = s.view(func(tx *bolt.Tx) error {
		return tx.Bucket(doomedBucket).ForEach(func(key, sealed []byte) error {
			_, err := unseal(key, sealed)
			if err == nil {
				partitions = append(partitions, parsePartitionKey(key))
			}
			return err
		})
	})
	return partitions, err
}

// Journal holds the progress of one segment's copy.
type Journal struct {
	store *Store
	dir   string
}

// Journal returns a segment's journal.
func (s *Store) Journal(id *pb.RemoteLogSegmentId) Journal { return Journal{s, string(dirKey(id))} }

// Get returns nil for a name that was never put.
func (j Journal) Get(name string) (value []byte, err error) {
	key := []byte(j.dir + name)
	err = j.store.view(func(tx *bolt.Tx) error {
		if sealed := tx.Bucket(journalBucket).Get(key); sealed != nil {
			value, err = unseal(key, bytes.Clone(sealed))
		}
		return err
	})
	return value, err
}

// Put keeps value under name.
func (j Journal) Put(name string, value []byte) error {
	key := []byte(j.dir + name)
	sealed := seal(key, bytes.Clone(value))
	return j.store.update(func(tx *bolt.Tx) error { return tx.Bucket(journalBucket).Put(key, sealed) })
}

// Clear empties the journal.
func (j Journal) Clear() error {
	return j.store.update(func(tx *bolt.Tx) error { return deletePrefix(tx.Bucket(journalBucket), []byte(j.dir)) })
}
