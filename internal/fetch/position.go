package fetch

import (
	"context"
	"math"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
)

// Position returns where a remote segment's first batch that reaches an offset begins, or the segment's size if there
// is none. If a time is given, the batch must reach that too.
func Position(ctx context.Context, stored *cache.Segment, offset int64, timestampMs *int64) (int64, error) {
	fromMs := int64(math.MinInt64)
	if timestampMs != nil {
		fromMs = *timestampMs
	}
	byOffset, byTime := segment.Offset(offset), segment.Timestamp(fromMs)
	position, err := stored.Seek(ctx, func(m segment.Mark) bool { return byOffset(m) && byTime(m) })
	if err != nil {
		return 0, err
	}
	position, _, err = skip(stored.Log(ctx, position, position+stored.ChunkBytes), position, func(h batch.Header) bool {
		return h.LastOffset() >= offset && h.MaxTimestamp >= fromMs
	})
	return min(position, stored.FileBytes()), err
}
