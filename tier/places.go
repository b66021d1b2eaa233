package tier

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// A sidecar answers from a listing of the bucket that may be 200 ms old, so it can miss what another has just
// written. Records are reported as missing only after this many pauses.
const (
	missingPauses = 2
	missingPause  = 250 * time.Millisecond
)

// place is a range of offsets of one leader epoch, in one remote segment.
type place struct {
	epoch       int32
	from, until int64

	// The rest describes the whole segment.
	id                       string
	size, offsets            int64
	maxTimestampMs, copiedMs int64
}

func comparePlaces(a, b place) int {
	return cmp.Or(cmp.Compare(a.epoch, b.epoch), cmp.Compare(a.from, b.from))
}

// placeCache remembers the places that have been found, so that a pass with nothing to do makes no call. An entry is
// looked up by epoch, so a truncation cannot make it wrong.
type placeCache struct {
	mu     sync.Mutex
	sorted []place
}

func (c *placeCache) get(epoch int32, offset int64) (place, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	i, _ := slices.BinarySearchFunc(c.sorted, place{epoch: epoch, from: offset + 1}, comparePlaces)
	if i == 0 || c.sorted[i-1].epoch != epoch || c.sorted[i-1].until <= offset {
		return place{}, false
	}
	return c.sorted[i-1], true
}

// add takes in a segment's places, and returns them.
func (c *placeCache) add(m *pb.RemoteLogSegmentMetadata) (added []place) {
	c.mu.Lock()
	defer c.mu.Unlock()
	epochs := epochsOf(m)
	for i, e := range epochs {
		p := place{
			epoch: e.Epoch, from: e.Offset, until: min(epochs.End(i), m.EndOffset+1),
			id: m.RemoteLogSegmentId.Id, size: m.SegmentSizeInBytes, offsets: m.EndOffset + 1 - m.StartOffset,
			maxTimestampMs: m.MaxTimestampMs, copiedMs: m.EventTimestampMs,
		}
		if at, found := slices.BinarySearchFunc(c.sorted, p, comparePlaces); found {
			c.sorted[at] = p
		} else {
			c.sorted = slices.Insert(c.sorted, at, p)
		}
		added = append(added, p)
	}
	return added
}

func (c *placeCache) drop(unwanted func(place) bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sorted = slices.DeleteFunc(c.sorted, unwanted)
}

func epochsOf(m *pb.RemoteLogSegmentMetadata) ids.History {
	return ids.HistoryOf(m.SegmentLeaderEpochs).Within(m.StartOffset, m.EndOffset)
}

// find asks the sidecar for the segment with an offset. Without an epoch, the sidecar chooses the history.
func (l *Log) find(ctx context.Context, offset int64, epoch *int32) (*pb.RemoteLogSegmentMetadata, error) {
	reply, err := l.sidecar.FindSegment(ctx, &pb.FindSegmentRequest{
		Topic: l.partition.Topic, Partition: l.partition.Index, TopicId: l.topicID, Offset: offset, LeaderEpoch: epoch,
	})
	if err != nil {
		return nil, fmt.Errorf("looking for offset %d: %w", offset, remoteError(ctx, err))
	}
	if isStartMarker(reply.Metadata) {
		return nil, fmt.Errorf("%w: another replica has deleted offset %d", ErrMissing, offset)
	}
	return reply.Metadata, nil
}

// locate returns the place that begins at a committed offset. It ends where the bucket's copy and this log's history
// could part.
func (l *Log) locate(ctx context.Context, h history, offset int64) (place, error) {
	epoch := h.epochAt(offset)
	p, ok := l.places.get(epoch, offset)
	if !ok {
		m, err := l.find(ctx, offset, &epoch)
		if err != nil {
			return p, err
		}
		found := l.places.add(m)
		i := slices.IndexFunc(found, func(p place) bool { return p.epoch == epoch && p.from <= offset && offset < p.until })
		if i < 0 {
			return p, fmt.Errorf("%w: no segment has offset %d in leader epoch %d", ErrMissing, offset, epoch)
		}
		p = found[i]
	}
	p.from, p.until = offset, min(p.until, h.epochs.End(len(h.epochs.Until(offset))-1), h.HighWatermark)
	return p, nil
}

// walk visits the places of the committed offsets from from up to until. A hole is ErrMissing.
func (l *Log) walk(ctx context.Context, h history, from, until int64, visit func(place) (more bool, _ error)) error {
	for from < min(until, h.HighWatermark) {
		p, err := l.locate(ctx, h, from)
		if err != nil {
			return err
		}
		p.until = min(p.until, until)
		more, err := visit(p)
		if errors.Is(err, ErrMissing) {
			l.forget(ctx, p.id)
		}
		if err != nil || !more {
			return err
		}
		from = p.until
	}
	return nil
}

// forget drops a segment that has left the bucket, so that the next lookup can find another copy.
func (l *Log) forget(ctx context.Context, id string) {
	l.places.drop(func(p place) bool { return p.id == id })
	// This makes the sidecar check its own record. If it fails, the next read of the segment says why.
	_, _ = l.sidecar.GetSegment(ctx, &pb.GetSegmentRequest{SegmentId: l.segmentID(id)})
}

// retryMissing runs work that needs records from the bucket. If it misses some, another replica may have deleted
// them, or have only just copied them.
func (l *Log) retryMissing(ctx context.Context, work func() error) error {
	for pauses := 0; ; {
		start := l.local.Offsets().Start
		err := work()
		if !errors.Is(err, ErrMissing) {
			return err
		}
		if err := l.learnStart(ctx); err != nil {
			return err
		}
		if l.local.Offsets().Start > start {
			continue
		}
		if pauses == missingPauses {
			return err
		}
		pauses++
		select {
		case <-time.After(missingPause):
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

// withHistory is retryMissing for work that needs the log's complete history.
func (l *Log) withHistory(ctx context.Context, work func(history) error) error {
	return l.retryMissing(ctx, func() error {
		h, err := l.completeHistory(ctx)
		if err != nil {
			return err
		}
		return work(h)
	})
}
