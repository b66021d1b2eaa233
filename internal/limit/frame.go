package limit

import (
	"math/bits"
	"sync"
)

const (
	// MaxFrameBytes is the most data in one message of a reply.
	MaxFrameBytes = 1 << 20
	// minFrameBytes is what frames shrink to when the budget is spent.
	minFrameBytes = 16 << 10
	// One frame may take the free memory divided by frameShare.
	frameShare = 8
)

// framePools has a pool for each power of two.
var framePools [21]sync.Pool

// Frame is the data of one message of a reply or an upload, charged to a budget.
type Frame struct {
	// Data may be shortened.
	Data    []byte
	whole   *[]byte
	budget  *Budget
	charged sync.Once
}

// NewFrame returns a frame of want bytes, or fewer if want is large or memory
// is short. It never waits. Frames of the smallest size can pass the budget, but
// the limit on streaming calls bounds their number.
func (b *Budget) NewFrame(want int64) *Frame {
	share := b.frameRoom()
	size := int64(minFrameBytes)
	for size < want && size < MaxFrameBytes && 2*size <= share {
		size *= 2
	}
	b.frames.Add(size)
	whole, _ := framePools[bits.TrailingZeros64(uint64(size))].Get().(*[]byte)
	if whole == nil {
		whole = new(make([]byte, size))
	}
	return &Frame{Data: (*whole)[:min(want, size)], whole: whole, budget: b}
}

// frameRoom returns the most that the next frame may take.
func (b *Budget) frameRoom() int64 {
	return (b.half - b.frames.Load() - b.requests.Load()) / frameShare
}

// FramesShrunk reports whether memory is so short that new frames are smaller than usual.
func (b *Budget) FramesShrunk() bool { return b.frameRoom() < MaxFrameBytes }

// Free gives the frame's memory back, for use by another.
func (f *Frame) Free() {
	f.Abandon()
	framePools[bits.TrailingZeros(uint(len(*f.whole)))].Put(f.whole)
}

// Abandon stops charging the budget for a frame whose data may still be in use.
// The garbage collector then frees the memory, unless Free is called later.
func (f *Frame) Abandon() { f.charged.Do(func() { f.budget.frames.Add(-int64(len(*f.whole))) }) }
