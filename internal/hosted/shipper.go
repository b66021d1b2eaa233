package hosted

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/tail"
)

const (
	// A log gets a piece for about every pieceBytes that it is given. An entry ends soon after entryBytes.
	pieceBytes = 8 << 20
	entryBytes = 8 << 20
	// retryDelay follows a failed entry. The store's client has already tried for some seconds.
	retryDelay = time.Second
)

// longAgo is when something is due that cannot wait.
var longAgo = time.Unix(0, 0)

// shipAfter is when records are due, which leaves the rest of an interval for syncs and the store.
func shipAfter(interval time.Duration) time.Duration { return interval / 5 * 3 }

// shipper writes the tails of the logs whose states name one journal. That is this sidecar's own
// journal, unless a log's directory has outlived the data.dir in which it was created.
//
// It never takes a log's lock. Its own lock is held across requests, and may be taken under a log's.
type shipper struct {
	*tail.Journal
	logs                                  *Logs
	writing, piecing, refreshing, tidying *background.Pass

	mu sync.Mutex
	// busy has the logs with records that the bucket lacks, or with pieces that no entry has named.
	busy map[*Log]bool
	// timer starts writing at wakeAt.
	timer  *time.Timer
	wakeAt time.Time
	// wantsEntry asks for an entry now, which lets older ones go. floors is then for Carry.
	wantsEntry bool
	floors     map[tail.Log]int64
	// groupsAt is when consumer groups' offsets changed first since they were shipped, or zero.
	groupsAt time.Time
	// groupsUnsure is true if they may be the same as those in the journal.
	groupsUnsure bool

	// lookups belongs to tidy.
	lookups map[tail.Log]lookup
}

// shipper returns the shipper of a journal. Making one costs no request and no goroutine.
func (ls *Logs) shipper(journal ids.ID) *shipper {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if i := slices.IndexFunc(ls.allShippers(), func(s *shipper) bool { return s.ID == journal }); i >= 0 {
		return ls.allShippers()[i]
	}
	s := &shipper{Journal: tail.Open(journal, ls.tails), logs: ls, busy: map[*Log]bool{}}
	s.writing, s.piecing = ls.newPass("writing the journal", s.write), ls.newPass("writing pieces", s.writePieces)
	s.refreshing, s.tidying = ls.newPass("checking the journal", s.refresh), ls.newPass("trimming the journal", s.tidy)
	ls.shippers.Store(new(append(slices.Clone(ls.allShippers()), s)))
	return s
}

// newPass returns a pass that logs a failure once, not at each retry.
func (ls *Logs) newPass(name string, work func(context.Context) error) *background.Pass {
	failing := false
	return background.NewPass(ls.work, work, func(err error) {
		if err != nil && !failing {
			ls.Log.Warn(name+" failed, and will be retried", "error", err)
		} else if err == nil && failing {
			ls.Log.Info(name + " works again")
		}
		failing = err != nil
	})
}

func (ls *Logs) allShippers() []*shipper {
	if all := ls.shippers.Load(); all != nil {
		return *all
	}
	return nil
}

// doubts rises whenever another process is found to have written one of the journals.
func (ls *Logs) doubts() (count int64) {
	for _, s := range ls.allShippers() {
		count += s.OthersWrote()
	}
	return count
}

func (ls *Logs) loadedShipper(ctx context.Context, journal ids.ID) (*shipper, error) {
	s := ls.shipper(journal)
	if s.Loaded() {
		return s, nil
	}
	return s, s.withLock(ctx, func() error {
		if s.Loaded() {
			return nil
		}
		return s.Load(ctx)
	})
}

// withLock runs requests that may bring news of other writers, and passes that on to the logs.
func (s *shipper) withLock(ctx context.Context, work func() error) error {
	unlock, err := s.logs.lock(ctx, ids.Partition{TopicID: s.ID})
	if err != nil {
		return err
	}
	defer unlock()
	before := s.News()
	err = work()
	if s.News() != before {
		for _, l := range s.logs.All() {
			if state := l.state(); state != nil && !state.Journal.IsZero() && !l.gone() && l.joined() == nil {
				l.tail.update(func() {})
				l.watching.Kick()
			}
		}
	}
	return err
}

