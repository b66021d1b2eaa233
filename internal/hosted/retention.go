package hosted

import (
	"context"
	"errors"
	"iter"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

// extent is a segment in whichever tier, for retention.
type extent struct {
	nextOffset, size int64
	// timestampMs is its newest record's, or failing that when it was written.
	timestampMs int64
	active      bool
}

// extents yields each of the log's segments once, oldest first.
func (l *Log) extents() iter.Seq2[extent, error] {
	return func(yield func(extent, error) bool) {
		v, local := l.View(), l.segments()
		var last ids.SegmentID
		for offset := v.Start; offset < local[0].BaseOffset; {
			place, ok, err := l.logs.Tier.Catalog.Seek(v, offset)
			if err != nil {
				yield(extent{}, err)
				return
			}
			if !ok || place.From >= local[0].BaseOffset {
				break
			}
			m := place.Metadata
			e := extent{nextOffset: m.EndOffset + 1, size: m.SegmentSizeInBytes, timestampMs: m.MaxTimestampMs}
			if e.timestampMs < 0 {
				e.timestampMs = m.EventTimestampMs
			}
			if place.ID != last && !yield(e, nil) {
				return
			}
			offset, last = place.Until, place.ID
		}
		for _, s := range local {
			e := extent{s.NextOffset, s.Size, s.MaxTimestamp, !s.Sealed}
			if e.timestampMs < 0 {
				e.timestampMs = s.LastWritten.UnixMilli()
			}
			if !yield(e, nil) {
				return
			}
		}
	}
}

func older(timestampMs, limitMs int64) bool {
	return limitMs >= 0 && time.Now().UnixMilli()-timestampMs > limitMs
}

// expire moves the start offset past the segments that total retention drops.
func (l *Log) expire(ctx context.Context) error {
	limits := l.logs.Settings.Topic(l.Partition.Topic)
	if limits.RetentionMs < 0 && limits.RetentionBytes < 0 {
		return nil
	}
	countedFrom := l.View().Start
	excess, err := l.excessBytes(limits.RetentionBytes)
	if err != nil {
		return err
	}
	var start int64
	for e, err := range l.extents() {
		if err != nil {
			return err
		}
		expired := older(e.timestampMs, limits.RetentionMs)
		if e.active && e.size > 0 && expired {
			// Records may have come meanwhile, so the next pass decides about it.
			_, err = l.Local.Roll()
		}
		if err != nil {
			return err
		}
		if e.active || !expired && e.size > excess {
			break
		}
		start, excess = e.nextOffset, excess-e.size
	}
	if l.View().Start != countedFrom {
		return nil // DeleteRecords has spoilt the count, and asked for another pass
	}
	return l.advanceStart(ctx, start)
}

// excessBytes is how far the log is over its limit, or less if that is too
// little for its oldest segment to go.
func (l *Log) excessBytes(limit int64) (int64, error) {
	if limit < 0 {
		return -1, nil
	}
	// The summary also counts duplicates, so it can only spare the exact count.
	recorded, err := l.logs.Tier.Catalog.Recorded(l.Partition, true)
	if err != nil {
		return 0, err
	}
	atMost, tieredEnd := recorded.Bytes, l.View().End
	for _, s := range l.segments() {
		if s.NextOffset > tieredEnd {
			atMost += s.Size
		}
	}
	var total int64
	for e, err := range l.extents() {
		if err != nil || total == 0 && atMost-limit < e.size {
			return -1, err
		}
		total += e.size
	}
	return total - limit, nil
}

func (l *Log) advanceStart(ctx context.Context, offset int64) error {
	if offset <= l.claim.Load().State.StartOffset {
		return nil
	}
	// After a power loss the log must still reach its start offset.
	if err := l.Local.Sync(); err != nil {
		return err
	}
	return l.changeInTurn(ctx, func(s *catalog.LogState) { s.StartOffset = max(s.StartOffset, offset) })
}

// release removes the local copies that local retention drops, each only after
// the bucket has shown that it has the segment.
func (l *Log) release(ctx context.Context) error {
	limits, segments := l.logs.Settings.Topic(l.Partition.Topic), l.segments()
	var size int64
	for _, s := range segments {
		size += s.Size
	}
	for _, s := range segments {
		// A record dated in the future must not keep its segment on the disk.
		written := s.LastWritten.UnixMilli()
		if s.MaxTimestamp >= 0 {
			written = min(written, s.MaxTimestamp)
		}
		size -= s.Size
		due := older(written, limits.LocalRetentionMs) || limits.LocalRetentionBytes >= 0 && size >= limits.LocalRetentionBytes
		if !due || !limits.RemoteStorageEnable || !s.Synced || s.NextOffset > l.View().End {
			return nil
		}
		if err := l.confirmTiered(ctx, s); err != nil {
			return err
		}
		if err := l.Local.Release(s.NextOffset); err != nil {
			return err
		}
	}
	return nil
}

// confirmTiered copies the segment again if the bucket has lost it.
func (l *Log) confirmTiered(ctx context.Context, s localog.SegmentInfo) error {
	err := l.logs.Tier.Confirm(ctx, l.idOf(s))
	if !errkind.NotFound.Has(err) && !errkind.DataLoss.Has(err) {
		return err
	}
	l.logs.Log.Warn("a tiered segment is copied again", "partition", l.Partition.String(), "cause", err)
	if err := l.logs.Tier.DeleteHosted(ctx, l.idOf(s)); err != nil {
		return err
	}
	return l.copy(ctx, s)
}

// DeleteRecords moves a log's start offset, and returns where it is then.
func (ls *Logs) DeleteRecords(ctx context.Context, p ids.Partition, before int64) (int64, error) {
	l, err := ls.owned(ctx, p)
	if err != nil {
		return 0, err
	}
	if offsets := l.Offsets(); before < 0 || before > offsets.End {
		return 0, errkind.OutOfRange.Errorf("before_offset %d is outside the range of %s, which is %d to %d", before, p, offsets.Start, offsets.End)
	}
	defer l.tiering.Kick()
	if err := l.advanceStart(ctx, before); err != nil {
		return 0, err
	}
	if before > l.claim.Load().GivenUp {
		return l.View().Start, nil
	}
	// The start offset has not moved, and another store may still have these records.
	return l.View().Start, l.inTurn(ctx, func(context.Context) error {
		c := *l.claim.Load()
		if before <= c.DeletedBefore {
			return nil
		}
		c.DeletedBefore = before
		return l.saveClaim(c)
	})
}

// rememberedDeletes is how many deleted logs of one name a state lists.
const rememberedDeletes = 32

// Delete deletes a hosted log from both tiers, if there is one.
func (ls *Logs) Delete(ctx context.Context, p ids.Partition) error {
	if err := ls.Tier.Catalog.Writable(); err != nil {
		return err
	}
	release, err := ls.locks.Lock(ctx, p.Name())
	if err != nil {
		return err
	}
	defer release()
	l, err := ls.open(p)
	if err != nil {
		return errkind.Precondition.Errorf("`tiercel adopt` must first replace the local log: %w", err)
	}
	if l != nil && (p.TopicID.IsZero() || p.TopicID == l.Partition.TopicID) {
		c := *l.claim.Load()
		if end := l.Local.Offsets().End; c.damage == nil && end != c.DeleteEnd {
			c.DeleteEnd = end
			if err := l.saveClaim(c); err != nil {
				return err
			}
		}
		l.agreed = l.agreed && !c.Lost
		err = l.change(ctx, func(s *catalog.LogState) {
			s.Deleted = slices.Concat(s.Deleted[max(len(s.Deleted)-rememberedDeletes+1, 0):], []ids.ID{s.TopicID})
		})
		// A local log may also go because it never was the one in the store.
		if !errors.Is(err, localog.ErrClosed) || ls.find(p.Name()) != nil {
			return err
		}
	}
	state, _, err := ls.Tier.Catalog.Survey(ctx, p.Name())
	if state.Live() && (p.TopicID.IsZero() || p.TopicID == state.TopicID) {
		return errkind.Precondition.Errorf("%s is not hosted by this sidecar: delete it there, or adopt it first", p)
	}
	return err
}

// finishDelete follows a state that says that the log is deleted. The local log
// goes last: while it is there, a restart comes here again.
func (ls *Logs) finishDelete(ctx context.Context, p ids.Partition) error {
	ctx = context.WithoutCancel(ctx)
	if l := ls.find(p.Name()); l != nil {
		l.stop()
	}
	if err := ls.Tier.DeletePartition(ctx, p, true); err != nil {
		return err
	}
	ls.Log.Info("hosted log deleted", "partition", p.String())
	if err := ls.forgetSettings(p); err != nil {
		return err
	}
	return ls.remove(p.Name())
}
