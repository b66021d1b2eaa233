package fetch

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/storeclient"
)

const (
	// lookupGrace is how long partitions with data wait for one that has to be
	// looked up in the bucket. After that it loses its place in the order.
	lookupGrace = 250 * time.Millisecond
	// remotePoll is how often a waiting fetch checks for new remote segments.
	remotePoll = time.Second
)

// lookup is the outcome of opening a partition that may need the store.
type lookup struct {
	part *part
	log  log
	err  error
}

// awaitData opens the partitions, again and again, until there is enough to send
// or the request's wait is over. Some may still be pending then.
func (f *fetch) awaitData(ctx context.Context, lookups *sync.WaitGroup) {
	for deadline := time.Now().Add(f.MaxWait); ; {
		f.openAll(ctx, lookups)
		for f.pending > 0 && ctx.Err() == nil {
			progress := f.collect(ctx, lookupGrace)
			if slices.ContainsFunc(f.parts, (*part).hasData) || !progress && f.anyOpened() {
				break
			}
		}
		left := time.Until(deadline)
		if left <= 0 || ctx.Err() != nil || f.satisfied() || !f.await(ctx, left) {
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
				// A log that was found has a name, so this is not about one of its segments.
				if wanted.EmptyIfAbsent && errkind.NotFound.Has(err) && found.log.Partition.Topic == "" {
					found.log.Partition = wanted.Partition
					return found.log.check(wanted.Offset)
				}
				return err
			})
			return found
		}
		// Under read_committed even a hosted log may need the store.
		if l, err := f.Logs.Hosted(wanted.Partition); l != nil && !f.ReadCommitted || err != nil || len(f.parts) == 1 {
			open().apply()
			continue
		}
		if f.found == nil {
			f.found, f.slots = make(chan lookup, len(f.parts)), make(chan struct{}, parallelPartitions)
		}
		p.pending = true
		f.pending++
		lookups.Go(func() {
			f.slots <- struct{}{}
			f.found <- open()
			<-f.slots
		})
	}
}

func (l lookup) apply() {
	l.part.log, l.part.err, l.part.pending, l.part.opened = l.log, l.err, false, true
}

// collect takes in the lookups that end within a time, and reports whether any did.
func (f *fetch) collect(ctx context.Context, within time.Duration) (progress bool) {
	for timeout := time.After(within); f.pending > 0; f.pending-- {
		select {
		case found := <-f.found:
			found.apply()
			progress = true
		case <-timeout:
			return progress
		case <-ctx.Done():
			return false
		}
	}
	return progress
}

// finishLookups waits for pending partitions for as long as the store keeps
// answering, or no other partition has anything to say.
func (f *fetch) finishLookups(ctx context.Context) {
	for f.pending > 0 && ctx.Err() == nil {
		progress := f.collect(ctx, f.storeTimeout())
		if !progress && f.anyOpened() {
			break
		}
	}
	for _, p := range f.parts {
		// One that was opened earlier in this fetch is answered as it was then.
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
	return min(max(f.MaxWait, 2*lookupGrace), storeclient.ShortTimeout)
}

func (f *fetch) anyOpened() bool {
	return slices.ContainsFunc(f.parts, func(p *part) bool { return p.opened && p.err == nil })
}

func (p *part) hasData() bool { return p.opened && p.err == nil && p.Offset < p.log.stable }

// satisfied reports whether waiting any longer would be pointless.
func (f *fetch) satisfied() bool {
	var total int64
	for _, p := range f.parts {
		if p.err != nil {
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
		if p.pending {
			most = 0 // collect does the waiting.
		} else if p.log.hosted == nil {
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