// schedule has the shipper look at a log when that is due.
func (s *shipper) schedule(l *Log) {
	w := l.waiting()
	if w.idle {
		return
	}
	s.mu.Lock()
	s.busy[l] = true
	s.mu.Unlock()
	if w.needsPieces {
		s.piecing.Kick()
	}
	if w.announces {
		w.dueAt = longAgo
	}
	s.wake(w.dueAt)
}

// wake makes sure that write runs at or before a time, unless that is zero.
func (s *shipper) wake(at time.Time) {
	if at.IsZero() || s.logs.work.Stopped() {
		return
	}
	delay := at.Sub(s.Now())
	if delay <= 0 {
		s.writing.Kick()
		return
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.wakeAt.After(s.Now()) && !s.wakeAt.After(at) {
		return
	}
	// A timer whose time has come is left to fire.
	if s.wakeAt.After(s.Now()) {
		s.timer.Stop()
	}
	s.timer, s.wakeAt = time.AfterFunc(delay, s.writing.Kick), at
}

// waiting is what a log needs of its shipper.
type waiting struct {
	log      *Log
	interval time.Duration
	// dueAt is when it needs an entry, or zero. A caller is waiting for that if urgent is true.
	dueAt  time.Time
	urgent bool
	// hasRecords is true if there are records for an entry, and unnamed if there are pieces for one.
	hasRecords, unnamed bool
	// announces is true if a segment's copy is waiting for an entry, which need not have its records.
	announces         bool
	needsPieces, idle bool
}

func (l *Log) waiting() waiting {
	t, w := &l.tail, waiting{log: l, interval: tailInterval(l.settings())}
	t.mu.Lock()
	defer t.mu.Unlock()
	w.needsPieces, w.unnamed = t.pieceUntil > t.inPieces, t.pieces.Next > t.named
	wanted := t.wanted > t.stored
	// An entry does not repeat what pieces are about to hold. It follows when they are written.
	w.hasRecords = (wanted || len(t.arrivals) > 0 && w.interval >= 0) && t.pieceUntil <= max(t.stored, t.inPieces)
	progress := w.hasRecords || t.pieces.Next > t.stored
	switch {
	case wanted && progress:
		w.dueAt, w.urgent = longAgo, true
	case progress && len(t.arrivals) > 0 && w.interval >= 0:
		w.dueAt = t.arrivals[0].at.Add(shipAfter(w.interval))
	}
	if !w.dueAt.IsZero() && t.retryAt.After(w.dueAt) {
		w.dueAt, w.urgent = t.retryAt, false
	}
	w.hasRecords = w.hasRecords && !t.retryAt.After(l.logs.tails.Now())
	w.announces = t.sealed > t.announced
	w.idle = w.dueAt.IsZero() && !w.announces && !w.needsPieces && !w.unnamed
	return w
}

// survey returns the logs that need something, the most pressing first. A log that drops out
// is scheduled again by its next append, or when it joins again.
func (s *shipper) survey() (all []waiting) {
	s.mu.Lock()
	busy := s.busy
	s.busy = map[*Log]bool{}
	for l := range busy {
		if w := l.waiting(); !w.idle && !l.offline() && l.joined() == s {
			all, s.busy[l] = append(all, w), true
		}
	}
	s.mu.Unlock()
	slices.SortFunc(all, func(a, b waiting) int {
		p, q := a.log.Partition, b.log.Partition
		return cmp.Or(a.dueAt.Compare(b.dueAt), cmp.Compare(p.Topic, q.Topic), cmp.Compare(p.Number, q.Number))
	})
	return all
}

// agenda is what the next entry is to hold.
type agenda struct {
	logs   []waiting
	groups bool
	// due is false if no entry is needed before next, or at all if that is zero.
	due  bool
	next time.Time
}

// agenda lets everything with the same or a shorter interval share the entry of a log that is due.
// An entry for a waiting caller takes no others' records, which would have to be synced first.
func (s *shipper) agenda() (a agenda) {
	all, now, longest := s.survey(), s.Now(), time.Duration(-1)
	isDue := func(at time.Time) bool { return !at.IsZero() && !at.After(now) }
	consider := func(at time.Time, interval time.Duration) {
		if isDue(at) {
			a.due, longest = true, max(longest, interval)
		} else if !at.IsZero() && (a.next.IsZero() || at.Before(a.next)) {
			a.next = at
		}
	}
	for _, w := range all {
		a.due = a.due || w.urgent || w.announces
		if !w.urgent {
			consider(w.dueAt, w.interval)
		}
	}
	groupsInterval := s.logs.groupsInterval()
	s.mu.Lock()
	groupsAt, wantsEntry := s.groupsAt, s.wantsEntry
	s.mu.Unlock()
	if !groupsAt.IsZero() {
		consider(groupsAt.Add(shipAfter(groupsInterval)), groupsInterval)
		a.groups = groupsInterval <= longest
	}
	for _, w := range all {
		w.hasRecords = w.hasRecords && (isDue(w.dueAt) || w.interval >= 0 && w.interval <= longest)
		if w.hasRecords || w.unnamed || w.announces || isDue(w.dueAt) {
			a.logs = append(a.logs, w)
		}
	}
	a.due = a.due || wantsEntry
	return a
}

// write adds entries until none is due.
func (s *shipper) write(ctx context.Context) error {
	for more := true; more; {
		err := s.withLock(ctx, func() (err error) {
			more, err = s.writeEntry(ctx)
			return err
		})
		if err != nil {
			for _, w := range s.agenda().logs {
				w.log.failTail(err, time.Time{})
			}
			s.wake(s.Now().Add(retryDelay))
			return err
		}
	}
	return nil
}

func (s *shipper) writeEntry(ctx context.Context) (wrote bool, _ error) {
	if err := s.compareGroups(ctx); err != nil {
		return false, err
	}
	if a := s.agenda(); !a.due {
		s.wake(a.next)
		return false, nil
	}
	if err := s.logs.catalog.ReadyToWrite(ctx); err != nil {
		return false, err
	}
	var shipments []shipment
	undo := func() {}
	err := s.Append(ctx, func(d *tail.Draft) (err error) {
		undo()
		// The agenda is made again, since a fence may have been found.
		a := s.agenda()
		shipments = s.addLogs(d, a.logs)
		undo, err = s.addRest(ctx, d, a.groups)
		return err
	})
	if err != nil {
		undo()
		return false, err
	}
	for _, sent := range shipments {
		sent.arrive()
	}
	return true, nil
}

// shipment is what an entry has of one log.
type shipment struct {
	log *Log
	// from is the offset up to which the bucket has the log, with the pieces that the entry names.
	from             int64
	named, announced int64
	batches          located
}

func (s *shipper) addLogs(d *tail.Draft, logs []waiting) []shipment {
	shipments, errs := make([]shipment, len(logs)), make([]error, len(logs))
	_ = s.InParallel(len(logs), func(i int) error {
		shipments[i], errs[i] = logs[i].prepare()
		return nil
	})
	for i := range shipments {
		sent, w := &shipments[i], logs[i]
		if err := errors.Join(errs[i], sent.addTo(d)); err != nil {
			// The other logs go on.
			w.log.failTail(err, s.Now().Add(max(shipAfter(w.interval), retryDelay)))
		}
	}
	return shipments
}

func (w waiting) prepare() (sent shipment, err error) {
	l, t := w.log, &w.log.tail
	t.mu.Lock()
	sent = shipment{log: l, from: max(t.stored, t.pieces.Next), named: t.pieces.Next}
	t.mu.Unlock()
	if w.hasRecords {
		sent.batches, err = l.locate(sent.from)
	}
	return sent, err
}

func (sent *shipment) addTo(d *tail.Draft) error {
	l, t, b := sent.log, &sent.log.tail, sent.batches
	if b.Size > 0 {
		defer b.Close()
	}
	t.mu.Lock()
	log, pieces, named, sealed, announced := t.log, t.pieces, t.named, t.sealed, t.announced
	t.mu.Unlock()
	// More pieces may have been written since, or the log may have joined again.
	if pieces.Next < sent.named {
		*sent = shipment{log: l}
		return nil
	}
	if sent.named = pieces.Next; pieces.Next > named {
		d.AddRun(log, pieces)
		sent.from = max(sent.from, pieces.Next)
	}
	if b.Size >= l.logs.pieceBytes {
		l.askForPieces()
	} else if b.Size > 0 && d.Size() < entryBytes {
		if _, err := d.AddBatches(log, b.Batches); err != nil {
			return err
		}
		sent.from = max(sent.from, b.Next)
	}
	if sealed > max(announced, sent.from) {
		// Damage must not keep a log from announcing, and so from tiering the segments before it.
		crc, _ := l.lastCRC(sealed)
		d.AddRun(log, tail.Run{Base: sealed, Next: sealed, LastCRC: crc})
		sent.announced = sealed
	}
	return nil
}

// arrive follows the entry's write.
func (sent shipment) arrive() {
	t := &sent.log.tail
	t.update(func() {
		if sent.from > t.stored || sent.announced > t.announced && len(t.arrivals) == 0 {
			t.failure = nil
		}
		t.stored, t.named, t.announced = max(t.stored, sent.from), max(t.named, sent.named), max(t.announced, sent.announced)
	})
}

// failTail fails the callers that are waiting. The shipper leaves the log alone until retryAt.
func (l *Log) failTail(cause error, retryAt time.Time) {
	t := &l.tail
	t.update(func() {
		if t.failure == nil && !retryAt.IsZero() {
			l.logs.Log.Warn("shipping a log's tail failed, and will be retried",
				"partition", l.Partition.String(), "error", cause)
		}
		t.failure = fmt.Errorf("shipping the tail: %w", cause)
		if retryAt.After(t.retryAt) {
			t.retryAt = retryAt
		}
	})
}

// addRest adds what belongs to no waiting log. undo is for a draft that is not written.
func (s *shipper) addRest(ctx context.Context, d *tail.Draft, withGroups bool) (undo func(), err error) {
	s.mu.Lock()
	wantsEntry, floors, groupsAt := s.wantsEntry, maps.Clone(s.floors), s.groupsAt
	s.wantsEntry, s.floors = false, nil
	if withGroups {
		s.groupsAt = time.Time{}
	}
	s.mu.Unlock()
	undo = func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.wantsEntry = s.wantsEntry || wantsEntry; s.floors == nil {
			s.floors = floors
		}
		if withGroups {
			s.groupsAt = groupsAt
		}
	}
	if withGroups {
		offsets, _ := s.logs.Groups.Export()
		err = d.SetGroups(offsets)
	}
	if err == nil && floors != nil {
		err = s.Carry(ctx, d, floors)
	}
	return undo, err
}

