package index

import (
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"sync"

	"github.com/tiercel/tiercel/localog/internal/files"
)

// Index is an index file, followed by entries that are still in memory. Adding
// an entry therefore costs no system call and cannot fail.
type Index struct {
	Format
	pool *files.Pool
	stem string // the path without its suffix
	base int64
	file *files.File

	staged    bool // the file has a temporary name until the first Sync
	needsTrim bool // the file may lack its header, or hold more than the stored entries

	mu      sync.Mutex
	stored  int64
	pending []Entry
}

// New returns an empty index, which replaces any file of its name at the first Sync.
func New(pool *files.Pool, stem string, base int64, format Format) *Index {
	file := pool.NewFile(stem + format.Suffix() + files.TempSuffix)
	return &Index{Format: format, pool: pool, stem: stem, base: base, file: file, staged: true, needsTrim: true}
}

// Open opens an index. If count is not negative, only that many entries are
// taken, and the rest go at the next Sync. A missing file is [ErrDamaged].
func Open(pool *files.Pool, stem string, base int64, format Format, count int64) (*Index, error) {
	path := stem + format.Suffix()
	info, err := pool.FS.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("%w: %s is missing", ErrDamaged, path)
	} else if err != nil {
		return nil, err
	}
	file := pool.File(path)
	n, whole, err := format.Count(file, info.Size())
	if err == nil && (n < count || count < 0 && !whole) {
		err = fmt.Errorf("%w: %s is cut short", ErrDamaged, path)
	}
	if err != nil {
		file.Retire()
		return nil, err
	}
	if count < 0 {
		count = n
	}
	return &Index{Format: format, pool: pool, stem: stem, base: base, file: file, stored: count, needsTrim: n > count || !whole}, nil
}

// Path returns the file's name once it is synced.
func (x *Index) Path() string { return x.stem + x.Suffix() }

// Staged reports whether Sync has yet to give the file its name.
func (x *Index) Staged() bool { return x.staged }

// Add appends an entry.
func (x *Index) Add(e Entry) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.pending = append(x.pending, e)
}

func (x *Index) view() (stored int64, pending []Entry) {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.stored, x.pending
}

// Len returns the number of entries.
func (x *Index) Len() int64 {
	stored, pending := x.view()
	return stored + int64(len(pending))
}

// At returns entry number n, which must exist.
func (x *Index) At(n int64) (Entry, error) {
	stored, pending := x.view()
	if n >= stored {
		return pending[n-stored], nil
	}
	var entry [1]Entry
	err := x.Read(x.file, x.base, n, entry[:])
	return entry[0], err
}

// Spill writes the pending entries to the file, without a sync, if there are at least that many.
func (x *Index) Spill(entries int) error {
	stored, pending := x.view()
	if len(pending) < entries {
		return nil
	}
	if x.needsTrim {
		if x.Wide && x.staged {
			if err := x.file.WriteAt(0, x.header()); err != nil {
				return err
			}
		}
		if err := x.file.Truncate(x.position(stored)); err != nil {
			return err
		}
		x.needsTrim = false
	}
	if len(pending) == 0 {
		return nil
	}
	raw, err := x.encode(pending, x.base)
	if err != nil {
		return err
	}
	if err := x.file.WriteAt(x.position(stored), raw); err != nil {
		return err
	}
	x.mu.Lock()
	defer x.mu.Unlock()
	x.stored += int64(len(pending))
	x.pending = slices.Clone(x.pending[len(pending):])
	return nil
}

// Sync makes the entries durable. If the index was staged, the caller must then sync the directory.
func (x *Index) Sync() error {
	if err := x.Spill(0); err != nil {
		return err
	}
	if err := x.file.Sync(); err != nil {
		return err
	}
	if err := x.file.Rename(x.Path()); err != nil {
		return err
	}
	x.staged = false
	return nil
}

// Convert returns a synced copy in the other width. The caller must sync the directory.
func (x *Index) Convert() (*Index, error) {
	const step = 16 << 10
	other := New(x.pool, x.stem, x.base, Format{Time: x.Time, Wide: !x.Wide})
	stored, pending := x.view()
	var err error
	for n := int64(0); n < stored && err == nil; n += step {
		other.pending = make([]Entry, min(step, stored-n))
		err = x.Read(x.file, x.base, n, other.pending)
		if err == nil {
			err = other.Spill(0)
		}
	}
	if err == nil {
		other.pending = slices.Clone(pending)
		err = other.Sync()
	}
	if err != nil {
		return nil, errors.Join(err, other.Remove())
	}
	return other, nil
}

// CloseIfIdle closes the descriptor until it is next needed.
func (x *Index) CloseIfIdle() { x.file.CloseIfIdle() }

// Close closes the index without a sync. A staged file is removed.
func (x *Index) Close() {
	x.file.Retire()
	if x.staged {
		_ = x.Remove() // the next open clears away temporary files
	}
}

// Remove closes the index and deletes its file.
func (x *Index) Remove() error { return x.file.Remove() }
