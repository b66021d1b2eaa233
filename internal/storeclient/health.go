package storeclient

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/tiercel/tiercel/store"
)

// Health follows whether the store answers. The zero value is ready.
type Health struct {
	check, request atomic.Pointer[error]
}

// Observe is told the outcome of each request to the store.
func (h *Health) Observe(err error) {
	if errors.Is(err, store.ErrUnavailable) || errors.Is(err, store.ErrNoBucket) {
		h.request.Store(&err)
	} else if !errors.Is(err, context.Canceled) && !errors.Is(err, context.DeadlineExceeded) {
		h.request.Store(nil)
	}
}

// Checked is told the outcome of the start-up check.
func (h *Health) Checked(err error) { h.check.Store(&err) }

// Down reports whether the last request found the store unavailable.
func (h *Health) Down() bool { return h.request.Load() != nil }

// Err returns why the store is not available, or nil.
func (h *Health) Err() error {
	for _, err := range []*error{h.request.Load(), h.check.Load()} {
		if err != nil {
			return *err
		}
	}
	return errors.New("the store has not answered yet")
}