// drain does the shipper's work in the caller's goroutine, once the background work has stopped.
func (s *shipper) drain(ctx context.Context) error {
	return errors.Join(s.writePieces(ctx), s.write(ctx))
}

// shipAll sends all that the bucket lacks, so that a planned move loses nothing. No append is running.
func (ls *Logs) shipAll(ctx context.Context) error {
	logs := slices.DeleteFunc(ls.All(), func(l *Log) bool {
		return !l.claim.Load().Owning() || l.offline() || tailInterval(l.settings()) < 0
	})
	ends := make([]int64, len(logs))
	err := ls.tails.InParallel(len(logs), func(i int) error {
		l, t := logs[i], &logs[i].tail
		ends[i] = l.local.Offsets().End
		var behind bool
		t.update(func() { t.wanted, t.retryAt, behind = ends[i], time.Time{}, t.stored < ends[i] })
		if s := l.joined(); s != nil {
			s.schedule(l)
		} else if behind {
			return l.withLock(ctx, l.checkOwnership)
		}
		return nil
	})
	for _, s := range ls.allShippers() {
		s.hurryGroups()
		// The first entry finds the logs that need pieces, and the last one names those.
		for more := true; more && ctx.Err() == nil; {
			drainErr := s.drain(ctx)
			more = drainErr == nil && slices.ContainsFunc(s.survey(), func(w waiting) bool { return w.needsPieces })
			err = errors.Join(err, drainErr)
		}
	}
	for _, l := range logs {
		if status := l.Status(); err == nil && !l.gone() && status.TailAge > 0 {
			err = fmt.Errorf("%s: %w", l.Partition, cmp.Or(status.Err, errors.New("its journal has another writer")))
		}
		_ = l.withLock(context.WithoutCancel(ctx), l.saveVisible) // It only spares readers a wait.
	}
	return err
}
