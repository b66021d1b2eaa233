package fetch

import (
	"context"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
)

// maxDecodedBatchBytes is the largest batch that a search by timestamp opens. For
// a larger one it answers with the batch's first offset, so that no record is skipped.
const maxDecodedBatchBytes = 64 << 20

// Offsets are a log's offsets across both tiers.
type Offsets struct {
	TopicID                ids.ID
	Start, LocalStart, End int64
	// LastStable is End, unless read_committed was asked for.
	LastStable int64
	// Found is the first record at or after the timestamp, if there is one.
	Found            *int64
	FoundTimestampMs int64
	// TieredEnd follows the last offset that has reached the bucket.
	TieredEnd int64
	// Hosted is true for a log that some sidecar hosts. Epochs are the log's leader epochs.
	Hosted bool
	Epochs ids.History
}

// match is the record that a search found.
type match struct{ offset, timestampMs int64 }

var noMatch = match{-1, -1}

// Offsets describes a log, and searches it if a timestamp is given. With
// readCommitted, it finds no record at or after the last stable offset.
func (r *Reader) Offsets(ctx context.Context, p ids.Partition, timestampMs *int64, readCommitted bool) (Offsets, error) {
	l, err := r.open(ctx, p, -1)
	found := noMatch
	// A segment may leave either tier during the search.
	for tries := 0; err == nil && timestampMs != nil; tries++ {
		found, err = r.search(ctx, l, *timestampMs)
		if l.hosted == nil && !errkind.NotFound.Has(err) {
			break
		}
		now, openErr := r.reopen(ctx, l)
		if now.Start == l.Start && (l.hosted == nil || now.localStart == l.localStart) && !errkind.NotFound.Has(err) {
			break
		}
		if l, err = now, openErr; err == nil && tries == rereads {
			err = errkind.Unavailable.Errorf("the segments of %s change faster than they can be searched", p)
		}
	}
	if err == nil && readCommitted {
		err = r.findStable(ctx, &l)
	}
	offsets := Offsets{TopicID: l.Partition.TopicID, Start: l.Start, LocalStart: l.localStart, End: l.End, LastStable: l.stable}
	offsets.TieredEnd, offsets.Hosted, offsets.Epochs = l.End, l.Hosted, l.History
	if l.hosted != nil {
		offsets.TieredEnd = l.hosted.View().End
	}
	if found.offset >= 0 && found.offset < l.stable {
		offsets.Found, offsets.FoundTimestampMs = &found.offset, found.timestampMs
	}
	return offsets, err
}

// search returns noMatch if every record is older.
func (r *Reader) search(ctx context.Context, l log, timestampMs int64) (match, error) {
	for offset := l.Start; offset < l.localStart; {
		place, err := r.Tier.Catalog.Locate(ctx, l.View, offset)
		if err != nil {
			return noMatch, err
		}
		if place.Metadata.MaxTimestampMs >= timestampMs {
			if found, err := r.searchPlace(ctx, place, timestampMs); err != nil || found.offset >= 0 {
				return found, err
			}
		}
		offset = place.Until
	}
	if l.hosted == nil {
		return noMatch, nil
	}
	offset, foundMs, err := l.hosted.Local.OffsetForTimestamp(timestampMs)
	return match{offset, foundMs}, err
}

func (r *Reader) searchPlace(ctx context.Context, place catalog.Place, timestampMs int64) (match, error) {
	stored, err := r.openPlace(ctx, place)
	if err != nil {
		return noMatch, err
	}
	byOffset, byTime := segment.Offset(place.From), segment.Timestamp(timestampMs)
	position, err := stored.Seek(ctx, func(m segment.Mark) bool { return byOffset(m) && byTime(m) })
	if err != nil {
		return noMatch, err
	}
	cursor := stored.Log(ctx, position, position+stored.ChunkBytes)
	for {
		var h batch.Header
		position, h, err = skip(cursor, position, func(h batch.Header) bool {
			return h.LastOffset() >= place.From && h.MaxTimestamp >= timestampMs || h.BaseOffset >= place.Until
		})
		if err != nil || h.Size == 0 || h.BaseOffset >= place.Until {
			return noMatch, err
		}
		if found, err := r.searchBatch(ctx, cursor, position, h, place.From, timestampMs); err != nil || found.offset >= 0 {
			return found, err
		}
		position += h.Size
	}
}

// searchBatch returns the first record at or after both an offset and a time, or noMatch.
func (r *Reader) searchBatch(
	ctx context.Context, cursor *cache.Cursor, position int64, h batch.Header, from, timestampMs int64,
) (match, error) {
	first := match{max(h.BaseOffset, from), h.MaxTimestamp}
	if h.Size > maxDecodedBatchBytes {
		return first, nil
	}
	release, err := r.Budget.Searches.Reserve(ctx, h.Size)
	if err != nil {
		return noMatch, err
	}
	defer release()
	data := make([]byte, h.Size)
	if _, err := cursor.ReadAt(data, position); err != nil {
		return noMatch, err
	}
	if offset, foundMs, err := batch.Search(data, from, timestampMs); err == nil {
		return match{offset, foundMs}, nil
	}
	// The bytes are as they were stored, but the records cannot be opened. The first offset skips none of them.
	return first, nil
}
