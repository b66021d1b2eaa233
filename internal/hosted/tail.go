package hosted

import (
	"context"
	"errors"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/localog"
)

// This file has one log's side of the tail. A log joins the journal that its state names, and from
// then on that journal's shipper writes its records.

const (
	// remoteTimeout is how long a caller waits for the bucket when the store neither answers nor fails.
	remoteTimeout = 20 * time.Second
	// defaultTailInterval is the bound for what is shipped although no setting gives one.
	defaultTailInterval = time.Minute
)

// logTail is how much of a log the bucket has.
type logTail struct {
	// asked is true once an append has asked to wait for the bucket, which needs a journal whatever the settings.
	asked atomic.Bool

	mu sync.Mutex
	// shipper is nil unless the log has joined a journal, as log, while Logs.doubts had the value doubts.
	shipper *shipper
	log     tail.Log
	doubts  int64
	// The bucket has the records before stored, and the disk has synced those before synced.
	stored, synced int64
	// announced is how far any run reaches. A segment is copied only once that is past its end.
	announced int64
	// wanted and sealed are what callers are waiting for stored and announced to reach.
	wanted, sealed int64
	// arrivals say when the records from stored on were appended, oldest first.
	arrivals []arrival

	// pieces is the run of the latest pieces that this process has written. An entry has named it up to named.
	pieces tail.Run
	named  int64
	// Pieces have the records before inPieces, and are to be written up to pieceUntil.
	inPieces, pieceUntil int64
	bytesSincePiece      int64

	// While hides is true, readers see only the records before visible.
	hides   bool
	visible int64

	failure error
	retryAt time.Time
	// changed is closed when a waiter may have something new, and is nil while nobody waits.
	changed chan struct{}
}

// arrival says that the records before next, and after those of the arrival before it, came at or after a time.
type arrival struct {
	next int64
	at   time.Time
}

// update changes the tail under its lock, and wakes the waiters.
func (t *logTail) update(change func()) {
	t.mu.Lock()
	defer t.mu.Unlock()
	change()
	t.visible, t.announced = max(t.visible, t.stored), max(t.announced, t.stored)
	t.dropArrivals(t.stored)
	if t.changed != nil {
		close(t.changed)
		t.changed = nil
	}
}

func (t *logTail) dropArrivals(until int64) {
	t.arrivals = slices.DeleteFunc(t.arrivals, func(a arrival) bool { return a.next <= until })
}

// nextChange needs the tail's lock.
func (t *logTail) nextChange() <-chan struct{} {
	if t.changed == nil {
		t.changed = make(chan struct{})
	}
	return t.changed
}

// arrive notes records, and reports whether they are the only ones that wait. Records that come close together
// share the first one's time, so that the list stays short. The caller holds the tail's lock.
func (t *logTail) arrive(next int64, now time.Time, interval time.Duration) (first bool) {
	const share = 16
	n := len(t.arrivals)
	switch {
	case next <= t.stored || n > 0 && next <= t.arrivals[n-1].next:
		return false
	case n > 0 && now.Sub(t.arrivals[n-1].at) <= max(interval, now.Sub(t.arrivals[0].at), time.Second/10)/share:
		t.arrivals[n-1].next = next
	default:
		t.arrivals = append(t.arrivals, arrival{next, now})
	}
	return n == 0
}

// waitsForBucket reports whether a topic's synced appends are answered only once the bucket has them.
func waitsForBucket(t config.Topic) bool { return t.RemoteTailAck && t.RemoteStorageEnable }

// tailInterval is the longest that a topic's records may stay on one disk, or is negative.
func tailInterval(t config.Topic) time.Duration {
	switch {
	case waitsForBucket(t):
		return 0 // Readers cannot see a buffered record before it is shipped.
	case !t.RemoteStorageEnable || t.RemoteTailMs < 0:
		return -1
	}
	const longest = math.MaxInt64 / int64(time.Millisecond) / 16
	return time.Duration(min(t.RemoteTailMs, longest)) * time.Millisecond
}

func tailOf(p ids.Partition, state *logstate.State) tail.Log {
	return tail.Log{Topic: p.Topic, TopicID: state.TopicID, Partition: p.Number, Epoch: state.Epoch()}
}

// noteAppend sees to it that the records before next are shipped in time.
func (l *Log) noteAppend(next int64, bytes int) {
	t, interval := &l.tail, tailInterval(l.settings())
	t.mu.Lock()
	first, s := t.arrive(next, l.logs.tails.Now(), interval), t.shipper
	t.bytesSincePiece += int64(bytes)
	large := t.bytesSincePiece >= l.logs.pieceBytes && interval >= 0
	if large {
		t.bytesSincePiece, t.pieceUntil = 0, max(t.pieceUntil, next)
	}
	t.mu.Unlock()
	switch {
	case s != nil && (first || large):
		s.schedule(l)
	case s == nil && first && interval >= 0:
		l.watching.Kick()
	}
}

