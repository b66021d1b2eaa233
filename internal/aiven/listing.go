package aiven

import (
	"context"
	"math"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/golang-lru/v2/simplelru"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/store"
)

// Aiven's keys begin with a segment's start offset, and Tiercel's with its id. So a partition is listed whole, both to
// put its segments in Tiercel's order and to find one by its id.

const (
	idLength = 22
	// topicsLifetime is how long all callers share a listing of the topics.
	topicsLifetime = time.Second
	// rememberedEntries bounds the listings that are kept to about 16 MiB. The last one is kept whatever its size.
	rememberedEntries = 200_000
)

var objectName = regexp.MustCompile(`^(\d{20})-([\w-]{22})(\.log|\.indexes|\.rsm-manifest)$`)

func (s *Source) listAll(ctx context.Context, request store.ListRequest, each func(store.Listing) error) error {
	for {
		listing, err := s.bucket.List(ctx, request)
		if err == nil {
			err = each(listing)
		}
		if err != nil || listing.Next == "" {
			return err
		}
		request.Token = listing.Next
	}
}

// listDirs calls each with the name of every directory right below prefix.
func (s *Source) listDirs(ctx context.Context, prefix string, each func(name string)) error {
	return s.listAll(ctx, store.ListRequest{Prefix: prefix, Shallow: true}, func(listing store.Listing) error {
		for _, dir := range listing.Prefixes {
			each(strings.TrimSuffix(strings.TrimPrefix(dir, prefix), "/"))
		}
		return nil
	})
}

// topicDirs is the last listing of the topics. Its lock guards the rest.
type topicDirs struct {
	lock   background.Locks[struct{}]
	topics []ids.Partition
	ended  time.Time
}

