package limit

import (
	"testing"
	"testing/synctest"
	"time"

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

func TestRemoteRepliesTakeTurnsInsteadOfShrinking(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBudget(16 << 20)
		first, second, third, stalled := b.NewReply(), b.NewReply(), b.NewReply(), b.NewReply()
		assert.EqualValues(t, 2<<20, stalled.ReserveRemote(t.Context(), 1<<30))
		assert.False(t, stalled.hasTurn, "memory is not short")
		stalled.Keep(8 << 20)

		assert.EqualValues(t, remoteReplyBytes, first.ReserveRemote(t.Context(), 1<<30))
		assert.EqualValues(t, 1<<20, second.ReserveRemote(t.Context(), 1<<20))
		began := time.Now()
		assert.EqualValues(t, minFrameBytes, third.ReserveRemote(t.Context(), 1<<30), "no turn came")
		assert.Equal(t, longestTurnWait, time.Since(began))
		third.Keep(0)

		time.AfterFunc(time.Second, first.EndTurn)
		assert.EqualValues(t, minFrameBytes, third.ReserveRemote(t.Context(), 1<<30), "unsent replies have borrowed it all")
		assert.Equal(t, longestTurnWait+time.Second, time.Since(began))
		for _, r := range []*Reply{first, second, third, stalled} {
			r.EndTurn()
			r.Keep(0)
		}
		assert.Zero(t, b.Used())
		assert.True(t, b.remoteTurns.TryAcquire(2))
	})
}
