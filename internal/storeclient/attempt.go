package storeclient

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tiercel/tiercel/internal/storeclient/progress"
	"github.com/tiercel/tiercel/store"
)

const (
	defaultStallTimeout = 30 * time.Second
	// The waits between these attempts add up to about 3 s.
	maxAttempts = 7
	firstWait   = 50 * time.Millisecond
	// Stalls get fewer attempts, because each costs the caller a whole stall timeout.
	maxStalls = 2
)

var errStalled = errors.New("no progress")

// watchdog cancels an attempt that goes too long without progress.
type watchdog struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	timer   *time.Timer
	timeout time.Duration
}

func watch(ctx context.Context, timeout time.Duration) *watchdog {
	w := &watchdog{timeout: timeout}
	ctx, w.cancel = context.WithCancelCause(ctx)
	w.timer = time.AfterFunc(timeout, func() { w.cancel(errStalled) })
	w.ctx = progress.With(ctx, w.restart)
	return w
}

func (w *watchdog) restart() { w.timer.Reset(w.timeout) }

func (w *watchdog) pause() { w.timer.Stop() }

// finish ends the attempt, and returns its error with a stall named as such.
func (w *watchdog) finish(operation, key string, err error) error {
	w.timer.Stop()
	w.cancel(nil)
	if errors.Is(err, context.Canceled) && errors.Is(context.Cause(w.ctx), errStalled) {
		return fmt.Errorf("%s %q: %w: %w for %s", operation, key, store.ErrUnavailable, errStalled, w.timeout)
	}
	return err
}

// retries counts one call's failed attempts, and spaces out the next ones.
type retries struct {
	failures, stalls int
	waits            backoff.ExponentialBackOff
}

// wait returns nil when it is time to try again after err, and otherwise the
// call's error.
func (r *retries) wait(ctx context.Context, err error) error {
	if errors.Is(err, errStalled) {
		r.stalls++
	}
	if r.failures++; !errors.Is(err, store.ErrUnavailable) || r.failures == maxAttempts || r.stalls == maxStalls {
		return err
	}
	if r.failures == 1 {
		r.waits = backoff.ExponentialBackOff{InitialInterval: firstWait, RandomizationFactor: 0.5, Multiplier: 2, MaxInterval: 2 * time.Second}
	}
	select {
	case <-time.After(r.waits.NextBackOff()):
		return nil
	case <-ctx.Done():
		return fmt.Errorf("%w after: %w", ctx.Err(), err)
	}
}

// call describes one call for retry.
type call struct {
	operation, key string
	bytes          int64
	writes         bool
	// timeoutFactor multiplies the stall timeout.
	timeoutFactor int64
}

func retry[Request, Reply any](ctx context.Context, b *wrapped, c call, req Request,
	attempt func(context.Context, Request) (Reply, error),
) (reply Reply, err error) {
	if c.writes && b.options.ReadOnly {
		return reply, fmt.Errorf("%s %q: %w", c.operation, c.key, store.ErrReadOnly)
	}
	var tries retries
	for {
		started, dog := time.Now(), watch(ctx, b.options.StallTimeout*time.Duration(max(c.timeoutFactor, 1)))
		reply, err = attempt(dog.ctx, req)
		if err = dog.finish(c.operation, c.key, err); err == nil {
			b.options.Observe(c.operation, c.bytes, time.Since(started), nil)
			return reply, nil
		}
		b.options.Observe(c.operation, 0, time.Since(started), err)
		if err = tries.wait(ctx, err); err != nil {
			return reply, err
		}
	}
}

// retryPlain is retry for methods that return only an error.
func retryPlain[Request any](ctx context.Context, b *wrapped, c call, req Request, attempt func(context.Context, Request) error) error {
	_, err := retry(ctx, b, c, req, func(ctx context.Context, req Request) (struct{}, error) { return struct{}{}, attempt(ctx, req) })
	return err
}
