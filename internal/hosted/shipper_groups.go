package hosted

import (
	"bytes"
	"context"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
)

// GroupOffsets are consumer groups' committed offsets, which travel in the sidecar's own journal.
type GroupOffsets interface {
	// Export returns them all, and whether there are any.
	Export() (offsets []byte, exist bool)
	// Import takes over what a former owner exported, which may be nil: the offsets of the logs in ends, lowered
	// to those ends, or with all every offset. It reports whether anything has changed.
	Import(offsets []byte, ends map[ids.Partition]int64, all bool) (changed bool, _ error)
	// OnChange sets the function that is called after offsets have changed.
	OnChange(func())
}

func (ls *Logs) groupsInterval() time.Duration {
	if interval := tailInterval(ls.Settings.Config().TopicDefaults); interval > 0 {
		return interval
	} else if interval == 0 {
		return time.Second
	}
	return defaultTailInterval
}

// shipsGroups is true if the tail is on by default, or some log has one.
func (ls *Logs) shipsGroups() bool {
	on := tailInterval(ls.Settings.Config().TopicDefaults) >= 0 || len(ls.allShippers()) > 0
	return on && ls.Groups != nil && !ls.catalog.ReadOnly()
}

func (ls *Logs) groupsChanged() {
	if !ls.shipsGroups() {
		return
	}
	s := ls.shipper(ls.journal)
	s.mu.Lock()
	if s.groupsAt.IsZero() {
		s.groupsAt = s.Now()
	}
	at := s.groupsAt
	s.groupsUnsure = false
	s.mu.Unlock()
	s.wake(at.Add(shipAfter(ls.groupsInterval())))
}

// checkGroups finds out, once, whether the journal lacks offsets that were committed before this process shipped any.
func (ls *Logs) checkGroups() {
	if !ls.shipsGroups() || ls.groupsChecked.Swap(true) {
		return
	}
	if _, exist := ls.Groups.Export(); exist {
		s := ls.shipper(ls.journal)
		s.mu.Lock()
		s.groupsAt, s.groupsUnsure = longAgo, s.groupsAt.IsZero()
		s.mu.Unlock()
		s.writing.Kick()
	}
}

// compareGroups keeps a restart from writing the same offsets again. The caller holds the shipper's lock.
func (s *shipper) compareGroups(ctx context.Context) error {
	s.mu.Lock()
	unsure := s.groupsUnsure
	s.mu.Unlock()
	if !unsure {
		return nil
	}
	if err := s.Refresh(ctx); err != nil {
		return err
	}
	stored, err := s.Groups(ctx)
	if err != nil && !errkind.DataLoss.Has(err) && !errkind.Precondition.Has(err) {
		return err
	}
	offsets, _ := s.logs.Groups.Export()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.groupsUnsure && bytes.Equal(stored, offsets) {
		s.groupsAt = time.Time{}
	}
	s.groupsUnsure = false
	return nil
}

// hurryGroups makes changed offsets due now.
func (s *shipper) hurryGroups() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.groupsAt.IsZero() {
		s.groupsAt = longAgo
	}
}

// shipGroups returns once the journal has the offsets as they are now.
func (ls *Logs) shipGroups(ctx context.Context) error {
	ls.checkGroups()
	s := ls.shipper(ls.journal)
	return s.withLock(ctx, func() error {
		s.hurryGroups()
		_, err := s.writeEntry(ctx)
		return err
	})
}
