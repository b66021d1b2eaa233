package tier

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// release removes the local segments that local retention does not keep, and that the bucket has.
func (l *Log) release(ctx context.Context) error {
	s, err := l.completeSnapshot(ctx)
	if err != nil {
		return err
	}
	t, until := l.currentTerm(), int64(math.MaxInt64)
	if t != nil {
		if waiting := t.uncopied(s); len(waiting) > 0 {
			until = waiting[0].from
		}
	}
	for _, due := range l.currentRetention().dueForRelease(s) {
		if due.until > until {
			break
		}
		err := step(ctx, func(ctx context.Context) error { return l.prove(ctx, s.history, due.from, due.until) })
		if err == nil {
			err = l.local.ReleaseSegment(due.SegmentInfo)
		}
		if errors.Is(err, ErrMissing) && t == nil {
			// The leader has yet to copy these records, or has deleted them.
			return step(ctx, l.learnStart)
		}
		if errors.Is(err, ErrMissing) {
			// The copy has left the bucket, so the next pass makes another.
			t.caughtUp = false
			t.setCopied(0, 0)
		}
		if err != nil && l.changedSince(s.history, due) {
			l.kick()
			return nil
		} else if err != nil {
			return fmt.Errorf("keeping %s: %w", due.LogPath, err)
		}
	}
	return nil
}

// changedSince reports whether some of a segment's records have been deleted or truncated, so that a failure to copy
// or release it does not matter.
func (l *Log) changedSince(before history, s segment) bool {
	now := l.history()
	return now.Start > s.from || !now.has(s.until-1, before.epochAt(s.until-1))
}

// prove succeeds if the store shows now that it has this log's local, committed records from from up to until.
func (l *Log) prove(ctx context.Context, h history, from, until int64) error {
	return l.walk(ctx, h, from, until, func(p place) (bool, error) {
		_, err := l.sidecar.GetSegment(ctx, &pb.GetSegmentRequest{SegmentId: l.segmentID(p.id), Confirm: true})
		if err != nil {
			return false, remoteError(ctx, err)
		}
		return true, l.compare(ctx, p)
	})
}

// compare checks that a place's last batch is the same in both tiers. Matching epochs already say so, unless the
// broker has used an epoch twice, or two logs share a topic id.
func (l *Log) compare(ctx context.Context, p place) error {
	// If the place ends in a gap, its first batch has to do.
	for _, offset := range []int64{p.until - 1, p.from} {
		local, _, err := l.readLocal(offset, oneBatch)
		if errors.Is(err, localog.ErrTiered) || errors.Is(err, localog.ErrDeleted) {
			return nil // It has left the disk meanwhile.
		} else if err != nil {
			return err
		}
		if h, _ := batch.ParseHeader(local); len(local) == 0 || h.BaseOffset >= p.until {
			continue
		}
		p.from = offset
		remote, _, err := l.readPlace(ctx, p, anyTime, oneBatch)
		if err == nil && !bytes.Equal(local, remote) {
			err = fmt.Errorf("%w: remote segment %s has other records at offset %d in leader epoch %d",
				ErrConflict, p.id, offset, p.epoch)
		}
		return err
	}
	return nil
}
