package fetch

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/storeclient"
)

const (
	// lookupTimeout is how long partitions with data wait for one that has to be looked up in the bucket.
	// After that, the slow partition gets only what the others leave of MaxBytes.
	lookupTimeout = 250 * time.Millisecond
	// remotePoll is how often a waiting fetch checks for new remote segments.
	remotePoll = time.Second
)

// lookup is the outcome of opening a partition that may need the store.
type lookup struct {
	part *part
	log  log
	err  error
}

// awaitData reopens the partitions until there is enough to send or MaxWait has passed. Some lookups may
// still be running when it returns.
func (f *fetch) awaitData(ctx context.Context, lookups *sync.WaitGroup) {
	for deadline := time.Now().Add(f.MaxWait); ; {
		f.openAll(ctx, lookups)
		for f.pending > 0 && ctx.Err() == nil {
			progress := f.collect(ctx, lookupTimeout)
			if slices.ContainsFunc(f.parts, (*part).hasData) || !progress && f.anyOpened() {
				break
			}
		}
		left := time.Until(deadline)
		if left <= 0 || ctx.Err() != nil || f.doneWaiting() || !f.awaitGrowth(ctx, left) {
			return
		}
	}
}

// openAll finds the range of each hosted partition, and starts a lookup of the others.
func (f *fetch) openAll(ctx context.Context, lookups *sync.WaitGroup) {
	for _, p := range f.parts {
		if p.err != nil || p.pending {
			continue
		}
		wanted := p.Partition
		open := func() (found lookup) {
			found.part = p
			found.err = errkind.Catch(func() (err error) {
				found.log, err = f.openAt(ctx, wanted.Partition, wanted.Offset)
				// If the log has no name, the partition itself was not found, rather than one of its
				// segments.
				if wanted.EmptyIfAbsent && errkind.NotFound.Has(err) && found.log.Partition.Topic == "" {
					found.log = f.remoteLog(catalog.View{Partition: wanted.Partition})
					return found.log.check(wanted.Offset)
				}
				return err
			})
			return found
		}
		// Under read_committed even a hosted log may need the store.
		local, err := f.Logs.Hosted(wanted.Partition)
		if local != nil && !f.ReadCommitted || err != nil || len(f.parts) == 1 {
			open().apply()
			continue
		}
		if f.found == nil {
			f.found, f.slots = make(chan lookup, len(f.parts)), make(chan struct{}, parallelPartitions)
		}
		p.pending = true
		f.pending++
		lookups.Go(func() {
			// A hosted log must not queue behind lookups that the store has stalled.
			if local == nil {
				f.slots <- struct{}{}
				defer func() { <-f.slots }()
			}
			f.found <- open()
		})
	}
}

func (l lookup) apply() {
	l.part.log, l.part.err, l.part.pending, l.part.opened = l.log, l.err, false, true
}

// collect applies the results of the lookups that finish within a timeout, and reports whether any did.
func (f *fetch) collect(ctx context.Context, timeout time.Duration) (progress bool) {
	for expired := time.After(timeout); f.pending > 0; f.pending-- {
		select {
		case found := <-f.found:
			found.apply()
			progress = true
		case <-expired:
			return progress
		case <-ctx.Done():
			return false
		}
	}
	return progress
}

// finishLookups waits for the running lookups. It gives up if the store is silent for storeTimeout and
// another partition can be answered.
func (f *fetch) finishLookups(ctx context.Context) {
	for f.pending > 0 && ctx.Err() == nil {
		progress := f.collect(ctx, f.storeTimeout())
		if !progress && f.anyOpened() {
			break
		}
	}
	for _, p := range f.parts {
		// A partition that was opened earlier in this fetch is answered from that earlier view.
		if p.pending && !p.opened {
			p.err = errkind.Unavailable.Errorf("the store has not said within %v whether it has %s", f.storeTimeout(), p.Partition.Partition)
		}
	}
}

// storeTimeout is how long a silent store may hold up a reply that has other partitions.
func (f *fetch) storeTimeout() time.Duration {
	if f.MaxWait == 0 {
		return storeclient.ShortTimeout
	}
	return min(max(f.MaxWait, 2*lookupTimeout), storeclient.ShortTimeout)
}

func (f *fetch) anyOpened() bool {
	return slices.ContainsFunc(f.parts, func(p *part) bool { return p.opened && p.err == nil })
}

func (p *part) hasData() bool { return p.opened && p.err == nil && p.Offset < p.log.stable }

// doneWaiting reports whether a partition has failed, or there is enough data to reply.
func (f *fetch) doneWaiting() bool {
	var total int64
	for _, p := range f.parts {
		// Any batch is enough for most requests, which saves finding out its size.
		if p.err != nil || f.MinBytes == 1 && p.hasData() {
			return true
		}
		if total < f.MinBytes && p.hasData() {
			// A partition that has reached its limit counts in full, since waiting would add nothing to it.
			maxBytes := min(p.MaxBytes, f.MaxBytes, f.MinBytes)
			if bound, more := f.measure(p, maxBytes, true); more {
				total += max(bound, maxBytes)
			} else {
				total += bound
			}
		}
	}
	return total >= min(f.MinBytes, f.MaxBytes)
}

// awaitGrowth returns true when a partition may have grown or the timeout has passed, and false if Hurry is
// closed.
func (f *fetch) awaitGrowth(ctx context.Context, timeout time.Duration) bool {
	for _, p := range f.parts {
		if p.pending {
			timeout = 0 // collect does the waiting.
		} else if p.log.hosted == nil {
			timeout = min(timeout, remotePoll)
		}
	}
	ctx, wake := context.WithTimeout(ctx, timeout)
	var waiters sync.WaitGroup
	for _, p := range f.parts {
		if p.log.hosted != nil {
			waiters.Go(func() {
				p.log.hosted.Wait(ctx, p.log.End)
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
