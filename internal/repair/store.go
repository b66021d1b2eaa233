// Package repair works on a store with no sidecar: it verifies it, removes the
// leftovers of failed work, and restores partitions from it.
//
// It may run beside sidecars, whose data.dir it never opens, and a Store is safe
// for concurrent use. Only GC and DeleteTopic write to the store. Everything can be
// repeated after a crash, and a restore then goes on from what it had written.
// Callbacks are called one at a time, and what is returned belongs to the caller.
package repair

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"sync"

	"github.com/tiercel/tiercel/internal/aiven"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/store"
)

const (
	parallelRequests  = 16
	parallelDownloads = 4
)

// Store is an open store.
type Store struct {
	// bucket refuses writes. writable is nil with store.read.only. Both list Aiven's segments too.
	bucket, writable store.Bucket
	// source may be nil. With sourceOnly there is no bucket of Tiercel's own.
	source     *aiven.Source
	sourceOnly bool
	closers    []io.Closer
	// keys is opened only for an encrypted segment.
	keys    func() (*keyring.Keyring, error)
	quota   limit.Quota
	cluster config.Cluster
}

// Open checks that the store can be listed, and creates nothing.
func Open(ctx context.Context, c config.Config) (*Store, error) {
	s := &Store{keys: sync.OnceValues(func() (*keyring.Keyring, error) { return keyring.Open(c.Store.Keyring) })}
	s.cluster = c.Cluster
	s.quota.Set(c.FetchBytesPerSecond)
	if err := s.open(ctx, c); err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

func (s *Store) open(ctx context.Context, c config.Config) error {
	options := storeclient.OptionsOf(c.Store)
	source, err := aiven.Open(ctx, c, options)
	if err != nil {
		return err
	}
	s.source, s.closers = source, append(s.closers, source)
	empty, err := source.Check(ctx)
	if err != nil {
		return err
	}
	if dir, ok := strings.CutPrefix(c.Store.URL, "file://"); ok {
		_, err := os.Stat(dir)
		if errors.Is(err, fs.ErrNotExist) && c.Store.IsDefault && source != nil {
			if empty {
				return fmt.Errorf("store.aiven.url: there are no segments under %q", c.Store.AivenURL)
			}
			s.bucket, s.sourceOnly = source.Alone(), true
			if !options.ReadOnly {
				s.writable = s.bucket
			}
			return nil
		} else if errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("there is no store at %q: give the sidecar's settings with --config, or --set store.url", dir)
		}
	}
	reading := options
	reading.ReadOnly = true
	own, err := s.openBucket(ctx, reading)
	if err != nil {
		return err
	}
	s.bucket = source.Over(own)
	if err := storeclient.CheckListing(ctx, own, reading); err != nil || options.ReadOnly {
		return err
	}
	own, err = s.openBucket(ctx, options)
	s.writable = source.Over(own)
	return err
}

func (s *Store) openBucket(ctx context.Context, options storeclient.Options) (store.Bucket, error) {
	bucket, err := storeclient.Open(ctx, options)
	if closer, ok := bucket.(io.Closer); ok {
		s.closers = append(s.closers, closer)
	}
	return bucket, err
}

// Close drops the store's connections.
func (s *Store) Close() {
	for _, closer := range s.closers {
		_ = closer.Close()
	}
}

func (s *Store) reader(m *segment.Manifest) (_ *segment.Reader, err error) {
	var keys *keyring.Keyring
	if m.Encryption != nil {
		if keys, err = s.keys(); err != nil {
			return nil, fmt.Errorf("store.encryption.keyring: %w", err)
		}
	}
	return segment.Open(s.bucket, m, keys, &s.quota)
}

// exists reports whether a listing shows a segment that readers may rely on.
func exists(found segment.Objects) bool { return found.Published() && !found.Deleting() }

// gone reports whether a segment is known not to exist any more.
func (s *Store) gone(ctx context.Context, id ids.SegmentID) bool {
	found, err := segment.List(ctx, s.bucket, id)
	return err == nil && !exists(found)
}

func (s *Store) list(ctx context.Context, request store.ListRequest, each func(store.Listing)) error {
	for {
		listing, err := s.bucket.List(ctx, request)
		if err != nil {
			return err
		}
		if each(listing); listing.Next == "" {
			return nil
		}
		request.Token = listing.Next
	}
}

// walk calls each for every segment under prefix. On a store that orders keys only
// within a page, it may report one segment several times, with some of its objects each time.
func walk(ctx context.Context, b store.Bucket, prefix string, each func(segment.Objects)) error {
	for w := segment.NewWalk(b, prefix); !w.Done(); {
		page, err := w.Next(ctx)
		if err != nil {
			return err
		}
		for _, found := range page {
			if err := context.Cause(ctx); err != nil {
				return err
			}
			each(found)
		}
	}
	return nil
}

// Progress is told how many bytes are done. A total of -1 is unknown.
type Progress func(done, total int64)

// meter sums the progress of several goroutines.
type meter struct {
	mu          sync.Mutex
	report      Progress
	done, total int64
}

func (m *meter) add(bytes int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.done += bytes; m.total >= 0 {
		m.done = min(m.done, m.total)
	}
	if m.report != nil {
		m.report(m.done, m.total)
	}
}

// outageFailures is how often the store may prove unavailable, each time after
// retries, before a run stops trying the rest.
const outageFailures = 8

// outage counts a run's failures, and stops the run once the store seems to be down.
type outage struct {
	stop     context.CancelCauseFunc
	failures int
}

func (o *outage) observe(err error) {
	if errors.Is(err, store.ErrUnavailable) {
		if o.failures++; o.failures == outageFailures {
			o.stop(fmt.Errorf("stopped after %d failures of the store: %w", outageFailures, err))
		}
	}
}
