package background

import (
	"context"
	"sync"
)

// Turns is a lock for each key, that a waiter can give up on. The zero value is
// ready.
type Turns[K comparable] struct {
	mu sync.Mutex
	// taken has a channel for each held key, closed when it is released.
	taken map[K]chan struct{}
}

// Take waits until key is free, and returns the function that frees it again.
func (t *Turns[K]) Take(ctx context.Context, key K) (release func(), err error) {
	for {
		t.mu.Lock()
		released, busy := t.taken[key]
		if !busy {
			break
		}
		t.mu.Unlock()
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	defer t.mu.Unlock()
	if t.taken == nil {
		t.taken = map[K]chan struct{}{}
	}
	released := make(chan struct{})
	t.taken[key] = released
	return func() {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.taken, key)
		close(released)
	}, nil
}
