package fetch

import (
	"context"
	"slices"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/txn"
)

// rememberedLogs is how many logs' open transactions are kept between fetches.
const rememberedLogs = 20_000

// openTransactions has a log's transactions that are open at an offset. The log's lock in logLocks guards
// it.
type openTransactions struct {
	// history and segments are the log's leader epochs, and the count and total bytes of its segments, when
	// this was computed. If they change, it is out of date.
	history  ids.History
	segments [2]int64
	// open maps a producer id to the first offset of its transaction that is still open at offset.
	open   map[int64]int64
	offset int64
}

// findStable sets a log's last stable offset: the first offset of the oldest transaction that is open at
// the log's end, or else that end. If ctx ends, the next call resumes where this one stopped.
func (r *Reader) findStable(ctx context.Context, l *log) error {
	l.stable = l.Start // Nothing may be read if this fails.
	unlock, err := r.logLocks.Lock(ctx, l.Partition)
	if err != nil {
		return err
	}
	defer unlock()
	known, err := r.openTransactionsOf(ctx, *l)
	if err != nil {
		return err
	}
	for known.offset < l.End {
		next, err := r.nextRun(ctx, *l, known)
		if err != nil {
			return err
		}
		next.Advance(known.open, known.offset)
		known.offset = next.until
	}
	l.stable, l.markersEnd = max(known.oldest(l.End), l.Start), known.offset
	return nil
}

// oldest returns the lowest first offset of an open transaction, if that is below bound.
func (s *openTransactions) oldest(bound int64) int64 {
	for _, first := range s.open {
		bound = min(bound, first)
	}
	return bound
}

// openTransactionsOf returns the cached state of a log, or a new one if the log may have changed other than
// by growing. A broker's segments can be added and deleted at any offset, so any change to them counts.
func (r *Reader) openTransactionsOf(ctx context.Context, l log) (*openTransactions, error) {
	var segments [2]int64
	if !l.Hosted {
		recorded, err := r.Tier.Catalog.Recorded(l.Partition, false)
		if err != nil {
			return nil, err
		}
		segments = [2]int64{recorded.Segments, recorded.Bytes}
	}
	known, ok := r.transactions.Get(l.Partition)
	// No client can end an open transaction in a hosted log. It stops blocking readers only when retention
	// has removed its records, so start again if its first offset has been deleted.
	if ok && known.segments == segments && slices.Equal(known.history, l.History) && known.offset >= l.Start &&
		(l.hosted == nil || known.oldest(l.End) >= l.Start) {
		return known, nil
	}
	known = &openTransactions{history: l.History, segments: segments, open: map[int64]int64{}, offset: l.Start}
	if err := r.startFromSnapshot(ctx, l, known); err != nil {
		return nil, err
	}
	r.transactions.Add(l.Partition, known)
	return known, nil
}

// startFromSnapshot skips to the end of the newest segment with a producer snapshot, which lists
// every open transaction. It makes no request for segments that are known to have no transactions, or no snapshot.
func (r *Reader) startFromSnapshot(ctx context.Context, l log, known *openTransactions) error {
	var candidates []catalog.Place
	for offset := l.Start; offset < l.localStart; {
		place, ok, err := r.Tier.Catalog.Seek(l.View, offset)
		if err != nil {
			return err
		} else if !ok {
			break
		}
		mayHaveSnapshot := !place.NoTransactions && place.TransactionOutline == ""
		if mayHaveSnapshot && place.Until > place.Metadata.EndOffset && place.Until <= l.End {
			candidates = append(candidates, catalog.Place{ID: place.ID, Until: place.Until})
		}
		offset = place.Until
	}
	for _, place := range slices.Backward(candidates) {
		stored, err := r.openPlace(ctx, place)
		if err != nil {
			return err
		}
		indexed, err := r.kafkaIndexes(ctx, stored)
		if err != nil {
			return err
		}
		if indexed.Summary == nil {
			continue
		}
		indexed.Advance(known.open, place.Until)
		// Where the segment's own batches disagree with the snapshot, they are right.
		if stored.Transactions != nil {
			stored.Transactions.Advance(known.open, place.Until)
		}
		known.offset = place.Until
		break
	}
	return nil
}

