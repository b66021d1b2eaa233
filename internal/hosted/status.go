package hosted

import (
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
	tiered := l.settings().RemoteStorageEnable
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
