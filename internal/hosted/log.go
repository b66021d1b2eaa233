package hosted

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

// Log is one hosted log.
type Log struct {
	Partition ids.Partition
	Local     *localog.Log

	logs              *Logs
	tiering, watching *background.Pass
	// stopped ends when the log is removed.
	stopped context.Context
	stop    context.CancelFunc
	// claim is replaced, never changed, and only in the log's turn.
	claim   atomic.Pointer[claim]
	failure atomic.Pointer[error]
	// looked is closed once the bucket has been asked about the log, whatever
	// came of it.
	looked   chan struct{}
	lookOnce func()

	// The rest belongs to whoever has the log's turn.

	// agreed is true while claim is known to match the bucket.
	agreed bool
	// checkedEnd is the end offset at which that was last made sure.
	checkedEnd int64
	checked    time.Time
}

func (ls *Logs) newLog(local *localog.Log) *Log {
	l := &Log{Partition: nameOf(local.Partition()), Local: local, logs: ls, looked: make(chan struct{})}
	l.lookOnce = sync.OnceFunc(func() { close(l.looked) })
	l.stopped, l.stop = context.WithCancel(context.Background())
	c := readClaim(local.Dir())
	l.claim.Store(c)
	if l.Partition.TopicID = local.TopicID(); c.State != nil {
		l.Partition.TopicID = c.State.TopicID
	} else if l.Partition.TopicID.IsZero() {
		l.Partition.TopicID = ids.NewID()
	}
	l.tiering = background.NewPass(ls.work, l.pass, l.report)
	l.watching = background.NewPass(ls.work, func(ctx context.Context) error { return ls.slots.checks.run(ctx, l.watch) }, func(err error) {
		if err != nil {
			l.report(err)
		}
	})
	return l
}

// View returns the part of the log that is in the remote tier, or was.
func (l *Log) View() catalog.View { return catalog.HostedView(l.Partition, l.claim.Load().State) }

// Offsets takes the start from the log's state: the local log forgets it when
// its checkpoint is deleted to get past damage.
func (l *Log) Offsets() localog.Offsets {
	offsets := l.Local.Offsets()
	if state := l.claim.Load().State; state != nil {
		offsets.Start, offsets.LocalStart = state.StartOffset, max(offsets.LocalStart, state.StartOffset)
	}
	return offsets
}

// segments gives each sealed segment the offsets up to the next, also those of
// records that were cut out of it, so that the remote tier has no hole there.
func (l *Log) segments() []localog.SegmentInfo {
	segments := l.Local.Segments()
	for i := 1; i < len(segments); i++ {
		segments[i-1].NextOffset = segments[i].BaseOffset
	}
	return segments
}

func (l *Log) offline() bool { return l.Local.Err() != nil }

func (l *Log) removed() bool { return l.stopped.Err() != nil }

// pass goes on to each step even if the one before failed, so that retention
// can get a log past a segment that cannot be copied.
func (l *Log) pass(ctx context.Context) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer context.AfterFunc(l.stopped, cancel)()
	if l.removed() || l.logs.Tier.Catalog.ReadOnly() {
		return nil
	}
	return l.logs.slots.passes.run(ctx, l.tier)
}

func (l *Log) tier(ctx context.Context) error {
	if l.removed() {
		return nil
	}
	if err := l.inTurn(ctx, l.checkOwnership); err != nil || l.removed() || l.claim.Load().Lost {
		return err
	}
	if err := l.logs.Tier.Catalog.EnsureIndexed(ctx, l.Partition); err != nil {
		return err
	}
	return errors.Join(l.expire(ctx), l.ship(ctx), l.release(ctx), l.logs.Tier.Trim(ctx, l.Partition, l.claim.Load().State.StartOffset))
}

func (l *Log) inTurn(ctx context.Context, work func(context.Context) error) error {
	release, err := l.logs.locks.Lock(ctx, l.Partition.Name())
	if err != nil {
		return err
	}
	defer release()
	if l.removed() {
		return localog.ErrClosed
	}
	return work(ctx)
}

// watch is the work that must not wait for a long copy.
func (l *Log) watch(ctx context.Context) error {
	if c := l.claim.Load(); c.State == nil || c.Lost || l.offline() || l.logs.Tier.Catalog.ReadOnly() {
		return nil
	}
	_, err := l.Local.RollIfDue()
	return errors.Join(err, l.inTurn(ctx, l.checkOwnership))
}

func (l *Log) applySettings() {
	if err := l.Local.SetConfig(l.logs.localConfig(l.Partition.Topic)); err != nil && l.Local.Err() == nil {
		l.report(err)
	}
}

// report logs a failure once, not at each retry.
func (l *Log) report(err error) {
	if l.removed() {
		return
	}
	old := l.failure.Swap(&err)
	if failing := old != nil && *old != nil; err != nil && (!failing || (*old).Error() != err.Error()) {
		l.logs.Log.Warn("tiering failed, and will be retried", "partition", l.Partition.String(), "error", err)
	} else if err == nil && failing {
		l.logs.Log.Info("tiering works again", "partition", l.Partition.String())
	}
}

// Status describes a log's place in both tiers.
type Status struct {
	localog.Offsets
	LocalBytes int64
	// The lag is the sealed segments that are still to be shipped.
	LagSegments, LagBytes int64
	Lag                   time.Duration
	// Err is why the log is offline, lost to another owner, or behind.
	Err error
}

// Status makes no request to the store.
func (l *Log) Status() Status {
	c := l.claim.Load()
	s := Status{Offsets: l.Offsets(), Err: errors.Join(l.Local.Err(), c.damage)}
	if failure := l.failure.Load(); s.Err == nil && c.Lost {
		s.Err = l.lost()
	} else if s.Err == nil && failure != nil {
		s.Err = *failure
	}
	tiered := l.logs.Settings.Topic(l.Partition.Topic).RemoteStorageEnable
	for _, segment := range l.segments() {
		s.LocalBytes += segment.Size
		if tiered && segment.Sealed && (c.State == nil || segment.NextOffset > c.State.HighestTieredOffset+1) {
			s.LagSegments++
			s.LagBytes += segment.Size
			s.Lag = max(s.Lag, time.Since(segment.LastWritten))
		}
	}
	return s
}
