package repair

import (
	"context"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
)

// span is the offsets from one up to, and without, another.
type span struct{ from, until int64 }

func (s span) empty() bool { return s.from >= s.until }

func (s span) within(other span) span {
	return span{max(s.from, other.from), min(s.until, other.until)}
}

// run is the offsets that the log takes from one segment.
type run struct {
	span
	id           ids.SegmentID
	segmentBytes int64
}

// lineage is a partition along its surviving leader epochs, as a fetch sees it.
type lineage struct {
	catalog.View
	runs []run
	// gaps are the offsets in the view's range that no segment holds.
	gaps []span
	// unreadable is why one of the partition's manifests was left out.
	unreadable error
}

// withCatalog lends a read-only catalog that knows nothing yet.
func (s *Store) withCatalog(use func(*catalog.Catalog) error) error {
	dir, err := os.MkdirTemp("", "tiercel-repair-")
	if err != nil {
		return err
	}
	meta, err := metadata.Open(metadata.Options{Path: filepath.Join(dir, "metadata.db")})
	// The open file needs no name, and so not even kill -9 leaves it behind.
	_ = os.RemoveAll(dir)
	if err != nil {
		return err
	}
	defer meta.Close()
	known := catalog.New(catalog.Options{
		Uploader: segment.Uploader{Bucket: s.bucket}, Metadata: meta, ReadOnly: true,
		Health: new(storeclient.Health), Log: slog.New(slog.DiscardHandler),
		Interval: func() time.Duration { return math.MaxInt64 },
	})
	defer known.Close()
	return use(known)
}

// look reads a partition once, and leaves out the offsets from end on.
func (s *Store) look(ctx context.Context, p ids.Partition, end int64) (l lineage, err error) {
	err = s.withCatalog(func(known *catalog.Catalog) error {
		// Beside an unreadable manifest there is a view all the same.
		if l.View, err = known.View(ctx, p, false); err != nil && (len(l.History) == 0 || known.Unreadable(l.Partition) == nil) {
			return err
		}
		l.End, l.unreadable = max(min(l.End, end), l.Start), known.Unreadable(l.Partition)
		for offset := l.Start; offset < l.End; {
			place, ok, err := known.Seek(l.View, offset)
			if err != nil {
				return err
			}
			if !ok || place.From >= l.End {
				l.gaps = append(l.gaps, span{offset, l.End})
				break
			}
			if place.From > offset {
				l.gaps = append(l.gaps, span{offset, place.From})
			}
			offset = min(place.Until, l.End)
			if last := len(l.runs) - 1; last >= 0 && l.runs[last].id == place.ID && l.runs[last].until == place.From {
				l.runs[last].until = offset
			} else {
				l.runs = append(l.runs, run{span{place.From, offset}, place.ID, place.Metadata.SegmentSizeInBytes})
			}
		}
		return nil
	})
	return l, err
}

// lineage looks again if it finds gaps, since a listing that copies or deletes
// have crossed shows some that never were. lasting are those seen both times.
func (s *Store) lineage(ctx context.Context, p ids.Partition) (l lineage, lasting []span, err error) {
	first, err := s.look(ctx, p, math.MaxInt64)
	if err != nil || len(first.gaps) == 0 || first.gapsAreNormal() {
		return first, nil, err
	}
	if l, err = s.look(ctx, first.Partition, first.End); err != nil || l.gapsAreNormal() {
		return l, nil, err
	}
	for _, gap := range l.gaps {
		if slices.ContainsFunc(first.gaps, func(earlier span) bool { return !gap.within(earlier).empty() }) {
			lasting = append(lasting, gap)
		}
	}
	return l, lasting, nil
}

func (l lineage) gapsAreNormal() bool { return l.Compacted && l.unreadable == nil }
