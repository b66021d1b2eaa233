package hosted

import (
	"context"
	"errors"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/localog"
)

// ship copies the sealed segments that are not yet tiered, oldest first, and
// writes the state after each.
func (l *Log) ship(ctx context.Context) error {
	releasing := true
	for _, segment := range l.segments() {
		if !segment.Synced || !l.settings().RemoteStorageEnable {
			break
		}
		if !l.state().Lacks(segment) {
			continue
		}
		if err := l.announce(ctx, segment.NextOffset); err != nil {
			return err
		}
		// A failure does not matter if the segment's records were deleted meanwhile.
		if err := l.copy(ctx, segment); err != nil && segment.NextOffset > l.state().StartOffset {
			return err
		}
		err := l.lockAndChange(ctx, func(s logstate.State) logstate.State { return s.TieredUntil(segment.NextOffset) })
		if err != nil {
			return err
		}
		// A backlog frees the disk as it goes. A segment that must stay does not hold up the copies:
		// the pass tries to release it again, and reports why it cannot.
		releasing = releasing && l.release(ctx) == nil
	}
	return nil
}

func (l *Log) copy(ctx context.Context, segment localog.SegmentInfo) error {
	state := l.state()
	err := l.logs.slots.runLong(ctx, func(ctx context.Context) error {
		if l.producers != nil {
			if err := l.producers.SnapshotThrough(segment.NextOffset); err != nil {
				return err
			}
		}
		id := state.SegmentID(l.Partition, segment.BaseOffset)
		return l.logs.remote.upload(ctx, id, segment, state.Summarize(segment))
	})
	if !errkind.Exists.Has(err) {
		return err
	}
	// Other records have the segment's id, so someone else may be writing this log.
	return errors.Join(err, l.withLock(ctx, func(ctx context.Context) error {
		l.agreed = false
		return l.reconcile(ctx)
	}))
}
