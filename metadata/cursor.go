package metadata

import (
	"bytes"
	"fmt"

	bolt "go.etcd.io/bbolt"
)

// cursor moves over records, and verifies the checksum of each. bbolt has no checksums for data, so a damaged key would
// otherwise end a scan early, or misdirect a search. After damage it returns nil keys, and err is set.
type cursor struct {
	bolt *bolt.Cursor
	err  error
}

func newCursor(tx *bolt.Tx, bucket []byte) *cursor { return &cursor{bolt: tx.Bucket(bucket).Cursor()} }

func (c *cursor) check(key, sealed []byte) (_, _ []byte) {
	if key != nil && c.err == nil {
		_, c.err = unseal(key, sealed)
	}
	if c.err != nil {
		return nil, nil
	}
	return key, sealed
}

func (c *cursor) next() (key, sealed []byte) { return c.check(c.bolt.Next()) }

// before returns the last record before target. To prove that no damaged key misdirected the search, it checks that
// this record and the next are valid, and lie on either side of target.
func (c *cursor) before(target []byte) (key, sealed []byte) {
	back := c.bolt.Prev
	after, _ := c.check(c.bolt.Seek(target))
	if after == nil {
		back = c.bolt.Last
	}
	key, sealed = c.check(back())
	if key != nil && bytes.Compare(key, target) >= 0 || after != nil && bytes.Compare(after, target) < 0 {
		c.err = fmt.Errorf("%w: the records around %.300q are out of order", ErrDamaged, target)
		return nil, nil
	}
	return key, sealed
}

// seek returns the first record at or after target.
func (c *cursor) seek(target []byte) (key, sealed []byte) {
	// bbolt cannot safely step back over pages that this transaction has emptied.
	if !c.bolt.Bucket().Writable() {
		if key, _ := c.before(target); key != nil {
			return c.next()
		}
	}
	return c.check(c.bolt.Seek(target))
}

// lookUp returns a sealed record, or nil if there is none. It fails if a damaged key could be hiding the record.
func lookUp(tx *bolt.Tx, bucket, key []byte) (sealed []byte, _ error) {
	if sealed := tx.Bucket(bucket).Get(key); sealed != nil {
		return sealed, nil
	}
	c := newCursor(tx, bucket)
	if found, sealed := c.seek(key); bytes.Equal(found, key) {
		return sealed, nil
	}
	return nil, c.err
}
