package metadata

import (
	"bytes"
	"cmp"
	"math"

	bolt "go.etcd.io/bbolt"
)

// Found is a finished segment, and the offsets that one epoch has in it.
type Found struct {
	Segment
	FirstOffset, LastOffset int64
}

// spanEntry is an entry of the index by epoch.
type spanEntry struct {
	first, last int64
	segmentKey  []byte
}

func decodeSpan(p Partition, prefix, key, sealed []byte) (spanEntry, error) {
	value, err := unseal(key, sealed)
	if err != nil {
		return spanEntry{}, err
	}
	rest := key[len(prefix):]
	return spanEntry{int64(be.Uint64(value)), int64(be.Uint64(rest)), segmentKey(p, int64(be.Uint64(value[8:])), string(rest[8:]))}, nil
}

func (e spanEntry) found(tx *bolt.Tx) (Found, error) {
	segment, err := segmentAt(tx, e.segmentKey)
	return Found{segment, e.first, e.last}, err
}

// spansFrom visits an epoch's entries that end at or after offset, in the order of their last offsets. visit returns a
// bound, and the scan stops once no further entry can begin at or before it.
func spansFrom(tx *bolt.Tx, p Partition, epoch int32, offset int64, visit func(spanEntry) (bound int64)) error {
	summary, err := loadSummary(tx, p)
	if err != nil {
		return err
	}
	prefix, bound := epochKey(p, epoch), int64(math.MaxInt64)
	cursor := newCursor(tx, epochsBucket)
	key, value := cursor.seek(be.AppendUint64(bytes.Clone(prefix), uint64(max(offset, 0))))
	for ; bytes.HasPrefix(key, prefix); key, value = cursor.next() {
		entry, err := decodeSpan(p, prefix, key, value)
		if err != nil || entry.last-summary.MaxSpan >= bound {
			return err
		}
		bound = visit(entry)
	}
	return cursor.err
}

// Find returns the segment that holds offset in an epoch, and among several the
// one that reaches furthest. If none does, it returns the epoch's next segment,
// whose FirstOffset is then higher; and if there is none, ErrNotFound.
func (s *Store) Find(p Partition, epoch int32, offset int64) (found Found, err error) {
	err = s.view(func(tx *bolt.Tx) error {
		var best *spanEntry
		err := spansFrom(tx, p, epoch, offset, func(entry spanEntry) int64 {
			if best == nil || entry.first <= max(best.first, offset) {
				best = &entry
			}
			return max(best.first, offset)
		})
		if best == nil || err != nil {
			return cmp.Or(err, ErrNotFound)
		}
		found, err = best.found(tx)
		return err
	})
	return found, err
}

// Overlapping returns every finished segment that has some of the offsets from
// first to last in an epoch.
func (s *Store) Overlapping(p Partition, epoch int32, first, last int64) (all []Found, err error) {
	err = s.view(func(tx *bolt.Tx) error {
		var entries []spanEntry
		err := spansFrom(tx, p, epoch, first, func(entry spanEntry) int64 {
			if entry.first <= last {
				entries = append(entries, entry)
			}
			return last
		})
		all = make([]Found, len(entries))
		for i := 0; err == nil && i < len(entries); i++ {
			all[i], err = entries[i].found(tx)
		}
		return err
	})
	return all, err
}

// Last returns the segment that reaches furthest in an epoch, or ErrNotFound.
func (s *Store) Last(p Partition, epoch int32) (found Found, err error) {
	err = s.view(func(tx *bolt.Tx) error {
		prefix := epochKey(p, epoch)
		cursor := newCursor(tx, epochsBucket)
		key, value := cursor.before(past(prefix))
		if !bytes.HasPrefix(key, prefix) {
			return cmp.Or(cursor.err, ErrNotFound)
		}
		entry, err := decodeSpan(p, prefix, key, value)
		if err == nil {
			found, err = entry.found(tx)
		}
		return err
	})
	return found, err
}
