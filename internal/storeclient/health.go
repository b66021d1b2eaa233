package storeclient

import (
	"context"
	"errors"
	"sync/atomic"

	"github.com/tiercel/tiercel/store"
)

// Health tracks whether the store can be used. The zero value is ready for use.
type Health struct {
	check, request atomic.Pointer[error]
}

// Observe is told the outcome of each request to the store.
func (h *Health) Observe(err error) {
	reply, isReply := errors.AsType[refusal](err)
	if errors.Is(err, store.ErrUnavailable) || errors.Is(err, store.ErrNoBucket) || isReply && reply.CredentialFault() {
		h.request.Store(&err)
	} else if !errors.Is(err, context.Canceled) && !errors.Is(err, context.DeadlineExceeded) {
		h.request.Store(nil)
	}
}

// Checked is told the outcome of the start-up check.
func (h *Health) Checked(err error) { h.check.Store(&err) }

// Down reports whether the last request failed as every request would: the store was unavailable, the bucket was
// missing, or the credentials were refused.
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
