package producers

import (
	"cmp"
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog"
)

// snapshot describes the producers of the batches before an offset.
type snapshot struct {
	offset  int64
	content []byte
}

func (l *Log) path(offset int64) string {
	return filepath.Join(l.Dir(), kafkafile.Name(offset, kafkafile.Snapshot))
}

// list finds the snapshots, and removes any that is unfinished or past the log's end. The caller holds both locks.
func (l *Log) list() error {
	if l.listed {
		return nil
	}
	names, err := durable.Disk.List(l.Dir())
	end := l.Offsets().End
	l.saved = nil
	for _, name := range names {
		switch offset, suffix, _ := kafkafile.ParseName(name); {
		case suffix == kafkafile.Snapshot && offset <= end:
			l.saved = append(l.saved, offset)
		case suffix == kafkafile.Snapshot, suffix == kafkafile.Snapshot+durable.TemporarySuffix:
			err = errors.Join(err, os.Remove(filepath.Join(l.Dir(), name)), durable.SyncDir(l.Dir()))
		}
	}
	l.listed = err == nil
	return err
}

// noteSealed takes a snapshot for each segment that has ended since the last one, up to an offset.
// The caller holds mu, and has noted no batch after those segments.
func (l *Log) noteSealed(until int64) {
	var content []byte
	for _, s := range l.Segments() {
		if s.BaseOffset > l.sealedEnd && s.BaseOffset <= until {
			if content == nil {
				content = l.table.snapshot()
			}
			l.unsaved, l.sealedEnd = append(l.unsaved, snapshot{s.BaseOffset, content}), s.BaseOffset
		}
	}
}

// SnapshotThrough returns once recovery needs no batch before an offset, and
// each segment that ends there or earlier has its snapshot beside it.
func (l *Log) SnapshotThrough(offset int64) error {
	l.filesMu.Lock()
	defer l.filesMu.Unlock()
	covered := func() bool {
		l.mu.Lock()
		defer l.mu.Unlock()
		return l.list() == nil && (len(l.saved) == 0 || l.saved[len(l.saved)-1] >= offset)
	}
	if covered() {
		return nil
	}
	// Damage further on does not matter.
	if err := l.save(); err != nil && !covered() {
		return err
	}
	return nil
}

func (l *Log) saveInBackground(context.Context) error {
	if err := l.SnapshotThrough(l.Offsets().End); l.Err() == nil {
		return err
	}
	return nil
}

// prepare loads the table, and writes the snapshots that an append must wait for.
func (l *Log) prepare() error {
	l.filesMu.Lock()
	defer l.filesMu.Unlock()
	l.mu.Lock()
	err := l.load()
	waiting := len(l.saved) == 0 || len(l.unsaved) >= maxUnsaved
	l.mu.Unlock()
	if err != nil || !waiting {
		return err
	}
	return l.save()
}

// save writes the snapshots of sealed segments, oldest first, and then one at the log's
// end. So a snapshot shows that all earlier ones were written. The caller holds filesMu.
func (l *Log) save() error {
	l.mu.Lock()
	loadErr := l.load()
	var latest []snapshot
	if loadErr == nil {
		end := max(l.Offsets().End, l.tableEnd)
		l.noteSealed(end)
		latest = append(latest, snapshot{end, l.table.snapshot()})
	}
	sealed := slices.Clone(l.unsaved)
	l.mu.Unlock()

	// After a power loss, a snapshot must not describe batches that are gone.
	if err := l.Sync(); err != nil {
		return err
	}
	for i, s := range slices.Concat(sealed, latest) {
		if err := l.write(s); err != nil {
			return err
		}
		if i < len(sealed) {
			l.mu.Lock()
			l.unsaved = slices.Delete(l.unsaved, 0, 1)
			l.mu.Unlock()
		}
	}
	return errors.Join(loadErr, l.prune())
}

// write never replaces a file: a copy of its segment that is resumed must find the same bytes.
func (l *Log) write(s snapshot) error {
	i, exists := slices.BinarySearch(l.saved, s.offset)
	if exists {
		return nil
	}
	if err := durable.WriteFile(l.path(s.offset), s.content); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.saved = slices.Insert(l.saved, i, s.offset)
	return nil
}

// prune keeps the newest snapshot, and those at which a local segment begins.
func (l *Log) prune() (err error) {
	segments := l.Segments()
	l.mu.Lock()
	var stale []int64
	newest := slices.Max(append(l.saved, -1))
	l.saved = slices.DeleteFunc(l.saved, func(offset int64) bool {
		_, begins := slices.BinarySearchFunc(segments, offset, func(s localog.SegmentInfo, offset int64) int {
			return cmp.Compare(s.BaseOffset, offset)
		})
		if !begins && offset < newest {
			stale = append(stale, offset)
		}
		return !begins && offset < newest
	})
	l.mu.Unlock()
	for _, offset := range stale {
		if removal := os.Remove(l.path(offset)); !errors.Is(removal, fs.ErrNotExist) {
			err = errors.Join(err, removal)
		}
	}
	return err
}
