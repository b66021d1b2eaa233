package segment

import (
	"encoding/binary"
	"fmt"
	"sort"
)

// EntryBytes is the size of an entry in the chunk table.
const EntryBytes = 44

const flagCompressed = 1

// Mark is a place to start reading whole batches.
type Mark struct {
	// BatchPosition is that of the first batch to start in the chunk or after
	// it, or the log's size if there is none.
	BatchPosition int64
	// NextOffset follows the last offset before BatchPosition.
	NextOffset int64
	// MaxTimestampBefore is the largest timestamp before BatchPosition.
	MaxTimestampBefore int64
}

// Page is a verified page of the chunk table.
type Page []byte

func appendEntry(page Page, b Block, m Mark) Page {
	var flags uint32
	if b.Compressed {
		flags = flagCompressed
	}
	be := binary.BigEndian
	page = be.AppendUint64(page, uint64(b.Position))
	page = be.AppendUint32(page, uint32(b.Size))
	page = be.AppendUint32(page, b.CRC32C)
	page = be.AppendUint32(page, flags)
	page = be.AppendUint64(page, uint64(m.BatchPosition))
	page = be.AppendUint64(page, uint64(m.NextOffset))
	return be.AppendUint64(page, uint64(m.MaxTimestampBefore))
}

// Len is the number of entries.
func (p Page) Len() int64 { return int64(len(p) / EntryBytes) }

// Block returns where chunk i of the page is stored.
func (p Page) Block(i int64) Block {
	e, be := p[i*EntryBytes:], binary.BigEndian
	return Block{int64(be.Uint64(e)), int64(be.Uint32(e[8:])), be.Uint32(e[12:]), be.Uint32(e[16:])&flagCompressed != 0}
}

func (p Page) mark(i int64) Mark {
	e, be := p[i*EntryBytes+20:], binary.BigEndian
	return Mark{int64(be.Uint64(e)), int64(be.Uint64(e[8:])), int64(be.Uint64(e[16:]))}
}

func (p Page) check(m *Manifest) error {
	for i := range p.Len() {
		b, mark := p.Block(i), p.mark(i)
		if b.Position < 0 || b.Size < 1 || b.Size > BufferBytes || b.Position > m.DataBytes-b.Size ||
			mark.BatchPosition < 0 || mark.BatchPosition > m.Size {
			return fmt.Errorf("entry %d points outside the segment", i)
		}
	}
	return nil
}

// Target reports whether the batch that is sought lies before a mark. It must be false for the marks up to some point,
// and true after it.
type Target func(Mark) bool

// Offset seeks the batch that holds an offset.
func Offset(offset int64) Target { return func(m Mark) bool { return m.NextOffset > offset } }

// Timestamp seeks the first batch that reaches a timestamp.
func Timestamp(ms int64) Target { return func(m Mark) bool { return m.MaxTimestampBefore >= ms } }

// PageFor returns the number of the page to Seek in.
func (m *Manifest) PageFor(passed Target) int64 {
	return int64(max(sort.Search(len(m.Pages), func(i int) bool {
		return passed(Mark{NextOffset: m.Pages[i].NextOffset, MaxTimestampBefore: m.Pages[i].MaxTimestampBefore})
	})-1, 0))
}

// Seek returns the position of a batch at or before the target, and less than
// a chunk before it.
func (p Page) Seek(passed Target) int64 { return p.mark(p.search(passed)).BatchPosition }

func (p Page) search(passed Target) int64 {
	return int64(max(sort.Search(int(p.Len()), func(i int) bool { return passed(p.mark(int64(i))) })-1, 0))
}
