package repair

import (
	"cmp"
	"context"
	"errors"
	"maps"
	"regexp"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/store"
)

// GCOptions are the arguments of GC.
type GCOptions struct {
	// Grace is how long a leftover must have been untouched.
	Grace  time.Duration
	Delete bool
	// DeleteOrphans removes the history of topics that Kafka deleted at least Grace ago.
	DeleteOrphans bool
	// Progress counts the bytes of the objects that have been listed.
	Progress Progress
}

// The kinds of leftover.
const (
	FailedCopy        = "failed_copy"
	InterruptedDelete = "interrupted_delete"
	// Scraps are markers and unfinished uploads that finished work has left. Their segment is not removed.
	Scraps = "scraps"
	Probe  = "probe"
	// Summary is that of a partition which no longer has a segment.
	Summary = "summary"
	// Tail is an entry of a journal, or a piece, whose records are all tiered, deleted or adopted.
	Tail = "tail"
)

// Leftover is what one piece of work has left behind.
type Leftover struct {
	// Key is a segment's directory, or a probe.
	Key     string `json:"key"`
	Kind    string `json:"kind"`
	Objects int64  `json:"objects"`
	Uploads int64  `json:"uploads"`
	// Bytes includes the parts of uploads.
	Bytes     int64 `json:"bytes"`
	TouchedMs int64 `json:"touched_ms"`
	Removed   bool  `json:"removed"`
}

// GCReport is what GC found.
type GCReport struct {
	Leftovers []Leftover `json:"leftovers"`
	// Recent leftovers may belong to work in progress, so they are not removed.
	Recent []Leftover `json:"recent"`
	// Failed lists what could not be examined or removed.
	Failed []Finding `json:"failed"`
	// Orphans is the history of topics that Kafka has deleted.
	Orphans []Topic `json:"orphans"`
}

// probeLifetime is how long a starting sidecar is given to finish its probe.
const probeLifetime = 5 * time.Second

var probeKeyPattern = regexp.MustCompile(`^` + storeclient.ProbePrefix + `[A-Z2-7]{26,}$`)

type collector struct {
	*Store
	GCOptions

	mu     sync.Mutex
	outage outage
	report GCReport
}

// GC finds what failed copies and interrupted deletes have left, and with Delete
// removes it. Whatever the grace period, it removes no segment whose copy has
// succeeded. An error means that it stopped early, or could not see everything.
func (s *Store) GC(ctx context.Context, options GCOptions) (GCReport, error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	c := &collector{Store: s, GCOptions: options, outage: outage{stop: stop}, report: GCReport{[]Leftover{}, []Leftover{}, []Finding{}, []Topic{}}}
	if (options.Delete || options.DeleteOrphans) && s.writable == nil {
		return c.report, errkind.Precondition.Errorf("nothing can be deleted, since store.read.only is true")
	}
	err := c.collectOrphans(ctx)
	if err == nil {
		err = c.run(ctx)
	}
	for _, leftovers := range [][]Leftover{c.report.Leftovers, c.report.Recent} {
		slices.SortStableFunc(leftovers, func(a, b Leftover) int { return strings.Compare(a.Key, b.Key) })
	}
	slices.SortFunc(c.report.Failed, func(a, b Finding) int { return strings.Compare(a.Key, b.Key) })
	return c.report, cmp.Or(context.Cause(ctx), err)
}

// run uses the listings only to pick candidates. Each is listed again just before it is reported or removed.
func (c *collector) run(ctx context.Context) error {
	segments, probes := map[ids.SegmentID]bool{}, map[string][]store.Object{}
	partitions := map[ids.Partition]bool{}
	listed := meter{report: c.Progress, total: -1}
	err := walk(ctx, c.bucket, "", func(found segment.Objects) {
		if !exists(found) || len(found.Scraps()) > 0 {
			segments[found.ID] = true
		}
		partitions[found.ID.Partition] = true
		listed.add(found.ByName[segment.DataName].Size)
	})
	if err == nil {
		err = c.list(ctx, store.ListRequest{Prefix: storeclient.ProbePrefix}, func(listing store.Listing) {
			for _, object := range listing.Objects {
				if probeKeyPattern.MatchString(object.Key) {
					probes[object.Key] = []store.Object{object}
				}
			}
		})
	}
	if err == nil {
		err = c.collectSummaries(ctx, partitions)
	}
	if err == nil {
		err = c.collectTails(ctx)
	}
	if err != nil {
		return err
	}
	uploads, err := c.bucket.ListUploads(ctx, store.ListUploadsRequest{})
	for _, upload := range uploads {
		if id, name, ok := segment.ParseKey(upload.Key); ok && (name == segment.DataName || name == segment.IndexesName) {
			segments[id] = true
		} else if probeKeyPattern.MatchString(upload.Key) && probes[upload.Key] == nil {
			probes[upload.Key] = nil
		}
	}
	var group errgroup.Group
	group.SetLimit(parallelRequests)
	for id := range segments {
		group.Go(func() error { c.failed(ctx, id.Dir(), c.collectSegment(ctx, id)); return nil })
	}
	for key, objects := range probes {
		group.Go(func() error { c.failed(ctx, key, c.collectProbe(ctx, key, objects)); return nil })
	}
	return cmp.Or(err, group.Wait())
}

