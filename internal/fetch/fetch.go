package fetch

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
)

const (
	parallelPartitions = 16
	// openPatience is how long partitions with data wait for one that has to be
	// looked up in the bucket. After that it loses its place in the order.
	openPatience = 250 * time.Millisecond
	// remotePoll is how often a waiting fetch looks for new remote segments.
	remotePoll = time.Second
)

// Partition is one partition of a request.
type Partition struct {
	ids.Partition
	Offset int64
	// MaxBytes is above 0.
	MaxBytes int64
}

// Request is a fetch whose limits are all above 0.
type Request struct {
	Partitions         []Partition
	MaxBytes, MinBytes int64
	MaxWait            time.Duration
	// Hurry, once closed, ends the wait.
	Hurry <-chan struct{}
}

// Reply is one frame of a fetch.
type Reply struct {
	// Index is that of the partition in the request.
	Index int
	// Frame is nil if there is no data.
	Frame                        *limit.Frame
	NextOffset, LogStart, LogEnd int64
	Err                          error
	// Remote is true if the data or the error came from reading a remote segment.
	Remote bool
}

// fetch is a fetch in progress.
type fetch struct {
	*Reader
	Request
	parts []*part
	fail  context.CancelCauseFunc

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
	// opened is nil once log or err is known and has been noticed.
	opened chan struct{}
	sent   int64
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
	for deadline := time.Now().Add(request.MaxWait); ; {
		f.openAll(ctx, &lookups)
		left := time.Until(deadline)
		if left <= 0 || ctx.Err() != nil || f.satisfied() || !f.await(ctx, left) {
			break
		}
	}
	f.readShares(ctx)
	f.readLeftover(ctx)
	return f.cut.Load(), context.Cause(ctx)
}

// openAll finds each partition's range. Those in the bucket are asked at once,
// and left with opened set if they are slow while others have data.
func (f *fetch) openAll(ctx context.Context, lookups *sync.WaitGroup) {
	var slots chan struct{}
	for _, p := range f.parts {
		if p.err != nil {
			continue
		}
		open := func() {
			p.err = errkind.Catch(func() (err error) {
				if p.log, err = f.open(ctx, p.Partition.Partition, p.Offset); err != nil {
					return err
				}
				return p.log.check(p.Offset)
			})
		}
		if l, err := f.Logs.Hosted(p.Partition.Partition); l != nil || err != nil || len(f.parts) == 1 {
			open()
			continue
		}
		if slots == nil {
			slots = make(chan struct{}, parallelPartitions)
		}
		opened := make(chan struct{})
		p.opened = opened
		lookups.Go(func() {
			slots <- struct{}{}
			open()
			<-slots
			close(opened)
		})
	}
	for waiting := slots != nil; waiting; {
		waiting = !f.noticeOpened(ctx) && !f.anyData()
	}
}

// noticeOpened waits a while, and reports whether every partition is open.
func (f *fetch) noticeOpened(ctx context.Context) bool {
	patience, cancel := context.WithTimeout(context.WithoutCancel(ctx), openPatience)
	defer cancel()
	all := true
	for _, p := range f.parts {
		if p.opened == nil {
			continue
		}
		select {
		case <-p.opened:
		case <-patience.Done():
		}
		select {
		case <-p.opened:
			p.opened = nil
		default:
			all = false
		}
	}
	return all
}

func (p *part) hasData() bool { return p.opened == nil && p.err == nil && p.Offset < p.log.End }

func (f *fetch) anyData() bool {
	for _, p := range f.parts {
		if p.hasData() {
			return true
		}
	}
	return false
}

// satisfied reports whether waiting any longer would be pointless.
func (f *fetch) satisfied() bool {
	var total int64
	for _, p := range f.parts {
		if p.opened != nil || p.err != nil {
			return true
		}
		if total < f.MinBytes && p.hasData() {
			// Data past a limit counts, since no wait would add to the reply.
			most := min(p.MaxBytes, f.MaxBytes, f.MinBytes)
			if bound, more := f.measure(p, most, true); more {
				total += max(bound, most)
			} else {
				total += bound
			}
		}
	}
	return total >= min(f.MinBytes, f.MaxBytes)
}

// await returns when a partition may have grown, or after the time given. It
// returns false if told to hurry.
func (f *fetch) await(ctx context.Context, most time.Duration) bool {
	for _, p := range f.parts {
		if p.log.hosted == nil {
			most = min(most, remotePoll)
		}
	}
	ctx, wake := context.WithTimeout(ctx, most)
	var waiters sync.WaitGroup
	for _, p := range f.parts {
		if p.log.hosted != nil {
			waiters.Go(func() {
				_ = p.log.hosted.Local.Wait(ctx, p.log.End, false) // Opening it again shows any failure.
				wake()
			})
		}
	}
	defer waiters.Wait()
	defer wake()
	select {
	case <-ctx.Done():
		return true
	case <-f.Hurry:
		return false
	}
}

// readShares shares the limit out in the request's order, by what is known
// without the store, and then reads the remote partitions beside the local ones.
func (f *fetch) readShares(ctx context.Context) {
	var local, remote []func()
	left, first := f.MaxBytes, true
	for _, p := range f.parts {
		if p.opened != nil {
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
	for _, p := range f.parts {
		late := p.opened != nil
		if late {
			<-p.opened
			p.opened = nil
		}
		// The first batch passes on if the partition that had the right to it failed.
		if late || p.starved || f.total == 0 && p.hasData() {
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
	if err := f.send(Reply{p.index, frame, p.Offset, p.log.Start, p.log.End, p.err, remote}); err != nil {
		f.fail(err)
		return errNotSent
	}
	return nil
}
