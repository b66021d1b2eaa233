package background

import (
	"context"
	"sync"
)

// Locks has a lock for each key. A waiter can give up. The zero value is
// ready.
type Locks[K comparable] struct {
	mu sync.Mutex
	// held has a channel for each locked key, closed when it is released.
	held map[K]chan struct{}
}

// Lock waits until key is free, and returns the function that frees it again.
func (l *Locks[K]) Lock(ctx context.Context, key K) (release func(), err error) {
	for {
		l.mu.Lock()
		released, busy := l.held[key]
		if !busy {
			break
		}
		l.mu.Unlock()
		select {
		case <-released:
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
	defer l.mu.Unlock()
	if l.held == nil {
		l.held = map[K]chan struct{}{}
	}
	released := make(chan struct{})
	l.held[key] = released
	return func() {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.held, key)
		close(released)
	}, nil
}
