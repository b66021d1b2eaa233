package limit

import (
	"bytes"
	"io"
	"math"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// steadyReader records the longest pause between two reads.
type steadyReader struct {
	last  time.Time
	pause time.Duration
}

func (r *steadyReader) Read(p []byte) (int, error) {
	r.pause, r.last = max(r.pause, time.Since(r.last)), time.Now()
	return len(p), nil
}

func TestAQuotaIsSharedAndSmooth(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Quota
		q.Set(1 << 20)
		start := time.Now()
		var readers sync.WaitGroup
		for range 2 {
			readers.Go(func() {
				r := &steadyReader{last: start}
				assert.NoError(t, q.ReadFull(t.Context(), r, make([]byte, 5<<20)))
				assert.LessOrEqual(t, r.pause, 200*time.Millisecond)
			})
		}
		readers.Wait()
		assert.InDelta(t, 10, time.Since(start).Seconds(), 0.1)
	})
}

func TestAChangedQuotaAppliesToTransfersUnderWay(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Quota
		q.Set(1)
		start, content := time.Now(), bytes.Repeat([]byte("x"), 1000)
		time.AfterFunc(3*time.Second, func() { q.Set(math.MaxInt64) })
		got, err := io.ReadAll(q.Pace(t.Context(), io.NewSectionReader(bytes.NewReader(content), 0, 1000)))
		assert.NoError(t, err)
		assert.Equal(t, content, got)
		assert.InDelta(t, 3, time.Since(start).Seconds(), 0.3)
	})
}
