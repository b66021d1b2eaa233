package remote

import (
	"errors"
	"log/slog"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
)

var someSegment = ids.SegmentID{Partition: ids.Partition{Topic: "t", TopicID: ids.ID{1}}, ID: ids.ID{2}}

func TestAFailureThatIsNotRepeatedEnds(t *testing.T) {
	var log strings.Builder
	f, now := newFailures(slog.New(slog.NewTextHandler(&log, nil))), time.Now()
	f.now = func() time.Time { return now }
	for range 25 {
		now = now.Add(time.Second)
		f.note(Attempt{Operation: Reading, Segment: someSegment, Err: errors.New("no")})
	}
	assert.Equal(t, 3, strings.Count(log.String(), "\n"))
	now = now.Add(failureLifetime - time.Second)
	assert.Len(t, f.partitions(), 1)
	now = now.Add(time.Second)
	assert.Empty(t, f.partitions())
}

func TestDamageShowsUntilTheSegmentIsDeleted(t *testing.T) {
	f := newFailures(slog.New(slog.DiscardHandler))
	f.note(Attempt{Operation: Reading, Segment: someSegment, Err: errkind.DataLoss.Errorf("one chunk")})
	f.note(Attempt{Operation: Reading, Segment: someSegment})
	assert.Error(t, f.of(someSegment.Partition))
	f.note(Attempt{Operation: Deleting, Segment: someSegment})
	assert.NoError(t, f.of(someSegment.Partition))
}
