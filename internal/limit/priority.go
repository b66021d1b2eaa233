package limit

import (
	"context"
	"runtime"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// liveFor is the longest that live readers are taken to be there after one was served.
	liveFor = 2 * time.Second
	// A rest ends with the first nap that is on time, since that shows a core with nothing to do.
	// longestRest ends it in any case, so that replays go on however busy the machine is.
	nap, onTime, longestRest = time.Millisecond, 1300 * time.Microsecond, 4 * time.Millisecond
)

// Priority makes replays give way to live readers. Go has no priorities, and looks for new requests
// only when a core is idle or 10 ms have passed. So while there are live readers, replays take
// turns, and all of them rest after each frame's worth of work for every core but one.
//
// A nil Priority holds nothing back.
type Priority struct {
	off    atomic.Bool
	rested atomic.Int64

	// Live readers have been served from firstLive to lastLive, with no gap of liveFor.
	liveMu              sync.Mutex
	firstLive, lastLive time.Time

	// turn is held to use bytesLeft, which is what may pass before the next rest.
	turn                  chan struct{}
	bytesLeft, roundBytes int64
	sleep                 func(time.Duration)
}

// NewPriority returns a Priority that is enabled.
func NewPriority() *Priority {
	cores := min(runtime.NumCPU(), runtime.GOMAXPROCS(0))
	return &Priority{turn: make(chan struct{}, 1), roundBytes: int64(max(cores-1, 1)) * MaxFrameBytes, sleep: time.Sleep}
}

// Enable turns the priority on or off, also for replays under way.
func (p *Priority) Enable(on bool) { p.off.Store(!on) }

// NoteLive says that a reader got a log's newest records.
func (p *Priority) NoteLive() {
	if p == nil {
		return
	}
	p.liveMu.Lock()
	defer p.liveMu.Unlock()
	now := time.Now()
	if now.Sub(p.lastLive) >= liveFor {
		p.firstLive = now
	}
	p.lastLive = now
}

// hasLiveReaders stays true for twice as long as live reads have gone on, up to liveFor,
// because a few in a burst are only replays that reach the end.
func (p *Priority) hasLiveReaders() bool {
	p.liveMu.Lock()
	defer p.liveMu.Unlock()
	return time.Since(p.lastLive) < min(2*p.lastLive.Sub(p.firstLive), liveFor)
}

// Yield is called before a replay downloads or sends that many bytes, which are about a frame or fewer.
// It returns early if ctx ends.
func (p *Priority) Yield(ctx context.Context, bytes int64) {
	if p == nil || p.off.Load() || !p.hasLiveReaders() {
		return
	}
	select {
	case p.turn <- struct{}{}:
		defer func() { <-p.turn }()
	case <-ctx.Done():
		return
	}
	if p.bytesLeft <= 0 {
		p.rest()
		p.bytesLeft += p.roundBytes
	}
	p.bytesLeft -= bytes
}

func (p *Priority) rest() {
	began := time.Now()
	for calm := false; !calm && time.Since(began) < longestRest; {
		asleep := time.Now()
		p.sleep(nap)
		calm = time.Since(asleep) < onTime
	}
	p.rested.Add(int64(time.Since(began)))
}

// Rested returns how long replays have been held back in all.
func (p *Priority) Rested() time.Duration { return time.Duration(p.rested.Load()) }
