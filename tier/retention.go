package tier

import (
	"context"
	"fmt"
	"time"

	"github.com/tiercel/tiercel/localog"
)

// Retention says how long records are kept. It takes whole segments, oldest first, and only committed ones. A limit
// of zero is not set.
type Retention struct {
	// Time and Bytes are Kafka's retention.ms and retention.bytes. Records past either are deleted from both tiers.
	Time  time.Duration
	Bytes int64
	// LocalTime and LocalBytes are local.retention.ms and local.retention.bytes. A segment past either leaves the
	// disk once the bucket has it. If neither is set, no segment is kept on the disk any longer than that.
	LocalTime  time.Duration
	LocalBytes int64
}

func (r Retention) validate() error {
	if min(int64(r.Time), r.Bytes, int64(r.LocalTime), r.LocalBytes) < 0 {
		return fmt.Errorf("%w: retention %+v has a negative limit; zero sets none", localog.ErrInvalidArgument, r)
	}
	return nil
}

// SetRetention changes the retention from the next pass on. It is not stored.
func (l *Log) SetRetention(r Retention) error {
	if err := r.validate(); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.retention = r
	l.kick()
	return nil
}

func (l *Log) currentRetention() Retention {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.retention
}

// span is a run of offsets that retention takes or leaves as a whole.
type span struct{ until, bytes, newestMs int64 }

// newSpan dates records that have no timestamp by when they were written.
func newSpan(until, bytes, maxTimestampMs, writtenMs int64) span {
	if maxTimestampMs < 0 {
		maxTimestampMs = writtenMs
	}
	return span{until, bytes, maxTimestampMs}
}

// countExpired counts the oldest spans that are past a limit. As in Kafka, a span goes by size only if maxBytes remain.
func countExpired(spans []span, totalBytes int64, maxAge time.Duration, maxBytes int64) int {
	oldestMs := time.Now().UnixMilli() - maxAge.Milliseconds()
	for i, s := range spans {
		totalBytes -= s.bytes
		if (maxAge == 0 || s.newestMs >= oldestMs) && (maxBytes == 0 || totalBytes < maxBytes) {
			return i
		}
	}
	return len(spans)
}

// dueForRelease returns the segments that local retention does not keep.
func (r Retention) dueForRelease(s snapshot) []segment {
	if r.LocalTime == 0 && r.LocalBytes == 0 {
		return s.committed
	}
	spans := make([]span, len(s.committed))
	for i, c := range s.committed {
		// A timestamp in the future must not fill the disk.
		writtenMs := c.LastWritten.UnixMilli()
		spans[i] = newSpan(c.until, c.Size, min(c.MaxTimestamp, writtenMs), writtenMs)
	}
	return s.committed[:countExpired(spans, s.localBytes, r.LocalTime, r.LocalBytes)]
}

// expire moves the log start offset past the records that retention does not keep. If the bucket has a hole, it
// deletes nothing.
func (l *Log) expire(ctx context.Context) error {
	r := l.currentRetention()
	if r.Time == 0 && r.Bytes == 0 {
		return nil
	}
	err := l.retryMissing(ctx, func() error {
		s, err := l.completeSnapshot(ctx)
		if err != nil {
			return err
		}
		spans, totalBytes, err := l.spans(ctx, s)
		n := countExpired(spans, totalBytes, r.Time, r.Bytes)
		if err != nil || n == 0 {
			return err
		}
		if start := spans[n-1].until; l.history().has(start-1, s.epochAt(start-1)) {
			return l.local.AdvanceStartOffset(start)
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("applying retention: %w", err)
	}
	return nil
}

// spans returns the remote records and the committed local ones, and the size of the committed log.
func (l *Log) spans(ctx context.Context, s snapshot) (spans []span, totalBytes int64, err error) {
	totalBytes = s.committedBytes
	err = l.walk(ctx, s.history, s.Start, s.LocalStart, func(p place) (bool, error) {
		// Replicas roll at different offsets, so copies can overlap. Each counts for the share of it that is used.
		bytes := int64(float64(p.size) * (float64(p.until-p.from) / float64(p.offsets)))
		spans = append(spans, newSpan(p.until, bytes, p.maxTimestampMs, p.copiedMs))
		totalBytes += bytes
		return true, nil
	})
	for _, c := range s.committed {
		spans = append(spans, newSpan(c.until, c.Size, c.MaxTimestamp, c.LastWritten.UnixMilli()))
	}
	return spans, totalBytes, err
}
