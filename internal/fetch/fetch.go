package fetch

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/txn"
)

const parallelPartitions = 16

// Partition is one partition of a request.
type Partition struct {
	ids.Partition
	Offset int64
	// MaxBytes is above 0.
	MaxBytes int64
	// EmptyIfAbsent reads a partition that does not exist as a log with no records.
	EmptyIfAbsent bool
}

// Request is a fetch whose limits are all above 0.
type Request struct {
	Partitions         []Partition
	MaxBytes, MinBytes int64
	MaxWait            time.Duration
	// ReadCommitted stops at the last stable offset, and lists the aborted transactions.
	ReadCommitted bool
	// OneSegment takes a partition's remote batches from one segment only, as Kafka does. Each
	// costs up to three requests, one after another, so many small ones would make a reply slow.
	OneSegment bool
	// Hurry, once closed, ends the wait.
	Hurry <-chan struct{}
	// Reserve, if set, is called once the wait is over, and may lower MaxBytes to what it returns.
	Reserve func() int64
}

// Reply is one frame of a fetch.
type Reply struct {
	// Index is that of the partition in the request.
	Index int
	// Frame is nil if there is no data.
	Frame                        *limit.Frame
	NextOffset, LogStart, LogEnd int64
	// LastStable is LogEnd, unless the request is ReadCommitted.
	LastStable int64
	// Aborted has the aborted transactions with records in this frame that no earlier frame has listed.
	// A transaction's FirstOffset is at or before its first batch in the reply.
	Aborted []txn.Aborted
	Err     error
	// Remote is true if the data or the error came from reading a remote segment.
	Remote bool
	// Segment is that segment, as far as it is known.
	Segment ids.SegmentID
	// Hosted is true for a log that some sidecar hosts. Epochs are the log's leader epochs.
	Hosted bool
	Epochs ids.History
}

// fetch is a fetch in progress.
type fetch struct {
	*Reader
	Request
	parts []*part
	fail  context.CancelCauseFunc

	// found has the outcomes of lookups in the bucket, of which pending are still to come.
	found   chan lookup
	pending int
	slots   chan struct{}
	// hasLocal is true if some partition is answered without the store.
	hasLocal bool

	// cut is true if the request's limit left data unsent.
	cut atomic.Bool

	mu    sync.Mutex
	send  func(Reply) error
	total int64
}

// part is a partition's progress. One goroutine at a time uses it.
type part struct {
	Partition
	index int
	log   log
	// err, once set, is the partition's answer.
	err error
	// opened is true once log or err is known, and pending while a lookup is running.
	opened, pending bool
	// idle, if set, ends a remote read that makes no progress, and stalled is true once it has.
	idle    *time.Timer
	stalled bool
	// aborted goes with the next frame. listed has the marker offsets of all that were ever in it.
	aborted []txn.Aborted
	listed  map[int64]bool
	// late is true if it was pending when the limit was shared out.
	late bool
	// segment is the last remote segment that was read.
	segment ids.ID
	sent    int64
	// answered is true if the last frame said all there is to say.
	answered bool
	// starved is true if the partition could use more than it was allowed.
	starved bool
}

// Fetch gives each frame to send, one at a time, and reports whether MaxBytes
// left data unsent. It fails only if send does or ctx ends; a partition's failure
// is one of its frames.
func (r *Reader) Fetch(ctx context.Context, request Request, send func(Reply) error) (cut bool, _ error) {
	ctx, fail := context.WithCancelCause(ctx)
	var lookups sync.WaitGroup
	defer lookups.Wait()
	defer fail(nil)
	f := &fetch{Reader: r, Request: request, fail: fail, send: send}
	for i, p := range request.Partitions {
		f.parts = append(f.parts, &part{Partition: p, index: i})
	}
	f.awaitData(ctx, &lookups)
	if f.Reserve != nil {
		f.MaxBytes = min(f.MaxBytes, f.Reserve())
	}
	f.readShares(ctx)
	f.readLeftover(ctx)
	return f.cut.Load(), context.Cause(ctx)
}

// readShares shares the limit out in the request's order, by what is known
// without the store, and then reads the remote partitions beside the local ones.
func (f *fetch) readShares(ctx context.Context) {
	var local, remote []func()
	left, first := f.MaxBytes, true
	f.hasLocal = slices.ContainsFunc(f.parts, func(p *part) bool { return p.log.hosted != nil && p.Offset >= p.log.localStart })
	for _, p := range f.parts {
		if p.late = p.pending; p.late {
			continue
		}
		if !p.hasData() {
			local = append(local, func() { f.answer(p) })
			continue
		}
		share, exempt := min(p.MaxBytes, left), first
		first = false
		if len(f.parts) > 1 {
			bound, more := f.measure(p, share, exempt)
			p.starved = more && share < p.MaxBytes
			share, left = min(share, bound), max(left-bound, 0)
		}
		read := func() {
			if f.read(ctx, p, share, exempt); !p.starved {
				f.answer(p)
			}
		}
		if p.Offset < p.log.localStart && len(f.parts) > 1 {
			remote = append(remote, read)
		} else {
			local = append(local, read)
		}
	}
	var readers errgroup.Group
	if len(remote) > 0 {
		readers.SetLimit(parallelPartitions + 1)
		readers.Go(func() error { runAll(local); return nil })
		for _, read := range remote {
			readers.Go(func() error { read(); return nil })
		}
	} else {
		runAll(local)
	}
	_ = readers.Wait()
}

func runAll(steps []func()) {
	for _, step := range steps {
		step()
	}
}

// readLeftover gives what the shares left unused to those that came short.
func (f *fetch) readLeftover(ctx context.Context) {
	f.finishLookups(ctx)
	for _, p := range f.parts {
		// The first batch passes on if the partition that had the right to it failed.
		if p.late || p.starved || f.total == 0 && p.hasData() && !p.stalled {
			if p.hasData() {
				f.read(ctx, p, min(p.MaxBytes-p.sent, f.MaxBytes-f.total), f.total == 0)
			}
			f.answer(p)
		}
	}
}

// answer makes sure that the partition's last frame has its offsets or its error.
func (f *fetch) answer(p *part) {
	if !p.answered || p.err != nil {
		_ = f.emit(p, nil, p.err != nil && p.log.Start <= p.Offset && p.Offset < p.log.localStart) // A failure ends the whole fetch.
	}
}

var errNotSent = fmt.Errorf("the reply could not be sent: %w", context.Canceled)

func (f *fetch) emit(p *part, frame *limit.Frame, remote bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if frame != nil {
		f.total += int64(len(frame.Data))
		p.sent += int64(len(frame.Data))
	}
	p.answered = true
	reply := Reply{
		Index: p.index, Frame: frame, NextOffset: p.Offset, LogStart: p.log.Start, LogEnd: p.log.End, LastStable: p.log.stable,
		Aborted: p.aborted, Err: p.err, Remote: remote, Segment: ids.SegmentID{Partition: p.log.Partition, ID: p.segment},
		Hosted: p.log.Hosted, Epochs: p.log.History,
	}
	p.aborted = nil
	if err := f.send(reply); err != nil {
		f.fail(err)
		return errNotSent
	}
	return nil
}
