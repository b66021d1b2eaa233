// Package background runs work that may outlive the call that started it, and has per-key locks for such work.
package background

import (
	"context"
	"sync"

	"github.com/tiercel/tiercel/internal/errkind"
)

// Group is a set of goroutines that end together. It is safe for concurrent use.
type Group struct {
	ctx     context.Context
	cancel  context.CancelFunc
	mu      sync.RWMutex
	running sync.WaitGroup
}

// NewGroup returns a group that must be stopped.
func NewGroup() *Group {
	g := &Group{}
	g.ctx, g.cancel = context.WithCancel(context.Background())
	return g
}

// Go runs work in a goroutine. After Stop it still does, with a canceled context, so that a caller who waits for the
// work always gets an answer.
func (g *Group) Go(work func(context.Context)) {
	g.mu.RLock()
	defer g.mu.RUnlock()
	if g.ctx.Err() != nil {
		go work(g.ctx)
		return
	}
	g.running.Go(func() { work(g.ctx) })
}

// Stopped reports whether Stop has been called.
func (g *Group) Stopped() bool { return g.ctx.Err() != nil }

// Stop cancels the work and waits for it.
func (g *Group) Stop() {
	g.mu.Lock()
	g.cancel()
	g.mu.Unlock()
	g.running.Wait()
}

// Result is the outcome of work that any number of callers may wait for.
type Result[V any] struct {
	done  chan struct{}
	value V
	err   error
}

// Start runs work in g. A panic in it becomes its error.
func Start[V any](g *Group, work func(context.Context) (V, error)) *Result[V] {
	r := &Result[V]{done: make(chan struct{})}
	g.Go(func(ctx context.Context) {
		defer close(r.done)
		r.err = errkind.Catch(func() (err error) {
			r.value, err = work(ctx)
			return err
		})
		if r.err != nil && ctx.Err() != nil {
			r.err = errkind.Unavailable.Errorf("the sidecar is shutting down")
		}
	})
	return r
}

// Done reports whether Wait would return at once.
func (r *Result[V]) Done() bool {
	select {
	case <-r.done:
		return true
	default:
		return false
	}
}

// Wait returns the outcome. Giving up does not stop the work.
func (r *Result[V]) Wait(ctx context.Context) (none V, _ error) {
	if !r.Done() {
		select {
		case <-r.done:
		case <-ctx.Done():
			return none, ctx.Err()
		}
	}
	return r.value, r.err
}