// listTopics returns the name and id of each topic, in the order of Tiercel's keys. Callers must not change the slice.
func (s *Source) listTopics(ctx context.Context) ([]ids.Partition, error) {
	unlock, err := s.topics.lock.Lock(ctx, struct{}{})
	if err != nil {
		return nil, err
	}
	defer unlock()
	if time.Since(s.topics.ended) < topicsLifetime {
		return s.topics.topics, nil
	}
	var topics []ids.Partition
	err = s.listDirs(ctx, "", func(dir string) {
		// Both a name and an id may hold dashes, so the id is cut off by its length.
		name, ok := strings.CutPrefix(dir, s.stem)
		if cut := len(name) - idLength; ok && cut > 1 {
			p, err := ids.ParsePartition(name[:cut-1], name[cut:], 0)
			if err == nil && s.topicDir(p) == dir+"/" {
				topics = append(topics, p)
			}
		}
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(topics, byPrefix)
	s.topics.topics, s.topics.ended = topics, time.Now()
	return topics, nil
}

func byPrefix(a, b ids.Partition) int { return strings.Compare(a.Prefix(), b.Prefix()) }

// listPartitions returns a topic's partitions, in the order of Tiercel's keys.
func (s *Source) listPartitions(ctx context.Context, topic ids.Partition) (partitions []ids.Partition, err error) {
	err = s.listDirs(ctx, s.topicDir(topic), func(dir string) {
		if p, ok := parsePartition(topic, dir); ok {
			partitions = append(partitions, p)
		}
	})
	slices.SortFunc(partitions, byPrefix)
	return partitions, err
}

func parsePartition(topic ids.Partition, dir string) (ids.Partition, bool) {
	number, err := strconv.ParseInt(dir, 10, 32)
	topic.Number = int32(number)
	return topic, err == nil && number >= 0 && strconv.FormatInt(number, 10) == dir
}

// entry is what a listing showed of one segment.
type entry struct {
	id          [idLength]byte
	startOffset int64
	// sizes are in the order of objects, and are absent for an object that is not there.
	sizes      [len(objects)]int64
	modifiedMs int64
}

const absent = -1

var noObjects = [...]int64{absent, absent, absent}

func (e entry) published() bool {
	for i, object := range objects {
		if object.name == segment.ManifestName {
			return e.sizes[i] != absent
		}
	}
	return false
}

func (e entry) compareID(id string) int { return strings.Compare(string(e.id[:]), id) }

func (s *Source) locationOf(p ids.Partition, e entry) location {
	id, _ := ids.ParseID(string(e.id[:])) // The listing has checked it.
	return location{s, ids.SegmentID{Partition: p, ID: id}, e.startOffset}
}

// partitionListing has a partition's entries, in the order of their ids.
type partitionListing struct {
	entries []entry
	started time.Time
}

// partitionListings keeps the last listing of recently used partitions. A listing's entries are used only under its
// partition's lock, which is held while the partition is listed.
type partitionListings struct {
	locks background.Locks[ids.Partition]

	mu      sync.Mutex
	recent  *simplelru.LRU[ids.Partition, *partitionListing]
	entries int
}

func (l *partitionListings) get(p ids.Partition) *partitionListing {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.recent == nil {
		// It fails only for a size below 1.
		l.recent, _ = simplelru.NewLRU(math.MaxInt, func(_ ids.Partition, old *partitionListing) {
			l.entries -= old.weight()
		})
	}
	listing, _ := l.recent.Get(p)
	return listing
}

func (l *partitionListings) put(p ids.Partition, listing *partitionListing) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.recent.Remove(p)
	l.recent.Add(p, listing)
	l.entries += listing.weight()
	for l.entries > rememberedEntries && l.recent.Len() > 1 {
		l.recent.RemoveOldest()
	}
}

// weight counts the listing's own memory as a few entries.
func (l *partitionListing) weight() int { return cap(l.entries) + 4 }

// withListing calls use with a partition's entries, from a listing that began at since or later. Callers that wait
// together share one listing.
func (s *Source) withListing(ctx context.Context, p ids.Partition, since time.Time, use func([]entry)) error {
	unlock, err := s.partitions.locks.Lock(ctx, p)
	if err != nil {
		return err
	}
	defer unlock()
	listing := s.partitions.get(p)
	if listing == nil || listing.started.Before(since) {
		listing = &partitionListing{started: time.Now()}
		if err := s.listSegments(ctx, p, listing); err != nil {
			return err
		}
		s.partitions.put(p, listing)
	}
	use(listing.entries)
	return nil
}

func (s *Source) listSegments(ctx context.Context, p ids.Partition, listing *partitionListing) error {
	dir := s.partitionDir(p)
	err := s.listAll(ctx, store.ListRequest{Prefix: dir}, func(page store.Listing) error {
		for _, object := range page.Objects {
			listing.add(strings.TrimPrefix(object.Key, dir), object)
		}
		return nil
	})
	slices.SortFunc(listing.entries, func(a, b entry) int { return slices.Compare(a.id[:], b.id[:]) })
	return err
}

// add passes over an object that the plugin would not have written.
func (l *partitionListing) add(name string, object store.Object) {
	match := objectName.FindStringSubmatch(name)
	if match == nil {
		return
	}
	startOffset, err := strconv.ParseInt(match[1], 10, 64)
	id, idErr := ids.ParseID(match[2])
	if err != nil || idErr != nil || id.String() != match[2] {
		return
	}
	// A segment's objects are neighbours in the listing.
	if n := len(l.entries); n == 0 || l.entries[n-1].compareID(match[2]) != 0 {
		l.entries = append(l.entries, entry{id: [idLength]byte([]byte(match[2])), startOffset: startOffset, sizes: noObjects})
	}
	e := &l.entries[len(l.entries)-1]
	e.modifiedMs = max(e.modifiedMs, object.Modified.UnixMilli())
	for i, kind := range objects {
		if kind.suffix == match[3] {
			e.sizes[i] = object.Size
		}
	}
}

// find returns where a segment is or was. It says that there is none only after a listing that began during the call.
func (s *Source) find(ctx context.Context, id ids.SegmentID) (l location, ok bool, err error) {
	e, ok, err := s.findEntry(ctx, id, func(entry) bool { return true })
	return location{s, id, e.startOffset}, ok, err
}

// findEntry lists the partition again unless the last listing has a wanted entry for the segment.
func (s *Source) findEntry(ctx context.Context, id ids.SegmentID, wanted func(entry) bool) (e entry, ok bool, err error) {
	for _, since := range []time.Time{{}, time.Now()} {
		err = s.withListing(ctx, id.Partition, since, func(entries []entry) {
			if i, found := slices.BinarySearchFunc(entries, id.ID.String(), entry.compareID); found {
				e, ok = entries[i], wanted(entries[i])
			}
		})
		if ok || err != nil {
			break
		}
	}
	return e, ok, err
}

// forget keeps the later pages of a walk from showing a segment that has been deleted.
func (s *Source) forget(ctx context.Context, id ids.SegmentID) error {
	return s.withListing(ctx, id.Partition, time.Time{}, func(entries []entry) {
		if i, ok := slices.BinarySearchFunc(entries, id.ID.String(), entry.compareID); ok {
			entries[i].sizes = noObjects
		}
	})
}
