package limit

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
)

// replayTime returns how long 10 frames are held back, on two cores.
func replayTime(p *Priority, frameBytes int64) time.Duration {
	p.roundBytes, p.bytesLeft = MaxFrameBytes, 0
	began := time.Now()
	for range 10 {
		p.Yield(context.Background(), frameBytes)
	}
	return time.Since(began)
}

func readLive(p *Priority, every time.Duration, times int) {
	for range times {
		time.Sleep(every)
		p.NoteLive()
	}
}

func TestABurstOfReadsAtTheEndHoldsReplaysBackOnlyBriefly(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPriority()
		for range 2 {
			readLive(p, 10*time.Millisecond, 4)
			assert.NotZero(t, replayTime(p, MaxFrameBytes))
			time.Sleep(50 * time.Millisecond)
			assert.Zero(t, replayTime(p, MaxFrameBytes))
			time.Sleep(liveFor)
		}
	})
}

func TestReplaysRestOnlyWhileThereAreLiveReaders(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPriority()
		assert.Zero(t, replayTime(p, MaxFrameBytes))
		p.NoteLive()
		assert.Zero(t, replayTime(p, MaxFrameBytes), "a replay has merely reached the end")
		readLive(p, time.Second, 2)
		assert.Equal(t, 10*nap, replayTime(p, MaxFrameBytes))
		assert.Equal(t, nap, replayTime(p, MaxFrameBytes/10), "small frames share a rest")
		assert.Equal(t, 11*nap, p.Rested())

		p.Enable(false)
		assert.Zero(t, replayTime(p, MaxFrameBytes))
		p.Enable(true)
		time.Sleep(liveFor)
		assert.Zero(t, replayTime(p, MaxFrameBytes), "the live readers have left")
	})
}

func TestReplaysRestLongerOnABusyMachineButGoOn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPriority()
		p.sleep = func(d time.Duration) { time.Sleep(2 * d) }
		readLive(p, time.Second, 2)
		assert.Equal(t, 10*longestRest, replayTime(p, MaxFrameBytes))
	})
}

func TestACancelledReplayDoesNotWaitForItsTurn(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		p := NewPriority()
		readLive(p, time.Second, 2)
		p.turn <- struct{}{}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		p.Yield(ctx, 1)
		assert.Error(t, ctx.Err(), "it waited while another had the turn")
	})
}
