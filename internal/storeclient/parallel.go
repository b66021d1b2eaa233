package storeclient

import (
	"context"
	"errors"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/store"
)

const (
	// ShortTimeout is how long a caller waits for the store when an answer can be
	// given without it.
	ShortTimeout = 3 * time.Second
	// ParallelRequests is the most segments that InParallel works on at once.
	ParallelRequests = 16
)

// InParallel calls work for each item, and returns the first failure. It starts no
// more work once the store is unavailable, and goes on past any other failure.
func InParallel[T any](items []T, work func(T) error) error {
	var group errgroup.Group
	group.SetLimit(ParallelRequests)
	outage, stop := context.WithCancel(context.Background())
	defer stop()
	for i := 0; i < len(items) && outage.Err() == nil; i++ {
		group.Go(func() error {
			err := errkind.Catch(func() error { return work(items[i]) })
			if errors.Is(err, store.ErrUnavailable) || errors.Is(err, context.Canceled) {
				stop()
			}
			return err
		})
	}
	return group.Wait()
}
