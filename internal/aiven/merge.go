package aiven

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/store"
)

// This file merges the two listings into one, in the order of Tiercel's keys. It shows only the segments that have a
// manifest, so that gc never takes a copy by Aiven's plugin for a leftover.

const (
	pageKeys = 1000
	// partitionsPerPage ends a page early, so that one page costs few requests however small the partitions are.
	partitionsPerPage = 4
	// last sorts after every character of a key.
	last = "\xff"
)

// pageToken says where a merged listing goes on. A store's token cannot start at any key, so a page of the own bucket
// is asked for again until all of its keys have been returned.
type pageToken struct {
	// Everything up to after has been returned.
	after    string
	ownToken string
	// ownAfter is after if the own page has been listed before, and last once the own bucket has no more keys.
	ownAfter string
}

func (t pageToken) String() string { return t.after + "\x00" + t.ownAfter + "\x00" + t.ownToken }

func parseToken(text string) (t pageToken) {
	t.after, text, _ = strings.Cut(text, "\x00")
	t.ownAfter, t.ownToken, _ = strings.Cut(text, "\x00")
	return t
}

// List implements store.Bucket. A prefix counts as an object whose key ends in a slash until the page is made.
func (o overlay) List(ctx context.Context, request store.ListRequest) (store.Listing, error) {
	within, ok := parseScope(request.Prefix)
	if !ok {
		return o.Bucket.List(ctx, request)
	}
	token := parseToken(request.Token)
	var own store.Listing
	if token.ownAfter != last {
		var err error
		request.Token = token.ownToken
		own, err = o.Bucket.List(ctx, request)
		if err != nil {
			return own, err
		}
	}
	found := slices.Clone(own.Objects)
	for _, prefix := range own.Prefixes {
		found = append(found, store.Object{Key: prefix})
	}
	slices.SortFunc(found, byKey)
	ownEnd := last
	if own.Next != "" {
		ownEnd = token.after
		if len(found) > 0 {
			ownEnd = max(ownEnd, found[len(found)-1].Key)
		}
	}
	w := &walk{source: o.source, scope: within, shallow: request.Shallow, after: token.after, through: ownEnd, limit: pageKeys}
	if request.Limit > 0 {
		w.limit = min(request.Limit, pageKeys)
	}
	// A segment in Tiercel's own format needs no look at the source.
	isOwn := within.depth == segmentDepth && slices.ContainsFunc(found, func(object store.Object) bool {
		return object.Key == request.Prefix+segment.ManifestName
	})
	if !isOwn {
		if err := w.run(ctx); err != nil && !errors.Is(err, errPageFull) {
			return store.Listing{}, err
		}
	}
	ownLeft := len(found) > 0 && found[len(found)-1].Key > token.ownAfter
	page := w.merge(slices.DeleteFunc(found, func(object store.Object) bool { return object.Key <= token.ownAfter }))
	switch {
	case w.through == last:
	case w.through == ownEnd:
		page.Next = pageToken{after: w.through, ownToken: own.Next}.String()
	case own.Next == "" && !ownLeft:
		page.Next = pageToken{after: w.through, ownAfter: last}.String()
	default:
		page.Next = pageToken{after: w.through, ownToken: token.ownToken, ownAfter: w.through}.String()
	}
	return page, nil
}

func byKey(a, b store.Object) int { return strings.Compare(a.Key, b.Key) }

// merge returns the page, and lowers through if both listings together do not fit.
func (w *walk) merge(own []store.Object) (page store.Listing) {
	all := slices.Concat(own, w.found)
	slices.SortStableFunc(all, byKey)
	all = slices.CompactFunc(all, func(a, b store.Object) bool { return a.Key == b.Key })
	if len(all) > w.limit {
		w.through = min(w.through, all[w.limit-1].Key)
	}
	for _, object := range all {
		switch {
		case object.Key > w.through:
		case strings.HasSuffix(object.Key, "/"):
			page.Prefixes = append(page.Prefixes, object.Key)
		default:
			page.Objects = append(page.Objects, object)
		}
	}
	return page
}

// scope is the part of a segment's id that a listing's prefix gives.
type scope struct {
	ids.SegmentID
	// depth is the number of names in the prefix.
	depth int
}

const topicDepth, topicIDDepth, partitionDepth, segmentDepth = 1, 2, 3, 4

