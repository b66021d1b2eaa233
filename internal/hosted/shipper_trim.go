package hosted

import (
	"context"
	"errors"
	"math"
	"slices"

	"github.com/tiercel/tiercel/internal/tail"
)

// refresh is the check that all the journal's logs are still this sidecar's.
func (s *shipper) refresh(ctx context.Context) error {
	if err := s.withLock(ctx, func() error { return s.Refresh(ctx) }); err != nil {
		return err
	}
	s.tidying.Kick()
	return s.Damage()
}

// tidy moves old records from the journal to pieces, and deletes what is no longer needed.
func (s *shipper) tidy(ctx context.Context) error {
	if !s.Loaded() {
		return nil
	}
	floors, lookupErr := s.findFloors(ctx)
	if floors == nil {
		return lookupErr
	}
	plan := s.Plan(floors)
	for _, log := range plan.ForPieces {
		if l := s.logs.find(log.Name().Name()); l != nil && l.joined() == s {
			if w := l.waiting(); !w.needsPieces && !w.unnamed {
				l.askForPieces()
			}
		}
	}
	// Pieces are named with the next records, so that a trickle costs no more entries. Failing that, they are now.
	all := s.survey()
	unnamed := slices.ContainsFunc(all, func(w waiting) bool { return w.unnamed })
	soon := s.Now().Add(defaultTailInterval)
	coming := slices.ContainsFunc(all, func(w waiting) bool { return !w.dueAt.IsZero() && w.dueAt.Before(soon) })
	var writeErr error
	if plan.NeedsEntry || unnamed && !coming {
		s.mu.Lock()
		s.wantsEntry, s.floors = true, floors
		s.mu.Unlock()
		writeErr = s.withLock(ctx, func() error {
			_, err := s.writeEntry(ctx)
			return err
		})
	}
	return errors.Join(lookupErr, writeErr, s.Trim(ctx, floors))
}

// lookup is what the bucket said of a log that is no longer this sidecar's.
type lookup struct {
	floor int64
	// An adoption that was abandoned keeps its tail for ever, so the state is read less and less often.
	passes, skip int
}

// findFloors returns the offset before which each log's tail is no longer needed.
func (s *shipper) findFloors(ctx context.Context) (map[tail.Log]int64, error) {
	logs, err := s.Logs(ctx)
	if err != nil {
		return nil, err
	}
	floors, lookups := map[tail.Log]int64{}, map[tail.Log]lookup{}
	var unknown []tail.Log
	for _, log := range logs {
		if l := s.logs.find(log.Name().Name()); l != nil && !l.gone() && l.checkedOnce.Load() {
			if state := l.state(); state != nil && tailOf(l.Partition, state) == log {
				floors[log] = state.End()
				continue
			}
		}
		last := s.lookups[log]
		if last.skip--; last.skip < 0 && last.floor != math.MaxInt64 {
			unknown = append(unknown, log)
		}
		floors[log], lookups[log] = last.floor, last
	}
	found := make([]int64, len(unknown))
	err = s.InParallel(len(unknown), func(i int) (err error) {
		found[i], err = s.logs.floorOf(ctx, unknown[i])
		return err
	})
	for i, log := range unknown {
		passes := lookups[log].passes
		floors[log], lookups[log] = found[i], lookup{found[i], passes + 1, min(passes/2, idlePasses)}
	}
	s.lookups = lookups
	return floors, err
}

func (ls *Logs) floorOf(ctx context.Context, log tail.Log) (int64, error) {
	state, err := ls.catalog.ReadState(ctx, log.Name())
	if err != nil {
		return 0, err
	}
	return state.TailFloor(log.TopicID, log.Epoch), nil
}
