package tier

import (
	"context"
	"fmt"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// Leader is what a follower asks of the partition's leader. [Log] has these methods,
// so a broker only has to carry the calls to the leader's replica.
type Leader interface {
	EndOfEpoch(ctx context.Context, epoch int32) (found int32, endOffset int64, err error)
	Boundary(ctx context.Context) (Boundary, error)
}

// Boundary says where a log's tiers meet.
type Boundary struct {
	// The offsets from Start up to LocalStart are in the bucket, and those from there up to End are on the disk.
	Start, LocalStart, End int64
	// LastRemoteEpoch is the leader epoch of the offset before LocalStart, or -1 if that is deleted.
	LastRemoteEpoch int32
	// Epoch is as in [Position].
	Epoch int32
}

// Position is what a leader adds to its answer to a follower's fetch.
type Position struct {
	localog.Offsets
	// Epoch is the one in which the replica leads, or -1.
	Epoch int32
}

// Position returns this replica's position. Call it after reading the batches that it goes with.
func (l *Log) Position() Position {
	position := Position{Offsets: l.local.Offsets(), Epoch: -1}
	if t := l.currentTerm(); t != nil {
		position.Epoch = t.epoch
	}
	return position
}

// EndOfEpoch is [localog.Log.EndOfEpoch]. If the log lacks the epochs of its remote
// records, it first reads them from the bucket.
func (l *Log) EndOfEpoch(ctx context.Context, epoch int32) (found int32, endOffset int64, err error) {
	if err := l.restoreEpochs(ctx); err != nil {
		return -1, -1, err
	}
	found, endOffset = l.local.EndOfEpoch(epoch)
	return found, endOffset, l.local.Err()
}

// Boundary returns where this log's tiers meet.
func (l *Log) Boundary(ctx context.Context) (b Boundary, err error) {
	err = l.withHistory(ctx, func(h history) error {
		b = Boundary{Start: h.Start, LocalStart: h.LocalStart, End: h.End, LastRemoteEpoch: -1}
		if h.Start < h.LocalStart {
			b.LastRemoteEpoch = h.epochAt(h.LocalStart - 1)
		}
		return l.local.Err()
	})
	b.Epoch = l.Position().Epoch
	return b, err
}

// Follow makes this replica a follower, whose next append is at an offset that the leader has on its disk.
// It removes the records that the leader does not have. If the log then ends before the leader's local records,
// as a new follower's does, it starts again there, and takes the earlier leader epochs from the bucket.
//
// Call it for each new leader, after each restart, and whenever the leader's local log answers a fetch with
// [localog.ErrOutOfRange]. Until it has succeeded, [Log.Replicate] fails.
func (l *Log) Follow(ctx context.Context, leader Leader) error {
	l.Resign()
	first, err := leader.Boundary(ctx)
	if err != nil {
		return err
	} else if first.Epoch < 0 {
		return fmt.Errorf("%w: the replica to follow does not lead", ErrLeaderChanged)
	}
	if err := l.alignWith(ctx, stableLeader{leader, first.Epoch}); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.followed = &first.Epoch
	return nil
}

// stableLeader passes on only answers that were given in one epoch.
type stableLeader struct {
	Leader
	epoch int32
}

func (s stableLeader) Boundary(ctx context.Context) (Boundary, error) {
	b, err := s.Leader.Boundary(ctx)
	if err == nil && b.Epoch != s.epoch {
		err = fmt.Errorf("%w: it no longer leads in epoch %d", ErrLeaderChanged, s.epoch)
	}
	return b, err
}

func (s stableLeader) EndOfEpoch(ctx context.Context, epoch int32) (found int32, endOffset int64, err error) {
	if found, endOffset, err = s.Leader.EndOfEpoch(ctx, epoch); err == nil {
		_, err = s.Boundary(ctx)
	}
	return found, endOffset, err
}

func (l *Log) alignWith(ctx context.Context, leader Leader) error {
	if err := l.truncateTo(ctx, leader); err != nil {
		return err
	}
	return l.retryMissing(ctx, func() error {
		b, err := leader.Boundary(ctx)
		if err != nil {
			return err
		}
		switch o := l.local.Offsets(); {
		case o.End > b.End:
			return l.truncate(b.End)
		// Below its start offset the leader knows no epochs, so it cannot say whether records there were lost.
		case o.End < b.LocalStart, o.End == b.Start && o.Start < o.End:
			return l.restartAt(ctx, b)
		}
		return nil
	})
}

// Replicate takes in the leader's answer to a fetch from the end of this log. It appends the batches, if there are
// any, and adopts the leader's high watermark and start offset as far as this log reaches.
func (l *Log) Replicate(batches []byte, leader Position, opts localog.AppendOptions) error {
	if l.currentTerm() != nil {
		return fmt.Errorf("%w: %s is the leader, so call Follow first", localog.ErrInvalidArgument, l.partition)
	}
	l.mu.Lock()
	followed := l.followed
	l.mu.Unlock()
	// In another epoch that replica may have another history, whose high watermark would commit records that it lacks.
	if followed == nil || *followed != leader.Epoch {
		return fmt.Errorf("%w: the answer is of epoch %d, which %s has not followed", ErrLeaderChanged, leader.Epoch, l.partition)
	}
	if len(batches) > 0 {
		if err := l.makeRoom(batches); err != nil {
			return err
		}
		if _, err := l.local.AppendAsFollower(batches, opts); err != nil {
			return err
		}
	}
	l.local.AdvanceHighWatermark(leader.HighWatermark)
	o := l.local.Offsets()
	if start := min(leader.Start, o.HighWatermark); start > o.Start {
		return l.local.AdvanceStartOffset(start)
	}
	return nil
}

// makeRoom moves an empty log back to the start of the first batch, if the log ends inside that batch. A start offset
// can lie anywhere, so this happens to a follower that has started at the leader's.
func (l *Log) makeRoom(batches []byte) error {
	if o := l.local.Offsets(); o.Start == o.End {
		if h, err := batch.Verify(batches); err == nil && h.BaseOffset < o.End && o.End <= h.LastOffset() {
			return l.local.RestartAt(h.BaseOffset, h.BaseOffset)
		}
	}
	return nil
}

// truncateTo cuts the log where its history and the leader's part, as Kafka's followers do.
func (l *Log) truncateTo(ctx context.Context, leader Leader) error {
	for {
		if err := l.restoreEpochs(ctx); err != nil {
			return err
		}
		epochs := l.local.Epochs()
		if len(epochs) == 0 {
			return nil
		}
		last := epochs[len(epochs)-1].Epoch
		found, end, err := leader.EndOfEpoch(ctx, last)
		if err != nil {
			return err
		}
		if found < 0 || found > last || end < 0 {
			return fmt.Errorf("%w: the leader does not know epoch %d, so it may no longer be the leader", ErrConflict, last)
		}
		_, ownEnd := l.local.EndOfEpoch(found)
		if found == last && end >= ownEnd {
			return nil
		}
		if err := l.truncate(min(end, ownEnd)); err != nil || found == last {
			return err
		}
	}
}

func (l *Log) truncate(offset int64) error {
	if highWatermark := l.local.Offsets().HighWatermark; offset < highWatermark {
		l.options.Logger.Warn("removing committed records that the leader does not have",
			"from_offset", offset, "high_watermark", highWatermark)
	}
	return l.local.Truncate(offset)
}

func (l *Log) restartAt(ctx context.Context, b Boundary) error {
	h := l.history()
	start := min(max(h.Start, b.Start), b.LocalStart)
	// The restart removes the local records, and this may be the last replica that has them.
	if err := l.prove(ctx, h, max(h.LocalStart, start), h.HighWatermark); err != nil {
		return fmt.Errorf("keeping the local records: %w", err)
	}
	epochs, start, err := l.remoteEpochs(ctx, start, b.LocalStart, &b.LastRemoteEpoch, nil)
	if err != nil {
		return fmt.Errorf("reading the leader epochs below offset %d: %w", b.LocalStart, err)
	}
	return l.local.RestartWithEpochs(b.LocalStart, start, epochs)
}
