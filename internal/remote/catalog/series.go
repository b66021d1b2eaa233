package catalog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/store"
)

// ErrConflict means that a state or a topic record was not written, or is not the newest.
var ErrConflict = errors.New("the log's state has moved on")

const (
	// keptInSeries leaves an older object to fall back on if the newest is damaged.
	keptInSeries = 2
	// seriesReadAttempts is how often a reader starts again because the newest object was pruned.
	seriesReadAttempts = 3
)

// series is the prefix of numbered objects, of which the highest counts. Each is
// created only if absent, so of two writers only one can add the next.
type series string

func (s series) key(number int64) string { return fmt.Sprintf("%s%020d.json", s, number) }

// numbers ascend.
func (c *Catalog) numbers(ctx context.Context, s series) (numbers []int64, err error) {
	err = c.listAll(ctx, string(s), func(listing store.Listing) {
		for _, object := range listing.Objects {
			digits := strings.TrimSuffix(strings.TrimPrefix(object.Key, string(s)), ".json")
			if number, err := strconv.ParseInt(digits, 10, 64); err == nil && s.key(number) == object.Key {
				numbers = append(numbers, number)
			}
		}
	})
	slices.Sort(numbers)
	return numbers, err
}

// readNewest calls get with the newest key, unless the series is empty.
func (c *Catalog) readNewest(ctx context.Context, s series, get func(key string) error) error {
	for range seriesReadAttempts {
		numbers, err := c.numbers(ctx, s)
		if err != nil || len(numbers) == 0 {
			return err
		}
		if err := get(s.key(numbers[len(numbers)-1])); !errors.Is(err, store.ErrNotFound) {
			return err
		}
	}
	return errkind.Unavailable.Errorf("%s changes faster than it can be read", s)
}

// checkNewest fails with ErrConflict unless number is the highest. It returns all numbers.
func (c *Catalog) checkNewest(ctx context.Context, s series, number int64) ([]int64, error) {
	numbers, err := c.numbers(ctx, s)
	if err == nil && (len(numbers) == 0 || numbers[len(numbers)-1] != number) {
		err = ErrConflict
	}
	return numbers, err
}

// add writes an object of a series, and prunes the old ones.
func (c *Catalog) add(ctx context.Context, s series, number int64, format envelope.Format, content any) error {
	if err := c.ReadyToWrite(ctx); err != nil {
		return err
	}
	if err := format.Put(ctx, c.bucket, s.key(number), content); errors.Is(err, store.ErrExists) {
		return ErrConflict
	} else if err != nil {
		return err
	}
	// A stale writer may have found its number free because it had been pruned.
	numbers, err := c.checkNewest(ctx, s, number)
	if err != nil {
		return err
	}
	for _, old := range numbers[:max(len(numbers)-keptInSeries, 0)] {
		if err := c.bucket.Delete(ctx, store.DeleteRequest{Key: s.key(old)}); err != nil {
			c.options.Log.Debug("an old state is left for the next write to prune", "error", err)
		}
	}
	return nil
}
