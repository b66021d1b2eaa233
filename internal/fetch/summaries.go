package fetch

import (
	"cmp"
	"context"
	"errors"
	"io"
	"math"
	"slices"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/txn"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// This file finds the summary of the transactions around an offset. The sources, cheapest first, are the
// metadata's flag that a segment has none, the segment's manifest, Kafka's indexes, and a scan of the
// batches' headers.

const (
	// maxSummaryEntries splits a segment with more transactions into several runs, so that memory stays bounded.
	maxSummaryEntries = 8192
	// localRunBytes bounds one scan of the disk.
	localRunBytes     = 64 << 20
	summaryCacheBytes = 16 << 20
)

// run is the summary of the transactions in a range of consecutive batches, which ends before the offset
// until.
type run struct {
	*txn.Summary
	until int64
}

func (r run) weight() int64 { return 256 + 32*int64(r.Len()) }

var noTransactions = new(txn.Summary)

// runKey identifies a run in the cache.
type runKey struct {
	// segment has no id for the local log.
	segment ids.SegmentID
	// from is -1 for Kafka's indexes. until is the furthest that the run may reach.
	from, until int64
	// epoch is a hosted log's newest leader epoch. Adoption changes it, and may reuse offsets for other
	// records.
	epoch int32
}

// runAt returns a run that contains an offset. The run may begin before it.
func (r *Reader) runAt(ctx context.Context, l log, offset int64) (run, error) {
	if l.hosted != nil && offset >= l.localStart {
		segments := l.hosted.Local.Segments()
		i, _ := slices.BinarySearchFunc(segments, offset+1, func(s localog.SegmentInfo, o int64) int { return cmp.Compare(s.BaseOffset, o) })
		key := runKey{segment: ids.SegmentID{Partition: l.Partition}, epoch: l.History[len(l.History)-1].Epoch}
		key.from = max(segments[max(i-1, 0)].BaseOffset, l.localStart)
		found, err := r.scanUpTo(ctx, key, offset, func(_ context.Context, from int64) (run, error) { return scanLocal(l, from) })
		// If the offset's segment has left the disk since l was opened, that scan failed or was of a later segment.
		l = hostedLog(l.hosted)
		if offset >= l.localStart {
			return found, err
		}
	}
	place, err := r.Tier.Catalog.Locate(ctx, l.View, offset)
	if err != nil {
		return run{}, err
	}
	return r.runOf(ctx, l, place)
}

// runOf returns a run that contains place.From.
func (r *Reader) runOf(ctx context.Context, l log, place catalog.Place) (run, error) {
	if place.NoTransactions {
		return run{noTransactions, place.Until}, nil
	}
	place, err := r.acrossEpochs(l, place)
	if err != nil {
		return run{}, err
	}
	stored, err := r.openPlace(ctx, place)
	if err != nil {
		return run{}, err
	}
	// The manifest and Kafka's indexes describe the whole segment. They cannot be used if only part of it
	// is in the log, because they may include markers from a leader epoch that was lost.
	if place.Until > stored.EndOffset {
		if stored.Transactions != nil {
			return run{stored.Transactions, place.Until}, nil
		}
		if indexed, err := r.kafkaIndexes(ctx, stored); err != nil || indexed.until > 0 {
			return indexed, err
		}
	}
	key := runKey{segment: place.ID, from: stored.StartOffset, until: place.Until}
	return r.scanUpTo(ctx, key, place.From, func(ctx context.Context, from int64) (run, error) {
		scanned, err := scanRemote(ctx, stored, from, place.Until)
		if err == nil && scanned.Len() == 0 && from == stored.StartOffset && scanned.until > stored.EndOffset {
			err = r.Tier.Catalog.NoteNoTransactions(ctx, place.ID)
		}
		return scanned, err
	})
}

// acrossEpochs extends a place, which covers one leader epoch, over the same segment's later epochs.
func (r *Reader) acrossEpochs(l log, place catalog.Place) (catalog.Place, error) {
	for place.Until <= place.Metadata.EndOffset {
		next, ok, err := r.Tier.Catalog.Seek(l.View, place.Until)
		if err != nil || !ok || next.ID != place.ID || next.From != place.Until {
			return place, err
		}
		place.Until = next.Until
	}
	return place, nil
}

// scanUpTo returns the run that contains offset. It steps through the segment's runs from the first, so
// that every reader uses the same boundaries, and so the same cache entries.
func (r *Reader) scanUpTo(ctx context.Context, key runKey, offset int64, scan func(context.Context, int64) (run, error)) (run, error) {
	for {
		from := key.from
		found, err := r.runs.Get(ctx, key, func(ctx context.Context) (run, error) { return scan(ctx, from) })
		if err != nil || found.until > offset {
			return found, err
		}
		key.from = found.until
	}
}

// kafkaIndexes makes a run from a segment's producer snapshot and transaction index. Its Summary is nil if
// the snapshot is missing or unusable. Its until is 0 if the list of aborted transactions may be
// incomplete.
func (r *Reader) kafkaIndexes(ctx context.Context, stored *cache.Segment) (run, error) {
	if stored.Owner == segment.OwnerHosted {
		return run{}, nil // A hosted log's snapshots have only its idempotent producers.
	}
	found, err := r.runs.Get(ctx, runKey{segment: stored.SegmentID(), from: -1}, func(ctx context.Context) (run, error) {
		summary, transactional := &txn.Summary{Global: true}, false
		snapshot, err := stored.Index(ctx, pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT)
		if err == nil {
			err = kafkafile.ReadSnapshot(io.NewSectionReader(snapshot, 0, snapshot.Size()), func(p kafkafile.ProducerState) error {
				transactional = transactional || p.CoordinatorEpoch >= 0
				if p.TransactionFirstOffset >= 0 {
					summary.Open = append(summary.Open, txn.Open{ProducerID: p.ProducerID, FirstOffset: p.TransactionFirstOffset})
				}
				return checkSize(summary)
			})
		}
		if unusable(err) {
			return run{Summary: noTransactions}, nil
		} else if err != nil {
			return run{}, err
		}
		slices.SortFunc(summary.Open, func(a, b txn.Open) int { return cmp.Compare(a.ProducerID, b.ProducerID) })
		aborts, err := stored.Index(ctx, pb.IndexType_INDEX_TYPE_TRANSACTION)
		if err == nil {
			err = kafkafile.ReadTxnIndex(io.NewSectionReader(aborts, 0, aborts.Size()), func(a kafkafile.AbortedTransaction) error {
				if a.Version != 0 || a.FirstOffset > a.LastOffset || a.LastOffset < stored.StartOffset || a.LastOffset > stored.EndOffset {
					return kafkafile.ErrFormat
				}
				summary.Aborted = append(summary.Aborted, txn.Aborted{ProducerID: a.ProducerID, FirstOffset: a.FirstOffset, MarkerOffset: a.LastOffset})
				return checkSize(summary)
			})
		}
		switch {
		// Kafka writes no transaction index for a segment without aborts, but a caller may also have left
		// the index out. So a missing index is trusted only if no producer has ended a transaction, or if another
		// plugin stored the segment, since only Kafka calls those.
		case err == nil, errors.Is(err, segment.ErrNoIndex) && (!transactional || stored.Foreign != nil):
			return run{summary, stored.EndOffset + 1}, nil
		case unusable(err):
			return run{Summary: summary}, nil
		}
		return run{}, err
	})
	if err == nil && !found.Global {
		found.Summary = nil
	}
	return found, err
}

var errTooMany = errors.New("too many transactions for one summary")

func checkSize(s *txn.Summary) error {
	if s.Len() > maxSummaryEntries {
		return errTooMany
	}
	return nil
}

// unusable reports whether an index is missing, damaged or too large. The caller then scans the batches
// instead.
func unusable(err error) bool {
	return errors.Is(err, segment.ErrNoIndex) || errors.Is(err, kafkafile.ErrFormat) || errors.Is(err, errTooMany)
}

func scanRemote(ctx context.Context, stored *cache.Segment, from, until int64) (run, error) {
	position, err := stored.Seek(ctx, segment.Offset(from))
	if err != nil {
		return run{}, err
	}
	return scanBatches(stored.Log(ctx, position, stored.Size), position, stored.Size, from, until)
}

func scanLocal(l log, from int64) (run, error) {
	batches, err := l.hosted.Local.Read(from, localog.ReadOptions{MaxBytes: localRunBytes, AtLeastOne: true})
	if err != nil {
		return run{}, err
	}
	defer batches.Close()
	if batches.NextOffset() <= from {
		return run{}, errkind.Unavailable.Errorf("%s was cut short at offset %d while it was read", l.Partition, from)
	}
	return scanBatches(batches, 0, batches.Size(), from, batches.NextOffset())
}

// scanBatches summarizes the batches in the bytes [position, end) that have offsets in [from, until).
func scanBatches(log io.ReaderAt, position, end, from, until int64) (run, error) {
	// A marker is read whole, so that its checksum can be checked.
	const maxMarkerBytes = math.MaxUint8
	var builder txn.Builder
	for buffer := make([]byte, maxMarkerBytes); position < end; {
		head := buffer[:min(maxMarkerBytes, end-position)]
		if n, err := log.ReadAt(head, position); n < len(head) {
			return run{}, err
		}
		h, err := batch.ParseHeader(head)
		if err == nil && h.IsControl() && h.Size <= maxMarkerBytes {
			_, err = batch.Verify(head)
		}
		switch {
		case err != nil:
			return run{}, errkind.DataLoss.Errorf("a batch after offset %d is damaged: %w", from, err)
		case h.BaseOffset >= until:
			return run{builder.Summary(), until}, nil
		case h.LastOffset() < from:
		case builder.Len() >= maxSummaryEntries:
			return run{builder.Summary(), h.BaseOffset}, nil
		default:
			builder.Add(h, head[min(batch.HeaderSize, len(head)):])
		}
		position += h.Size
	}
	return run{builder.Summary(), until}, nil
}
