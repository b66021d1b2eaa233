package hosted

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/producers"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

// Log is one hosted log.
type Log struct {
	Partition ids.Partition
	// Local is for readers. This package reaches the same log through local.
	Local *localog.Log

	local localLog
	// producers is local, unless a test has replaced that.
	producers         *producers.Log
	logs              *Logs
	tiering, watching *background.Pass
	// stopped ends when the log is removed.
	stopped context.Context
	stop    context.CancelFunc
	// claim is replaced, never changed, and only under the log's lock.
	claim   atomic.Pointer[claim]
	failure atomic.Pointer[error]
	// checkedOnce is true once this process has compared the claim with the bucket.
	checkedOnce atomic.Bool
	// suspect is true if a listing of the topic's states has shown that the log needs a check of its own.
	suspect atomic.Bool
	// roomyUntil is how long appends need not check the disk's free space.
	roomyUntil atomic.Pointer[time.Time]
	// endAtOpen is where the log ended when this process opened it. scannedEnd belongs to the scan of states.
	endAtOpen, scannedEnd int64
	tail                  logTail

	// The log's lock guards the rest.

	// agreed is true while the claim is known to match the bucket. agreedAt is what Logs.doubts was just before.
	agreed   bool
	agreedAt int64
	// checkedEnd and checkedAt are the end offset and the time of the last check.
	checkedEnd int64
	checkedAt  time.Time
	// proposal is the state that this process last tried to write.
	proposal logstate.State
}

func (ls *Logs) newLog(local localLog) *Log {
	l := &Log{Partition: nameOf(local.Partition()), local: local, logs: ls}
	if onDisk, ok := local.(*localog.Log); ok {
		l.producers = producers.Wrap(onDisk, producers.Options{Census: &ls.census, Work: ls.work, Logger: ls.Log})
		l.Local, l.local = onDisk, l.producers
	}
	l.stopped, l.stop = context.WithCancel(context.Background())
	c := readClaim(ls.files, local.Dir())
	l.claim.Store(c)
	l.Partition.TopicID = local.TopicID()
	if c.State != nil {
		l.Partition.TopicID = c.State.TopicID
	} else if l.Partition.TopicID.IsZero() {
		l.Partition.TopicID = ids.NewID()
	}
	l.endAtOpen, l.tail.hides = local.Offsets().End, waitsForBucket(l.settings())
	if c.State != nil {
		l.tail.stored = c.State.End()
		l.tail.visible = max(c.State.End(), min(c.Stored, l.endAtOpen))
		l.tail.arrive(l.endAtOpen, ls.tails.Now(), 0)
	}
	l.tiering = background.NewPass(ls.work, l.pass, l.report)
	l.watching = background.NewPass(ls.work, l.watch, func(err error) {
		if err != nil {
			l.report(err)
		}
	})
	return l
}

// View returns the part of the log that is in the remote tier, or was.
func (l *Log) View() catalog.View { return catalog.HostedView(l.Partition, l.state()) }

// Identity returns the ID of the log's Topic, or its own topic id while that is not known.
func (l *Log) Identity() ids.ID { return cmp.Or(l.state().Identity, l.Partition.TopicID) }

// Offsets returns the log's offsets across both tiers. Readers stop at the high watermark.
func (l *Log) Offsets() localog.Offsets {
	offsets, t := l.claim.Load().Offsets(l.local.Offsets()), &l.tail
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.hides {
		offsets.HighWatermark = min(offsets.End, max(t.visible, offsets.LocalStart))
	}
	return offsets
}

// state is the last state known to be ours, or nil.
func (l *Log) state() *logstate.State { return l.claim.Load().State }

func (l *Log) settings() config.Topic { return l.logs.Settings.Topic(l.Partition.Topic) }

// segments gives each sealed segment all offsets up to the next, also those of
// records that were cut out of it, so that the remote tier has no hole there.
func (l *Log) segments() []localog.SegmentInfo {
	segments := l.local.Segments()
	for i := 1; i < len(segments); i++ {
		segments[i-1].NextOffset = segments[i].BaseOffset
	}
	return segments
}

func (l *Log) snapshot() logstate.Local {
	return logstate.Local{
		TopicID: l.Partition.TopicID, Offsets: l.local.Offsets(), Segments: l.segments(), Epochs: l.local.Epochs(),
	}
}

// isNamed reports whether p has this log's topic id, or none.
func (l *Log) isNamed(p ids.Partition) bool {
	return p.TopicID.IsZero() || p.TopicID == l.Partition.TopicID
}

func (l *Log) offline() bool { return l.local.Err() != nil }

func (l *Log) removed() bool { return l.stopped.Err() != nil }

// gone reports whether the log has been removed, or lost to another writer.
func (l *Log) gone() bool { return l.removed() || l.claim.Load().Lost }

func (l *Log) withLock(ctx context.Context, work func(context.Context) error) error {
	unlock, err := l.logs.lock(ctx, l.Partition.Name())
	if err != nil {
		return err
	}
	defer unlock()
	if l.removed() {
		return localog.ErrClosed
	}
	return work(ctx)
}
