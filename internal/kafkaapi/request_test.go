package kafkaapi

import (
	"bytes"
	"runtime"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// Each body is the most entries for the fewest bytes, with an unknown tag on each or with none.
func TestDecodingTakesNoMoreMemoryThanIsReserved(t *testing.T) {
	const count = 2000
	for _, entry := range [][]byte{{1, 0}, {1, 1, 0, 0}, {1, 1, 0}, {1, 1, 1, 0, 0}} {
		for key, row := range apis {
			for padding := range 32 {
				r := &request{api: row, body: key.Request()}
				r.body.SetVersion(row.newest)
				if key == kmsg.Metadata {
					r.body.SetVersion(9) // Later versions need 16 more bytes for each topic.
				}
				frame := slices.Concat(make([]byte, 3), bytes.Repeat([]byte{1}, padding),
					kbin.AppendCompactArrayLen(nil, count), bytes.Repeat(entry, count), make([]byte, 16))
				var before, after runtime.MemStats
				runtime.ReadMemStats(&before)
				_, _ = r.decode(frame)
				runtime.ReadMemStats(&after)
				assert.Less(t, after.TotalAlloc-before.TotalAlloc, uint64(len(frame)*decodeFactor), key.Name())
			}
		}
	}
}