func (c *collector) failed(ctx context.Context, key string, err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err != nil && ctx.Err() == nil {
		c.report.Failed = append(c.report.Failed, Finding{key, err.Error()})
		c.outage.observe(err)
	}
}

func (c *collector) add(list *[]Leftover, l Leftover) {
	c.mu.Lock()
	defer c.mu.Unlock()
	*list = append(*list, l)
}

func (c *collector) describe(ctx context.Context, key, kind string, objects []store.Object, uploads []store.Upload) (Leftover, error) {
	l := Leftover{Key: key, Kind: kind, Objects: int64(len(objects)), Uploads: int64(len(uploads))}
	count := func(size int64, touched time.Time) {
		l.Bytes, l.TouchedMs = l.Bytes+size, max(l.TouchedMs, touched.UnixMilli())
	}
	for _, object := range objects {
		count(object.Size, object.Modified)
	}
	for _, upload := range uploads {
		count(0, upload.Started)
		parts, err := c.bucket.ListParts(ctx, store.ListPartsRequest{Upload: upload})
		if errors.Is(err, store.ErrNoUpload) {
			count(0, time.Now()) // Somebody has just ended it.
		} else if err != nil {
			return l, err
		}
		for _, part := range parts {
			count(part.Size, part.Modified)
		}
	}
	return l, nil
}

// reportOrRemove reports a leftover. With Delete, it also removes one whose grace period is over.
func (c *collector) reportOrRemove(l Leftover, remove func() (bool, error)) (err error) {
	switch {
	case l.Objects+l.Uploads == 0:
	// Without a grace period the time is not compared, since the store's clock may be ahead of ours.
	case c.Grace > 0 && time.Since(time.UnixMilli(l.TouchedMs)) < c.Grace:
		c.add(&c.report.Recent, l)
	case !c.Delete:
		c.add(&c.report.Leftovers, l)
	default:
		if l.Removed, err = remove(); l.Removed || err != nil {
			l.Removed = err == nil
			c.add(&c.report.Leftovers, l)
		}
	}
	return err
}

func (c *collector) collectSegment(ctx context.Context, id ids.SegmentID) error {
	found, err := segment.List(ctx, c.bucket, id)
	if err != nil {
		return err
	}
	uploads, err := segment.Uploads(ctx, c.bucket, id)
	if err != nil {
		return err
	}
	// A recent marker may belong to another collector that is about to remove the
	// segment. Without the marker, a copy could succeed just before that removal.
	for name, object := range found.ByName {
		if strings.HasPrefix(name, segment.CollectingPrefix) && time.Since(object.Modified) < segment.MarkerLifetime {
			delete(found.ByName, name)
			c.add(&c.report.Recent, Leftover{Key: object.Key, Kind: Scraps, Objects: 1, Bytes: object.Size, TouchedMs: object.Modified.UnixMilli()})
		}
	}
	kind, objects := FailedCopy, slices.Collect(maps.Values(found.ByName))
	if found.Deleting() {
		kind = InterruptedDelete
	} else if found.Published() {
		kind, objects = Scraps, found.Scraps()
	}
	l, err := c.describe(ctx, id.Dir(), kind, objects, uploads)
	if err != nil {
		return err
	}
	return c.reportOrRemove(l, func() (bool, error) {
		// Stopping half-way would leave a marker that blocks copies.
		ctx := context.WithoutCancel(ctx)
		if kind != Scraps {
			if removed, err := segment.Collect(ctx, c.writable, id); err != nil || !removed {
				return false, err
			}
		}
		if kind != Scraps && len(found.Scraps()) == 0 {
			return true, nil
		}
		return true, segment.RemoveScraps(ctx, c.writable, found)
	})
}

func (c *collector) collectProbe(ctx context.Context, key string, objects []store.Object) error {
	uploads, err := c.bucket.ListUploads(ctx, store.ListUploadsRequest{Key: key})
	if err != nil {
		return err
	}
	l, err := c.describe(ctx, key, Probe, objects, uploads)
	if err != nil {
		return err
	}
	return c.reportOrRemove(l, func() (bool, error) {
		select {
		case <-time.After(min(probeLifetime-time.Since(time.UnixMilli(l.TouchedMs)), probeLifetime)):
		case <-ctx.Done():
			return false, ctx.Err()
		}
		for _, upload := range uploads {
			if err := c.writable.AbortUpload(ctx, store.AbortUploadRequest{Upload: upload}); err != nil {
				return false, err
			}
		}
		return true, c.writable.Delete(ctx, store.DeleteRequest{Key: key})
	})
}

// collectSummaries needs no second check, since removing a summary only ever costs time.
func (c *collector) collectSummaries(ctx context.Context, hasSegments map[ids.Partition]bool) error {
	return c.list(ctx, store.ListRequest{Prefix: catalog.SummaryPrefix}, func(listing store.Listing) {
		for _, object := range listing.Objects {
			if p, ok := catalog.ParseSummaryKey(object.Key); ok && !hasSegments[p] {
				l := Leftover{Key: object.Key, Kind: Summary, Objects: 1, Bytes: object.Size, TouchedMs: object.Modified.UnixMilli()}
				c.failed(ctx, object.Key, c.reportOrRemove(l, func() (bool, error) {
					return true, c.writable.Delete(ctx, store.DeleteRequest{Key: object.Key})
				}))
			}
		}
	})
}