// parseScope returns false for a prefix under which no segment can be.
func parseScope(prefix string) (s scope, ok bool) {
	// The missing names are filled in from any valid directory.
	filler := ids.SegmentID{Partition: ids.Partition{Topic: "t", TopicID: ids.ID{1}}, ID: ids.ID{1}}
	names := strings.SplitAfter(filler.Dir(), "/")
	s.depth = strings.Count(prefix, "/")
	if s.depth > segmentDepth || prefix != "" && !strings.HasSuffix(prefix, "/") {
		return s, false
	}
	s.SegmentID, ok = ids.ParseDir(prefix + strings.Join(names[s.depth:], ""))
	return s, ok
}

// walk collects the source's keys after one key and through another. It lowers through if it stops before that.
type walk struct {
	source         *Source
	scope          scope
	shallow        bool
	after, through string
	limit          int

	found      []store.Object
	partitions int
}

var errPageFull = errors.New("the page is full")

func (w *walk) add(object store.Object) error {
	if object.Key <= w.after || len(w.found) > 0 && w.found[len(w.found)-1].Key == object.Key {
		return nil
	}
	if object.Key > w.through || len(w.found) > w.limit {
		return errPageFull
	}
	w.found = append(w.found, object)
	return nil
}

// enter adds a directory at some depth to a shallow listing of its parent, and otherwise calls descend.
func (w *walk) enter(dir string, depth int, descend func() error) error {
	switch {
	case w.shallow && depth == w.scope.depth+1:
		return w.add(store.Object{Key: dir})
	case dir+last <= w.after:
		return nil
	case dir > w.through:
		return errPageFull
	}
	return descend()
}

func (w *walk) run(ctx context.Context) error {
	if w.scope.depth >= partitionDepth {
		return w.partition(ctx, w.scope.Partition)
	} else if w.scope.depth == topicIDDepth {
		return w.topic(ctx, w.scope.Partition)
	}
	topics, err := w.source.listTopics(ctx)
	for i := 0; err == nil && i < len(topics); i++ {
		t := topics[i]
		if w.scope.depth == topicDepth && t.Topic != w.scope.Topic {
			continue
		}
		err = w.enter(t.Topic+"/", topicDepth, func() error {
			return w.enter(t.Topic+"/"+t.TopicID.String()+"/", topicIDDepth, func() error { return w.topic(ctx, t) })
		})
	}
	return err
}

func (w *walk) topic(ctx context.Context, topic ids.Partition) error {
	partitions, err := w.source.listPartitions(ctx, topic)
	for i := 0; err == nil && i < len(partitions); i++ {
		p := partitions[i]
		err = w.enter(p.Prefix(), partitionDepth, func() error {
			if w.partitions == partitionsPerPage {
				w.through = p.Prefix()
				return errPageFull
			}
			return w.partition(ctx, p)
		})
	}
	return err
}

func (w *walk) partition(ctx context.Context, p ids.Partition) (full error) {
	prefix, since := p.Prefix(), time.Now()
	// A page that goes on inside a partition uses the listing that the page before made.
	from, inside := strings.CutPrefix(w.after, prefix)
	if inside && from != "" {
		since = time.Time{}
	} else {
		from = ""
	}
	w.partitions++
	err := w.source.withListing(ctx, p, since, func(entries []entry) {
		if w.scope.depth == segmentDepth {
			i, ok := slices.BinarySearchFunc(entries, w.scope.ID.String(), entry.compareID)
			if !ok {
				return
			}
			entries = entries[i : i+1]
		}
		i, _ := slices.BinarySearchFunc(entries, from[:min(len(from), idLength)], entry.compareID)
		for ; i < len(entries) && full == nil; i++ {
			full = w.segment(prefix, entries[i])
		}
	})
	if err != nil {
		return err
	}
	return full
}

func (w *walk) segment(prefix string, e entry) error {
	if !e.published() {
		return nil
	}
	dir := prefix + string(e.id[:]) + "/"
	return w.enter(dir, segmentDepth, func() (err error) {
		for i, object := range objects {
			if e.sizes[i] != absent && err == nil {
				err = w.add(store.Object{Key: dir + object.name, Size: e.sizes[i], Modified: time.UnixMilli(e.modifiedMs)})
			}
		}
		return err
	})
}
