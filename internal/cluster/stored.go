package cluster

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/storeclient"
)

// Format is that of a snapshot in the bucket.
var Format = envelope.Format{Name: "cluster snapshot", Version: 1, MaxBytes: 64 << 20}

// Prefix holds the numbered snapshots. No topic can have this name.
const Prefix = "!cluster/"

// Stored is the newest snapshot in a bucket. It is safe for concurrent use, and makes requests only when asked.
type Stored struct {
	catalog *catalog.Catalog
	maxAge  func() time.Duration
	work    *background.Group
	last    atomic.Pointer[Snapshot]
	// known is true once the bucket has answered.
	known   atomic.Bool
	failure atomic.Pointer[error]

	mu      sync.Mutex
	attempt *background.Result[*Snapshot]
	began   time.Time
}

// NewStored returns a reader that must be closed. Current reads again after maxAge.
func NewStored(c *catalog.Catalog, maxAge func() time.Duration) *Stored {
	return &Stored{catalog: c, maxAge: maxAge, work: background.NewGroup()}
}

// Close ends a read that is running.
func (s *Stored) Close() error {
	s.work.Stop()
	return nil
}

// Last returns the snapshot that was last read, or nil. It makes no request.
func (s *Stored) Last() *Snapshot { return s.last.Load() }

// Err returns why the last read failed.
func (s *Stored) Err() error {
	if failure := s.failure.Load(); failure != nil {
		return *failure
	}
	return nil
}

// Read asks the bucket now. It returns nil if there is no snapshot.
func (s *Stored) Read(ctx context.Context) (*Snapshot, error) {
	var newest *Snapshot
	before := s.last.Load()
	err := s.catalog.ReadNewest(ctx, Prefix, func(number int64, get func(envelope.Format, any) error) error {
		if newest = before; before != nil && before.Number == number {
			return nil
		}
		newest = new(Snapshot)
		defer func() { newest.Number = number }()
		return get(Format, newest)
	})
	s.failure.Store(&err)
	if err != nil {
		// History stays readable beside a snapshot that nobody can use.
		s.known.Store(s.known.Load() || catalog.Unusable(err))
		return nil, err
	}
	s.last.CompareAndSwap(before, newest)
	s.known.Store(true)
	return newest, nil
}

// Write adds the snapshot after the one whose number it has, or fails with catalog.ErrConflict.
func (s *Stored) Write(ctx context.Context, snapshot Snapshot) error {
	snapshot.Number++
	err := s.catalog.AddNumbered(ctx, Prefix, snapshot.Number, Format, snapshot)
	if err == nil {
		s.last.Store(&snapshot)
	}
	return err
}

// Current returns a recent snapshot, or nil if there is none. All callers share one
// read. Once the bucket has answered, an outage gives the last snapshot and no error.
func (s *Stored) Current(ctx context.Context) (*Snapshot, error) {
	s.mu.Lock()
	maxAge := s.maxAge()
	if !s.known.Load() {
		maxAge = min(maxAge, time.Second)
	}
	if s.attempt == nil || s.attempt.Done() && time.Since(s.began) > maxAge {
		s.attempt, s.began = background.Start(s.work, s.Read), time.Now()
	}
	attempt, began := s.attempt, s.began
	s.mu.Unlock()
	if s.known.Load() && !attempt.Done() {
		var cancel context.CancelFunc
		ctx, cancel = context.WithDeadline(ctx, began.Add(storeclient.ShortTimeout/6))
		defer cancel()
	}
	if _, err := attempt.Wait(ctx); !s.known.Load() {
		return nil, err
	}
	return s.Last(), nil
}
