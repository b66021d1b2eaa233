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
	// frameShare is the part of the free budget that one frame may take.
	frameShare = 8
)

// framePools has a pool for each power of two.
var framePools [21]sync.Pool

// Frame is the data of one message of a reply, charged to a budget.
type Frame struct {
	// Data may be shortened.
	Data    []byte
	whole   *[]byte
	budget  *Budget
	charged sync.Once
}

// NewFrame returns a frame of want bytes, or fewer if want is large or memory
// short. It never waits: the limit on streams bounds the smallest frames.
func (b *Budget) NewFrame(want int64) *Frame {
	share := (b.half - b.frames.Load()) / frameShare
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

// FramesShrunk reports whether unsent frames are making new ones smaller.
func (b *Budget) FramesShrunk() bool { return (b.half-b.frames.Load())/frameShare < MaxFrameBytes }

// Free gives the frame's memory back, for use by another.
func (f *Frame) Free() {
	f.Abandon()
	framePools[bits.TrailingZeros(uint(len(*f.whole)))].Put(f.whole)
}

// Abandon ends the charge for a frame that may still be read. Free may follow.
func (f *Frame) Abandon() { f.charged.Do(func() { f.budget.frames.Add(-int64(len(*f.whole))) }) }
