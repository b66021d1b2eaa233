package limit

import (
	"context"
	"io"
	"math"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"
)

const (
	// stepsPerSecond is how many portions a second's bytes are divided into.
	stepsPerSecond = 20
	// longestWait is how soon a waiter notices that the rate has changed.
	longestWait = 250 * time.Millisecond
)

// Quota paces bytes. The zero Quota has no limit.
type Quota struct {
	limiter atomic.Pointer[rate.Limiter]
}

// Set changes the rate, also for transfers under way. math.MaxInt64 lifts it.
func (q *Quota) Set(bytesPerSecond int64) {
	if bytesPerSecond == math.MaxInt64 {
		q.limiter.Store(nil)
	} else if old := q.limiter.Load(); old == nil || old.Limit() != rate.Limit(bytesPerSecond) {
		burst := min(max(bytesPerSecond/stepsPerSecond, 1), math.MaxInt32)
		q.limiter.Store(rate.NewLimiter(rate.Limit(bytesPerSecond), int(burst)))
	}
}

// wait returns how many of n bytes may pass now, which is at least one.
func (q *Quota) wait(ctx context.Context, n int) (int, error) {
	for {
		limiter := q.limiter.Load()
		if limiter == nil {
			return n, nil
		}
		step := min(n, limiter.Burst())
		due := time.Now().Add(limiter.ReserveN(time.Now(), step).Delay())
		for q.limiter.Load() == limiter {
			left := time.Until(due)
			if left <= 0 {
				return step, nil
			}
			select {
			case <-ctx.Done():
				return 0, ctx.Err()
			case <-time.After(min(left, longestWait)):
			}
		}
	}
}

// ReadFull fills p from r at the quota's pace.
func (q *Quota) ReadFull(ctx context.Context, r io.Reader, p []byte) error {
	for len(p) > 0 {
		n, err := q.wait(ctx, len(p))
		if err != nil {
			return err
		}
		if _, err := io.ReadFull(r, p[:n]); err != nil {
			return err
		}
		p = p[n:]
	}
	return nil
}

// Pace returns body, read at the quota's pace. With no limit it is body itself,
// which a driver may send without copying.
func (q *Quota) Pace(ctx context.Context, body *io.SectionReader) *io.SectionReader {
	if q.limiter.Load() == nil {
		return body
	}
	return io.NewSectionReader(paced{ctx, q, body}, 0, body.Size())
}

type paced struct {
	ctx   context.Context
	quota *Quota
	body  *io.SectionReader
}

func (r paced) ReadAt(p []byte, position int64) (int, error) {
	if err := r.quota.ReadFull(r.ctx, io.NewSectionReader(r.body, position, int64(len(p))), p); err != nil {
		return 0, err
	}
	return len(p), nil
}