// checkCanWait refuses an append that is to wait for the bucket, if the bucket can promise nothing.
func (ls *Logs) checkCanWait(ctx context.Context, topic string) error {
	if !ls.Settings.Topic(topic).RemoteStorageEnable {
		return errkind.Precondition.Errorf("an append to topic %s cannot wait for the store, "+
			"because its remote.storage.enable is false", topic)
	}
	if ls.catalog.ConditionalWrites() {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, remoteTimeout)
	defer cancel()
	if err := ls.catalog.ReadyToWrite(ctx); err != nil {
		return errkind.Unavailable.Errorf("an append cannot wait for a store that has not passed its check: %w", err)
	}
	if !ls.catalog.ConditionalWrites() {
		return errkind.Precondition.Errorf("an append cannot wait for this store: without conditional writes, " +
			"an adoption could not stop a former owner from acknowledging records")
	}
	return nil
}

// awaitStored returns once the bucket has the records before next, which are synced.
func (l *Log) awaitStored(ctx context.Context, next int64) error {
	l.tail.mu.Lock()
	l.tail.synced = max(l.tail.synced, next)
	l.tail.mu.Unlock()
	return l.awaitJournal(ctx, l.hasStored(next))
}

func (l *Log) hasStored(next int64) func(*logTail) bool {
	l.tail.asked.Store(true)
	return func(t *logTail) bool {
		t.wanted = max(t.wanted, next)
		// A release that knows no fence must already be unable to adopt the log.
		return t.stored >= next && (l.state().RemoteAck || !waitsForBucket(l.settings()))
	}
}

func (l *Log) awaitAllStored(ctx context.Context) error {
	if err := l.local.Sync(); err != nil {
		return err
	}
	return l.awaitJournal(ctx, l.hasStored(l.local.Offsets().End))
}

// announce comes before the copy of a segment that ends at next. Without it, a sidecar that runs on a stale
// copy of the disk could tier its own records in place of those that the journal has for the same offsets.
func (l *Log) announce(ctx context.Context, next int64) error {
	if l.state().Journal.IsZero() {
		return nil
	}
	segments := l.segments()
	// One entry serves all segments that are sealed by now.
	sealed := max(segments[len(segments)-1].BaseOffset, next)
	return l.awaitJournal(ctx, func(t *logTail) bool {
		if t.announced < next {
			t.sealed = max(t.sealed, sealed)
		}
		return t.shipper != nil && t.announced >= next
	})
}

// awaitJournal has the shipper work until done, which is called under the tail's lock, returns true.
func (l *Log) awaitJournal(caller context.Context, done func(*logTail) bool) error {
	ctx, cancel := context.WithTimeout(caller, remoteTimeout)
	defer cancel()
	t := &l.tail
	t.mu.Lock()
	before := t.failure
	t.retryAt = time.Time{}
	t.mu.Unlock()
	for {
		t.mu.Lock()
		ok, failure, changed := done(t), t.failure, t.nextChange()
		t.mu.Unlock()
		var err error
		switch s := l.joined(); {
		case ok:
			return nil
		case l.removed():
			return l.checkNotRemoved()
		case l.gone():
			return l.lostError()
		case l.offline():
			return l.local.Err()
		case failure != nil && failure != before: //nolint:errorlint // Each failure is a value of its own.
			err = failure
		case s == nil || waitsForBucket(l.settings()) && !l.state().RemoteAck:
			err = l.withLock(ctx, l.joinForWaiter)
		case l.logs.work.Stopped():
			s.schedule(l)
			err = s.drain(ctx)
		default:
			s.schedule(l)
			select {
			case <-changed:
			case <-l.stopped.Done():
			case <-ctx.Done():
				err = ctx.Err()
			}
		}
		if caller.Err() != nil {
			return caller.Err()
		} else if errors.Is(err, context.DeadlineExceeded) {
			err = errors.New("it has not answered in time")
		}
		if err != nil && !l.gone() {
			return errkind.Unavailable.Errorf("the store does not have the newest records of %s yet: %w", l.Partition, err)
		}
	}
}

func (l *Log) joinForWaiter(ctx context.Context) error {
	err := l.checkOwnership(ctx)
	if err == nil && !l.gone() && l.state().Journal.IsZero() {
		return errors.New("remote.storage.enable is false")
	}
	return err
}

// joined returns the log's shipper, or nil if the log must be compared with the journal first.
func (l *Log) joined() *shipper {
	t := &l.tail
	t.mu.Lock()
	s, log, doubts := t.shipper, t.log, t.doubts
	t.mu.Unlock()
	if s == nil || doubts != l.logs.doubts() || l.gone() || s.Fenced(log) {
		return nil
	}
	return s
}

