package catalog

import (
	"context"
	"path"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/store"
)

// ReadNewest calls read with the highest number of the series under a prefix, unless that is
// empty. get downloads that object.
func (c *Catalog) ReadNewest(
	ctx context.Context, prefix string, read func(number int64, get func(envelope.Format, any) error) error,
) error {
	return c.readNewest(ctx, series(prefix), func(key string) error {
		number, _ := strconv.ParseInt(strings.TrimSuffix(path.Base(key), ".json"), 10, 64)
		return read(number, func(format envelope.Format, into any) error { return format.Get(ctx, c.bucket, key, into) })
	})
}

// AddNumbered adds an object to the series under a prefix, or fails with ErrConflict.
func (c *Catalog) AddNumbered(ctx context.Context, prefix string, number int64, format envelope.Format, content any) error {
	return c.add(ctx, series(prefix), number, format, content)
}

// HasObjects reports whether any key begins with a prefix.
func (c *Catalog) HasObjects(ctx context.Context, prefix string) (bool, error) {
	listing, err := c.bucket.List(ctx, store.ListRequest{Prefix: prefix})
	return len(listing.Objects) > 0 || listing.Next != "", err
}
