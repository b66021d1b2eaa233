package cache

import (
	"context"

	"github.com/tiercel/tiercel/internal/background"
)

// Memo keeps values that others work out from segments, as the cache keeps manifests.
type Memo[K comparable, V any] struct{ shared *shared[K, V] }

// NewMemo returns a memo that holds values of up to capacity bytes in all, and loads them in work.
func NewMemo[K comparable, V any](work *background.Group, capacity int64, weigh func(V) int64) Memo[K, V] {
	return Memo[K, V]{newShared[K](work, capacity, weigh)}
}

// Get returns a key's value. Callers share one load, which goes on if they give up.
func (m Memo[K, V]) Get(ctx context.Context, key K, load func(context.Context) (V, error)) (V, error) {
	return m.shared.get(ctx, key, load)
}
