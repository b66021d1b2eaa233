package remote

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/store"
)

// Operation is something that a caller asks of the remote tier.
type Operation int

// The operations. Failures are tracked for each separately, because Kafka follows a failed copy with a
// delete, whose success must not hide the failure.
const (
	Copying Operation = iota
	Reading
	Deleting
	operations
)

func (o Operation) String() string { return [...]string{"copy", "read", "delete"}[o] }

// Attempt is the outcome of one operation.
type Attempt struct {
	Operation Operation
	// Segment has as much of the id as the request gave, which may be nothing.
	Segment ids.SegmentID
	Bytes   int64
	Err     error
}

const (
	// failureLifetime is how long a failure is reported if it does not recur. A broker retries far sooner,
	// unless it no longer leads the partition, which it never tells the sidecar.
	failureLifetime = time.Hour
	// readLogInterval keeps a looping consumer from flooding the log.
	readLogInterval    = 10 * time.Second
	rememberedFailures = 10_000
)

// Report sends an attempt's outcome to the log, the metrics and the status. Copy and Delete report their
// own outcomes. Callers report every read, and any request that fails before it reaches Copy or Delete.
func (t *Tier) Report(a Attempt) {
	t.options.Observe(a)
	if !errors.Is(a.Err, context.Canceled) {
		t.failures.note(a)
	}
}

// Failure returns a partition's failures that no success has cleared since, and the error of any unreadable
// manifest. For the zero partition, it returns the failures of requests that named no valid partition.
func (t *Tier) Failure(p ids.Partition) error {
	return errors.Join(t.failures.of(p), t.Catalog.Unreadable(p))
}

// Partitions returns the catalog's partitions, and those that are known only from a failed request. The
// topic id of the latter may be zero.
func (t *Tier) Partitions(topic string) (map[ids.Partition]bool, error) {
	found, err := t.Catalog.Partitions(topic)
	if err != nil {
		return nil, err
	}
	for _, p := range t.failures.partitions() {
		if _, ok := found[p]; !ok && p.Topic != "" && (topic == "" || p.Topic == topic) {
			found[p] = false
		}
	}
	return found, nil
}

// failures holds each partition's last failure of each operation.
type failures struct {
	log *slog.Logger
	now func() time.Time

	mu          sync.Mutex
	byPartition *simplelru.LRU[ids.Partition, *[operations]failure]
}

type failure struct {
	err        error
	segment    ids.ID
	at, logged time.Time
}

func newFailures(log *slog.Logger) *failures {
	byPartition, _ := simplelru.NewLRU[ids.Partition, *[operations]failure](rememberedFailures, nil) // fails only for a size below 1
	return &failures{log: log, now: time.Now, byPartition: byPartition}
}

func (f *failures) note(a Attempt) {
	f.mu.Lock()
	defer f.mu.Unlock()
	p := a.Segment.Partition
	if a.Err == nil {
		// A request that failed early may be recorded without its topic id, or without any partition.
		for _, key := range []ids.Partition{p, p.Name(), {}} {
			if last, ok := f.byPartition.Peek(key); ok {
				clearFailures(last, a)
			}
		}
		return
	}
	last, ok := f.byPartition.Get(p)
	if !ok {
		last = new([operations]failure)
		f.byPartition.Add(p, last)
	}
	now, logged := f.now(), last[a.Operation].logged
	if a.Operation != Reading || now.Sub(logged) >= readLogInterval {
		attributes := []any{"error", a.Err}
		if p.Topic != "" {
			attributes = append([]any{"partition", p.String()}, attributes...)
		}
		f.log.Warn(fmt.Sprintf("a %v of a segment failed", a.Operation), attributes...)
		logged = now
	}
	last[a.Operation] = failure{a.Err, a.Segment.ID, now, logged}
}

// clearFailures drops the failures that a success shows to be over.
func clearFailures(last *[operations]failure, success Attempt) {
	if success.Operation != Reading {
		last[success.Operation].err = nil
	}
	read := &last[Reading]
	switch sameSegment := read.segment == success.Segment.ID; {
	// A successful read does not clear damage, because a damaged segment's other chunks can still be read.
	case errkind.DataLoss.Has(read.err) && success.Operation == Reading:
	case sameSegment, read.segment.IsZero() && success.Operation == Reading, errors.Is(read.err, store.ErrUnavailable):
		read.err = nil
	}
}

func (f *failures) of(p ids.Partition) (all error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	last, _ := f.byPartition.Peek(p)
	for operation := range operations {
		if last != nil && last[operation].err != nil && f.now().Sub(last[operation].at) < failureLifetime {
			all = errors.Join(all, fmt.Errorf("a %v failed: %w", operation, last[operation].err))
		}
	}
	return all
}

func (f *failures) partitions() []ids.Partition {
	f.mu.Lock()
	keys := f.byPartition.Keys()
	f.mu.Unlock()
	return slices.DeleteFunc(keys, func(p ids.Partition) bool { return f.of(p) == nil })
}

func (f *failures) forget(p ids.Partition) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.byPartition.Remove(p)
	f.byPartition.Remove(p.Name())
}
