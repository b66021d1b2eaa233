package cache

import (
	"context"
	"math"
	"sync"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/errkind"
)

// weighted is a least-recently-used cache with a limit in bytes. It is not safe for concurrent use.
type weighted[K comparable, V any] struct {
	*simplelru.LRU[K, V]
	weigh          func(V) int64
	used, capacity int64
}

// newWeighted calls evicted, if set, for each entry that leaves.
func newWeighted[K comparable, V any](capacity int64, weigh func(V) int64, evicted func(K, V)) *weighted[K, V] {
	w := &weighted[K, V]{weigh: weigh, capacity: capacity}
	w.LRU, _ = simplelru.NewLRU(math.MaxInt, func(key K, value V) { // fails only for a size below 1
		w.used -= weigh(value)
		if evicted != nil {
			evicted(key, value)
		}
	})
	return w
}

// put evicts the entry itself if it is larger than the limit.
func (w *weighted[K, V]) put(key K, value V) {
	w.Remove(key)
	w.Add(key, value)
	w.used += w.weigh(value)
	if w.weigh(value) > w.capacity {
		w.Remove(key)
	}
	for w.used > w.capacity {
		w.RemoveOldest()
	}
}

// shared caches immutable values. Concurrent misses of one key share one load.
type shared[K comparable, V any] struct {
	work    *background.Group
	mu      sync.Mutex
	values  *weighted[K, V]
	loading map[K]*background.Result[V]
}

func newShared[K comparable, V any](work *background.Group, capacity int64, weigh func(V) int64) *shared[K, V] {
	return &shared[K, V]{work: work, values: newWeighted[K](capacity, weigh, nil), loading: map[K]*background.Result[V]{}}
}

func (s *shared[K, V]) get(ctx context.Context, key K, load func(context.Context) (V, error)) (V, error) {
	s.mu.Lock()
	if value, ok := s.values.Get(key); ok {
		s.mu.Unlock()
		return value, nil
	}
	result := s.loading[key]
	if result == nil {
		result = background.Start(s.work, func(ctx context.Context) (value V, err error) {
			err = errkind.Catch(func() (err error) { value, err = load(ctx); return err })
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.loading[key] == result {
				delete(s.loading, key)
				if err == nil {
					s.values.put(key, value)
				}
			}
			return value, err
		})
		s.loading[key] = result
	}
	s.mu.Unlock()
	return result.Wait(ctx)
}

func (s *shared[K, V]) put(key K, value V) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values.put(key, value)
}

// forget drops a key, and keeps the result of a load in progress from being cached.
func (s *shared[K, V]) forget(key K) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.values.Remove(key)
	delete(s.loading, key)
}

func (s *shared[K, V]) size() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.values.used
}