// nextRun returns the run at known.offset. It passes over a hole in the log only if
// no transaction is open, since the hole may have held its marker.
func (r *Reader) nextRun(ctx context.Context, l log, known *openTransactions) (run, error) {
	place, ok, err := r.Tier.Catalog.Seek(l.View, known.offset)
	switch here := ok && place.From == known.offset; {
	case err != nil:
		return run{}, err
	case here && place.NoTransactions:
		return run{noTransactions, place.Until}, nil
	case here && place.TransactionOutline != "" && known.offset == place.Metadata.StartOffset:
		// An outline describes the whole segment, and so serves only if all of that is in the log.
		place, err = r.acrossEpochs(l, place)
		if outline := txn.ParseOutline(place.TransactionOutline); err != nil || outline != nil && place.Until > place.Metadata.EndOffset {
			return run{outline, place.Until}, err
		}
	case known.offset >= l.localStart:
		scanned, err := scanLocal(l, known.offset)
		if now := hostedLog(l.hosted); err != nil && known.offset < now.localStart {
			return r.runAt(ctx, now, known.offset) // The segment has left the disk since l was opened.
		}
		return scanned, err
	case !here && len(known.open) == 0:
		if !ok {
			place.From = l.localStart
		}
		return run{noTransactions, min(place.From, l.localStart)}, nil
	}
	return r.runAt(ctx, l, known.offset)
}

// abortedIn returns the aborted transactions that overlap the offsets [from, until), which must all be
// stable. A transaction that spans segments is listed once for each.
func (r *Reader) abortedIn(ctx context.Context, l log, from, until int64) (aborted []txn.Aborted, _ error) {
	for from < until {
		here, err := r.runAt(ctx, l, from)
		if err != nil {
			return nil, err
		}
		for _, a := range here.Aborted {
			if a.MarkerOffset >= from && a.FirstOffset < until {
				aborted = append(aborted, a)
			}
		}
		for _, open := range here.Open {
			if open.FirstOffset >= until {
				continue
			}
			abort, err := r.findAbort(ctx, l, open, here.until)
			if err != nil {
				return nil, err
			}
			if abort != nil {
				aborted = append(aborted, txn.Aborted{ProducerID: open.ProducerID, FirstOffset: open.FirstOffset, MarkerOffset: abort.MarkerOffset})
			}
		}
		from = here.until
	}
	return aborted, nil
}

// findAbort searches from an offset for the marker of a transaction that is open there. It returns nil if
// the transaction was committed.
func (r *Reader) findAbort(ctx context.Context, l log, open txn.Open, offset int64) (*txn.Aborted, error) {
	for offset < l.markersEnd {
		next, err := r.runAt(ctx, l, offset)
		if err != nil {
			return nil, err
		}
		ended, abort := next.Outcome(open.ProducerID, offset)
		if err := r.checkMarkerKept(ctx, l, open, offset, abort); ended || err != nil {
			return abort, err
		}
		offset = next.until
	}
	return nil, errkind.Unavailable.Errorf("the transaction of producer %d at offset %d of %s has no marker, though a later snapshot has it closed",
		open.ProducerID, open.FirstOffset, l.Partition)
}

// checkMarkerKept fails if a transaction was aborted at or after an offset, and the compacted copy that is read
// there lacks the marker. Its records then come from an earlier copy, and a client would take them as committed.
func (r *Reader) checkMarkerKept(ctx context.Context, l log, open txn.Open, offset int64, found *txn.Aborted) error {
	place, _, err := r.Tier.Catalog.Seek(l.View, offset)
	if err != nil || place.WholeCopy.ID.IsZero() {
		return err
	}
	record, err := r.Tier.Catalog.Record(place.WholeCopy)
	if err != nil || record.Metadata == nil {
		return err
	}
	whole, err := r.runOf(ctx, l, catalog.Place{Segment: record, ID: place.WholeCopy, From: offset, Until: record.Metadata.EndOffset + 1})
	if err != nil {
		return err
	}
	_, abort := whole.Outcome(open.ProducerID, offset)
	if abort == nil || abort.MarkerOffset >= place.Until || found != nil && found.MarkerOffset == abort.MarkerOffset {
		return nil
	}
	return errkind.DataLoss.Errorf("the transaction at offset %d of %s was aborted, but compaction removed its abort marker from segment %s: "+
		"delete that segment, so that the earlier copy is read", open.FirstOffset, l.Partition, place.ID.ID)
}

// noteAborted adds to the next frame the aborted transactions that overlap the offsets [from, until).
// Clients pair each entry with one marker, so no transaction is listed twice.
func (t *transfer) noteAborted(from, until int64) error {
	if !t.ReadCommitted {
		return nil
	}
	aborted, err := t.abortedIn(t.ctx, t.log, from, until)
	for _, a := range aborted {
		if !t.listed[a.MarkerOffset] {
			if t.listed == nil {
				t.listed = map[int64]bool{}
			}
			t.listed[a.MarkerOffset] = true
			t.aborted = append(t.aborted, a)
		}
	}
	return err
}
