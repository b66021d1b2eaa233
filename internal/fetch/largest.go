package fetch

import (
	"context"

	"github.com/tiercel/tiercel/internal/ids"
)

// LargestTimestamp returns a bound on the timestamps of a log's records, or -1 if none has one.
// A record that reaches the bound may have been deleted, while its segment is still there.
func (r *Reader) LargestTimestamp(ctx context.Context, p ids.Partition) (int64, error) {
	l, err := r.open(ctx, p, -1)
	if err != nil {
		return -1, err
	}
	largest := int64(-1)
	if l.hosted != nil {
		for _, segment := range l.hosted.Local.Segments() {
			largest = max(largest, segment.MaxTimestamp)
		}
		// A segment may have left the disk since the log was opened.
		l = hostedLog(l.hosted)
	}
	for offset := l.Start; offset < l.localStart; {
		place, err := r.Tier.Catalog.Locate(ctx, l.View, offset)
		if err != nil {
			return -1, err
		}
		largest, offset = max(largest, place.Metadata.MaxTimestampMs), place.Until
	}
	return largest, nil
}
