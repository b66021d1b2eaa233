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
	// OneSegment takes a partition's remote batches from one segment only, as Kafka does. Each segment
	// costs up to three requests in sequence, so many small segments would make a reply slow.
	OneSegment bool
	// Closing Hurry ends the wait for data early.
	Hurry <-chan struct{}
	// Reserve, if set, is called once the wait is over, and may lower MaxBytes to what it returns.
	// It is told whether there is remote data to send, and no local partition to hold up.
	Reserve func(remote bool) int64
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
	// Segment identifies that remote segment, as far as it is known.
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

	// found receives the results of lookups in the bucket, and pending counts those that are still running.
	found   chan lookup
	pending int
	slots   chan struct{}
	// hasLocal is true if some partition is answered without the store.
	hasLocal bool

	// capped is true if the request's MaxBytes left data unsent.
	capped atomic.Bool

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
	// idle, if set, cancels a remote read that makes no progress. stalled is true once that has happened.
	idle    *time.Timer
	stalled bool
	// aborted is sent with the next frame. listed has the marker offset of every transaction that has been
	// added to it, so that none is sent twice.
	aborted []txn.Aborted
	listed  map[int64]bool
	// openedLate is true if its lookup was still running when the request's MaxBytes was divided up.
	openedLate bool
	// segment is the last remote segment that was read.
	segment ids.ID
	sent    int64
	// answered is true if the last frame had the partition's final offsets, so that no empty frame need
	// follow.
	answered bool
	// wantsMore is true if the partition has more to send than its share of the request's MaxBytes.
	wantsMore bool
}

func (p *part) isLocal() bool { return p.log.hosted != nil && p.Offset >= p.log.localStart }

// Fetch passes each frame to send, one at a time, and reports whether MaxBytes left data unsent. It fails
// only if send fails or ctx ends. A partition's own failure is sent in one of its frames.
func (r *Reader) Fetch(ctx context.Context, request Request, send func(Reply) error) (capped bool, _ error) {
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
		remote := slices.ContainsFunc(f.parts, (*part).hasData) && !slices.ContainsFunc(f.parts, (*part).isLocal)
		f.MaxBytes = min(f.MaxBytes, f.Reserve(remote))
	}
	f.readShares(ctx)
	f.readLeftover(ctx)
	return f.capped.Load(), context.Cause(ctx)
}

// readShares divides MaxBytes among the partitions in the request's order, using sizes that are known
// without asking the store. It then reads the remote partitions in parallel with the local ones.
func (f *fetch) readShares(ctx context.Context) {
	var local, remote []func()
	left, first := f.MaxBytes, true
	f.hasLocal = slices.ContainsFunc(f.parts, (*part).isLocal)
	for _, p := range f.parts {
		p.openedLate = p.pending
		if p.openedLate {
			continue
		}
		if !p.hasData() {
			local = append(local, func() { f.answer(p) })
			continue
		}
		share, atLeastOne := min(p.MaxBytes, left), first
		first = false
		if len(f.parts) > 1 {
			bound, more := f.measure(p, share, atLeastOne)
			p.wantsMore = more && share < p.MaxBytes
			share, left = min(share, bound), max(left-bound, 0)
		}
		read := func() {
			f.read(ctx, p, share, atLeastOne)
			if !p.wantsMore {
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

// readLeftover gives the unused part of MaxBytes to the partitions that got too small a share, or none.
func (f *fetch) readLeftover(ctx context.Context) {
	f.finishLookups(ctx)
	for _, p := range f.parts {
		// The reply's first batch may exceed the limits. If nothing has been sent yet, the partition that
		// was allowed that batch has failed, so the next one with data is allowed it.
		if p.openedLate || p.wantsMore || f.total == 0 && p.hasData() && !p.stalled {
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
		remoteFailure := p.err != nil && p.log.Start <= p.Offset && p.Offset < p.log.localStart
		_ = f.emit(p, nil, remoteFailure) // If sending fails, emit cancels the whole fetch.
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
