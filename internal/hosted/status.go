package hosted

import (
	"cmp"
	"errors"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// Status describes a log's place in both tiers.
type Status struct {
	localog.Offsets
	// Identity is the ID of the log's Topic, or zero while that is not known.
	Identity   ids.ID
	LocalBytes int64
	// The lag is the sealed segments that are still to be copied.
	LagSegments, LagBytes int64
	Lag                   time.Duration
	// The bucket has the records before StoredEnd, in segments or in the tail.
	StoredEnd int64
	// TailAge is the age of the oldest record that is on this disk only, and Overdue how far that is past its bound.
	TailAge, Overdue time.Duration
	// Err is why the log is offline, lost to another owner, or behind.
	Err error
}

// Status makes no request to the store.
func (l *Log) Status() Status {
	c := l.claim.Load()
	s := Status{Offsets: l.Offsets(), Err: errors.Join(l.local.Err(), c.damage)}
	if failure := l.failure.Load(); s.Err == nil && c.Lost {
		s.Err = l.lostError()
	} else if s.Err == nil && failure != nil {
		s.Err = *failure
	}
	if c.State != nil {
		s.Identity = c.State.Identity
	}
	settings, t := l.settings(), &l.tail
	tiered := settings.RemoteStorageEnable
	t.mu.Lock()
	if s.StoredEnd = t.stored; len(t.arrivals) > 0 && c.Owning() {
		s.TailAge = max(l.logs.tails.Now().Sub(t.arrivals[0].at), time.Millisecond)
		s.Err = cmp.Or(s.Err, t.failure)
	}
	t.mu.Unlock()
	if tailInterval(settings) >= 0 {
		settings.RemoteTailAck = false
		bound := tailInterval(settings)
		if bound < 0 {
			bound = defaultTailInterval
		}
		s.Overdue = max(s.TailAge-bound, 0)
	}
	for _, segment := range l.segments() {
		s.LocalBytes += segment.Size
		if tiered && segment.Sealed && (c.State == nil || c.State.Lacks(segment)) {
			s.LagSegments++
			s.LagBytes += segment.Size
			s.Lag = max(s.Lag, time.Since(segment.LastWritten))
		}
	}
	return s
}

// TailErr returns why the journal cannot be written, checked or trimmed, or nil.
func (ls *Logs) TailErr() error {
	var errs []error
	for _, s := range ls.allShippers() {
		errs = append(errs, s.writing.Err(), s.piecing.Err(), s.refreshing.Err(), s.tidying.Err())
	}
	return cmp.Or(append(errs, ls.scanning.Err())...)
}