// join lets the log's records into the journal. Its state must have been read after the last entry of
// any other process, which may have tiered records and then trimmed their entries. The caller holds the log's lock.
func (l *Log) join(ctx context.Context) error {
	for range writeAttempts {
		if l.gone() || l.state().Journal.IsZero() || l.joined() != nil {
			return nil
		}
		s, err := l.logs.loadedShipper(ctx, l.state().Journal)
		if err != nil {
			return err
		}
		doubts, state := l.logs.doubts(), l.state()
		outrun, err := l.outrun(ctx, state)
		if err != nil {
			return err
		}
		if l.agreed && l.agreedAt == doubts && !outrun {
			l.attach(s, state, doubts)
			return nil
		}
		l.agreed = false
		if err := l.reconcile(ctx); err != nil {
			return err
		}
	}
	if l.gone() {
		return nil
	}
	return errkind.Unavailable.Errorf("another sidecar keeps writing to the journal of %s", l.Partition)
}

func (l *Log) attach(s *shipper, state *logstate.State, doubts int64) {
	t, log, end := &l.tail, tailOf(l.Partition, state), l.local.Offsets().End
	has := s.Extent(log, state.End())
	t.update(func() {
		t.shipper, t.log, t.doubts = s, log, doubts
		t.stored, t.announced, t.inPieces = has.Stored, has.Last.Next, has.InPieces
		t.pieces, t.named = tail.Run{}, 0
		t.arrive(end, l.logs.tails.Now(), 0)
		// What an earlier process has left may be of any age, so it goes at once.
		if tailInterval(l.settings()) >= 0 {
			t.wanted = max(t.wanted, min(l.endAtOpen, end))
		}
	})
	s.schedule(l)
}

// outrun reports whether the journal shows that the log has another writer: an adopter,
// or a copy of this disk whose records this one lacks.
func (l *Log) outrun(ctx context.Context, state *logstate.State) (bool, error) {
	if state.Journal.IsZero() {
		return false, nil
	}
	s, err := l.logs.loadedShipper(ctx, state.Journal)
	if err != nil {
		return false, err
	}
	log := tailOf(l.Partition, state)
	last, local := s.Extent(log, state.End()).Last, l.local.Offsets()
	switch {
	case s.Fenced(log), last.Next > local.End:
		return true, nil
	case last.Next <= max(state.End(), local.LocalStart) || last.LastCRC == 0:
		return false, nil
	}
	crc, err := l.lastCRC(last.Next)
	if errors.Is(err, localog.ErrCorrupt) {
		return false, nil // Deleting the damaged records must stay possible.
	}
	return err == nil && crc != last.LastCRC, err
}

// applyTailSettings starts or stops hiding the records that the bucket lacks.
func (l *Log) applyTailSettings() {
	t, hides := &l.tail, waitsForBucket(l.settings())
	var s *shipper
	t.update(func() {
		if hides && !t.hides {
			t.visible = max(t.visible, l.local.Offsets().End) // Readers may have seen those.
		}
		t.hides, t.retryAt, s = hides, time.Time{}, t.shipper
	})
	if s != nil {
		s.schedule(l)
	}
}

// saveVisible lets readers go on after a restart while the store is down. The caller holds the log's lock.
func (l *Log) saveVisible(context.Context) error {
	t, c := &l.tail, l.claim.Load()
	t.mu.Lock()
	hides, stored := t.hides, t.stored
	t.mu.Unlock()
	if !hides || !c.Owning() || stored <= max(c.Stored, c.State.End()) {
		return nil
	}
	changed := c.Claim
	changed.Stored = stored
	return l.saveClaim(changed)
}

// AwaitVisible is for a reader. After a restart, it waits until the bucket has shown how far a log with
// remote.tail.ack may be read, unless the store is down.
func (l *Log) AwaitVisible(ctx context.Context) error {
	t := &l.tail
	t.mu.Lock()
	unknown := t.hides && t.visible < l.endAtOpen && t.shipper == nil
	t.mu.Unlock()
	if !unknown || l.logs.catalog.ReadOnly() {
		return nil
	}
	_ = l.checkUnlessDown(ctx, l.checkOwnership) // A pass reports what is wrong.
	return ctx.Err()
}

// Wait returns once readers may see a record at or after offset, ctx has ended, or the log has failed.
func (l *Log) Wait(ctx context.Context, offset int64) {
	for t := &l.tail; ctx.Err() == nil && !l.gone(); {
		t.mu.Lock()
		hides, visible, changed := t.hides, t.visible, t.nextChange()
		t.mu.Unlock()
		if !hides || visible > offset {
			_ = l.Local.Wait(ctx, offset, false) // Opening the log again shows any failure.
			return
		}
		select {
		case <-changed:
		case <-l.stopped.Done():
		case <-ctx.Done():
		}
	}
}
