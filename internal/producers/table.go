package producers

import (
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

const (
	// rememberedBatches is the most requests that a Kafka producer has in flight.
	rememberedBatches = 5
	// lifetime is Kafka's default for producer.id.expiration.ms.
	lifetime = 24 * time.Hour
	// crowdedLifetime applies near a limit. Clients give up on a batch after 2 to 5 minutes by default.
	crowdedLifetime = 10 * time.Minute

	maxPerLog = 50_000
	maxInAll  = 400_000
)

var (
	// ErrOutOfOrder means that a batch is neither its producer's next one, nor a repeat of a recent one.
	ErrOutOfOrder = errors.New("out of order sequence")
	// ErrOldEpoch means that the producer has since written with a later epoch.
	ErrOldEpoch = errors.New("old producer epoch")
)

// Census counts the producers that all logs of a sidecar remember. The zero value is ready.
type Census struct{ count atomic.Int64 }

// Count returns the number of producers, each counted once for each of its logs.
func (c *Census) Count() int64 { return c.count.Load() }

// written is a batch in the log.
type written struct {
	lastOffset                int64
	lastSequence, offsetDelta int32
}

type producer struct {
	// recent is never empty, and ends with the newest.
	recent []written
	// seenMs is by this machine's clock, so that a producer of old records does not expire early.
	seenMs int64
	epoch  int16
}

// table has the latest batches of a log's producers. It does no I/O and reads no clock.
type table struct {
	byID   map[int64]producer
	census *Census
	// oldestMs is at most any producer's seenMs. It spares expire a search that would find nothing.
	oldestMs int64
}

func newTable(census *Census) *table { return &table{byID: map[int64]producer{}, census: census} }

// advance wraps from 2^31-1 to 0.
func advance(sequence, by int32) int32 { return (sequence + by) & math.MaxInt32 }

// isIdempotent leaves out transactions, which only gRPC can append, and whose sequences nobody checks.
func isIdempotent(h batch.Header) bool {
	return h.ProducerID >= 0 && h.BaseSequence >= 0 && !h.IsTransactional()
}

// check applies Kafka's rules. It returns the offsets that a repeated batch got the first time.
func (t *table) check(h batch.Header, nowMs int64) (original *localog.Appended, _ error) {
	p, known := t.byID[h.ProducerID]
	var next int32
	switch {
	case !known:
		// It may have expired, or its records may have been given up, so it can be at any sequence.
		return nil, t.makeRoom(nowMs)
	case h.ProducerEpoch < p.epoch:
		return nil, fmt.Errorf("%w: producer %d has sent epoch %d after %d",
			ErrOldEpoch, h.ProducerID, h.ProducerEpoch, p.epoch)
	case h.ProducerEpoch == p.epoch:
		for _, w := range p.recent {
			if w.offsetDelta == h.LastOffsetDelta && w.lastSequence == advance(h.BaseSequence, h.LastOffsetDelta) {
				return &localog.Appended{BaseOffset: w.lastOffset - int64(w.offsetDelta), LastOffset: w.lastOffset}, nil
			}
		}
		next = advance(p.recent[len(p.recent)-1].lastSequence, 1)
	}
	if h.BaseSequence != next {
		return nil, fmt.Errorf("%w: producer %d has sent %d, and %d is next",
			ErrOutOfOrder, h.ProducerID, h.BaseSequence, next)
	}
	return nil, nil
}

// makeRoom refuses a new producer rather than forget one that may still repeat a batch.
func (t *table) makeRoom(nowMs int64) error {
	t.expire(nowMs)
	if len(t.byID) >= maxPerLog || t.census.Count() >= maxInAll {
		return errkind.Exhausted.Errorf("too many idempotent producers have written in the last %v: "+
			"the limit is %d for a log, and %d for all logs together", crowdedLifetime, maxPerLog, maxInAll)
	}
	return nil
}

// note takes a batch that has its offsets.
func (t *table) note(h batch.Header, nowMs int64) {
	t.restore(kafkafile.ProducerState{
		ProducerID: h.ProducerID, Epoch: h.ProducerEpoch, LastSequence: advance(h.BaseSequence, h.LastOffsetDelta),
		LastOffset: h.LastOffset(), OffsetDelta: h.LastOffsetDelta, Timestamp: nowMs,
	})
}

// restore takes an entry of a snapshot.
func (t *table) restore(e kafkafile.ProducerState) {
	p, known := t.byID[e.ProducerID]
	if !known {
		t.census.count.Add(1)
	}
	if p.epoch != e.Epoch {
		p.recent = p.recent[:0]
	} else if len(p.recent) == rememberedBatches {
		p.recent = slices.Delete(p.recent, 0, 1)
	}
	p.recent = append(p.recent, written{e.LastOffset, e.LastSequence, e.OffsetDelta})
	p.epoch, p.seenMs = e.Epoch, e.Timestamp
	t.byID[e.ProducerID], t.oldestMs = p, min(t.oldestMs, e.Timestamp)
}

// expire forgets the producers that have been idle for long.
func (t *table) expire(nowMs int64) {
	before := nowMs - lifetime.Milliseconds()
	if len(t.byID) > maxPerLog/4*3 || t.census.Count() > maxInAll/4*3 {
		before = nowMs - crowdedLifetime.Milliseconds()
	}
	// Whole minutes keep a steady stream of new producers from causing a search each.
	before -= before % time.Minute.Milliseconds()
	if t.oldestMs >= before {
		return
	}
	kept := map[int64]producer{} // A map does not shrink when entries are deleted.
	t.oldestMs = nowMs
	for id, p := range t.byID {
		if p.seenMs >= before {
			kept[id], t.oldestMs = p, min(t.oldestMs, p.seenMs)
		}
	}
	t.census.count.Add(int64(len(kept) - len(t.byID)))
	t.byID = kept
}

func (t *table) discard() { t.census.count.Add(-int64(len(t.byID))) }

// snapshot has an entry for each recent batch, where Kafka writes only the last. Without
// the others, a producer that had several requests in flight could not repeat them.
func (t *table) snapshot() []byte {
	var entries []kafkafile.ProducerState
	for _, id := range slices.Sorted(maps.Keys(t.byID)) {
		p := t.byID[id]
		for _, w := range p.recent {
			entries = append(entries, kafkafile.ProducerState{
				ProducerID: id, Epoch: p.epoch, LastSequence: w.lastSequence, LastOffset: w.lastOffset,
				OffsetDelta: w.offsetDelta, Timestamp: p.seenMs, CoordinatorEpoch: -1, TransactionFirstOffset: -1,
			})
		}
	}
	return kafkafile.FormatSnapshot(entries)
}
