package hosted

import (
	"errors"
	"io"

	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// batchRange is what this package needs of a *localog.Range.
type batchRange interface {
	io.ReadCloser
	io.ReaderAt
	Size() int64
	NextOffset() int64
}

func (logDirs) read(local localLog, offset, maxBytes int64) (batchRange, error) {
	log := local.(interface {
		Read(int64, localog.ReadOptions) (*localog.Range, error)
	})
	return log.Read(offset, localog.ReadOptions{MaxBytes: maxBytes, AtLeastOne: true})
}

// located is batches on the disk. They must be closed, unless Size is 0.
type located struct {
	tail.Batches
	io.Closer
}

// locate finds the batches from an offset on, and syncs them: the bucket must never have a
// record that a power loss could take from the disk. It finds none that have just been tiered.
func (l *Log) locate(from int64) (found located, err error) {
	t := &l.tail
	t.mu.Lock()
	synced, written := t.synced, t.pieceUntil
	if n := len(t.arrivals); n > 0 {
		written = t.arrivals[n-1].next
	}
	t.mu.Unlock()
	// An append cannot be read while it waits for its sync.
	if l.local.Offsets().End <= from && written > from {
		if err := l.local.Sync(); err != nil {
			return found, err
		}
	}
	end := l.local.Offsets().End
	r, err := l.logs.disk.read(l.local, from, l.logs.pieceBytes+l.logs.pieceBytes/4)
	if errors.Is(err, localog.ErrOutOfRange) && l.state().End() > from {
		t.update(func() { t.stored = max(t.stored, l.state().End()) })
		return found, nil
	} else if err != nil {
		return found, err
	}
	if r.Size() == 0 {
		// If there are offsets before end, their records were cut out.
		t.update(func() { t.wanted, t.pieceUntil = min(t.wanted, from), min(t.pieceUntil, from); t.dropArrivals(end) })
		return found, r.Close()
	}
	if r.NextOffset() > synced {
		if err := l.local.Sync(); err != nil {
			return found, errors.Join(err, r.Close())
		}
	}
	found = located{tail.Batches{Base: from, Next: r.NextOffset(), Size: r.Size(), Reader: r}, r}
	for _, s := range l.local.Segments() {
		if s.BaseOffset < found.Next {
			found.Segment = s.BaseOffset
		}
	}
	return found, nil
}

// lastCRC returns the checksum of the batch that ends just before next, or 0 if there is none.
func (l *Log) lastCRC(next int64) (uint32, error) {
	r, err := l.logs.disk.read(l.local, next-1, 0)
	if err != nil {
		return 0, err
	}
	defer r.Close()
	if r.Size() == 0 || r.NextOffset() != next {
		return 0, nil
	}
	head := make([]byte, min(batch.HeaderSize, r.Size()))
	if n, err := r.ReadAt(head, 0); n < len(head) {
		return 0, err
	}
	h, err := batch.ParseHeader(head)
	return h.CRC, err
}
