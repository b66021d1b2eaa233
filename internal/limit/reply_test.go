package limit

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestRepliesShrinkAndOverdrawOnlySoFar(t *testing.T) {
	const mib = 1 << 20
	b := NewBudget(128 * mib)
	var replies []*Reply
	grown := 0
	for i := range 1000 {
		r := b.NewReply()
		replies = append(replies, r)
		if n := r.Reserve(1 << 30); i == 0 {
			assert.EqualValues(t, 16*mib, n)
		}
		if r.Grow(mib) {
			grown++
		}
	}
	assert.Less(t, grown, 100)
	assert.Less(t, b.Used(), int64(128*mib+1000*minFrameBytes))
	assert.True(t, b.RepliesShrunk())
	for _, r := range replies {
		r.Keep(0)
	}
	assert.Zero(t, b.Used())

	alone := b.NewReply()
	assert.True(t, alone.Grow(1<<30))
	assert.False(t, b.NewReply().Grow(1))
	alone.Keep(mib)
	assert.True(t, b.NewReply().Grow(1))
}
