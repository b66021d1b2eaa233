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

// span is a range of offsets that includes from and excludes until.
type span struct{ from, until int64 }

func (s span) empty() bool { return s.from >= s.until }

func (s span) within(other span) span {
	return span{max(s.from, other.from), min(s.until, other.until)}
}

// run is a range of offsets that the log reads from one segment.
type run struct {
	span
	id             ids.SegmentID
	segmentBytes   int64
	maxTimestampMs int64
}

// lineage is a partition's log as a fetch sees it: without the records that a leader change has discarded.
type lineage struct {
	catalog.View
	runs []run
	// gaps are the offsets in the view's range that no segment holds.
	gaps []span
	// unreadable is why one of the partition's manifests was left out.
	unreadable error
}

// withCatalog calls use with a temporary read-only catalog, which starts empty.
func (s *Store) withCatalog(use func(*catalog.Catalog) error) error {
	dir, err := os.MkdirTemp("", "tiercel-repair-")
	if err != nil {
		return err
	}
	meta, err := metadata.Open(metadata.Options{Path: filepath.Join(dir, "metadata.db")})
	// The file is unlinked while it is open, so that not even kill -9 leaves it behind.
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

// readLineage reads a partition from the bucket once, and leaves out the offsets from end on.
func (s *Store) readLineage(ctx context.Context, p ids.Partition, end int64) (l lineage, err error) {
	err = s.withCatalog(func(known *catalog.Catalog) error {
		// If one manifest is unreadable, View returns an error together with a view of the other segments.
		l.View, err = known.View(ctx, p, false)
		if err != nil && (len(l.History) == 0 || known.Unreadable(l.Partition) == nil) {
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
				l.runs = append(l.runs, run{span{place.From, offset}, place.ID, place.Metadata.SegmentSizeInBytes, place.Metadata.MaxTimestampMs})
			}
		}
		return nil
	})
	return l, err
}

// lineage reads a partition, and reads it again if it has gaps, because a listing that overlaps a copy or a delete can
// show a gap that never existed. lasting has the gaps that both reads found.
func (s *Store) lineage(ctx context.Context, p ids.Partition) (l lineage, lasting []span, err error) {
	first, err := s.readLineage(ctx, p, math.MaxInt64)
	if err != nil || len(first.gaps) == 0 || first.gapsAreNormal() {
		return first, nil, err
	}
	l, err = s.readLineage(ctx, first.Partition, first.End)
	if err != nil || l.gapsAreNormal() {
		return l, nil, err
	}
	for _, gap := range l.gaps {
		if slices.ContainsFunc(first.gaps, func(earlier span) bool { return !gap.within(earlier).empty() }) {
			lasting = append(lasting, gap)
		}
	}
	return l, lasting, nil
}

// gapsAreNormal reports whether compaction explains any gap.
func (l lineage) gapsAreNormal() bool { return l.Compacted && l.unreadable == nil }
