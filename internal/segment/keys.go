// Package segment is the remote format: how a segment is laid out in the
// bucket, written, read back verified, and removed.
//
// A segment exists exactly when its manifest does. Every step of an upload or a
// removal can be repeated after a crash. Different segments may be worked on at
// once; one process must not upload or remove the same segment twice at once.
package segment

import (
	"context"
	"strings"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/store"
)

// The names of a segment's objects, below its directory.
const (
	DataName     = "segment.log"
	IndexesName  = "indexes"
	ManifestName = "manifest.json"

	// uploadingName makes a multipart upload findable on stores that list
	// uploads only by their exact key.
	uploadingName = "uploading"
	// deletingName says that a caller has deleted the segment.
	deletingName = "deleting"
	// CollectingPrefix starts the name of a marker that blocks copies of the segment while the marker's writer decides
	// whether there is anything to remove. It never causes a deletion.
	CollectingPrefix = "collecting-"
)

// Objects is what the bucket holds in one segment's directory.
type Objects struct {
	ID ids.SegmentID
	// ByName has only the names that this package writes.
	ByName map[string]store.Object
}

// ParseKey splits a key that this package writes, and refuses any other.
func ParseKey(key string) (id ids.SegmentID, name string, ok bool) {
	cut := strings.LastIndexByte(key, '/') + 1
	name = key[cut:]
	switch name {
	case DataName, IndexesName, ManifestName, uploadingName, deletingName:
	default:
		token, isMarker := strings.CutPrefix(name, CollectingPrefix)
		if _, err := ids.ParseID(token); !isMarker || err != nil {
			return id, name, false
		}
	}
	id, ok = ids.ParseDir(key[:cut])
	return id, name, ok
}

func (o Objects) has(name string) bool {
	_, ok := o.ByName[name]
	return ok
}

// Published reports whether there is a manifest.
func (o Objects) Published() bool { return o.has(ManifestName) }

// Whole reports whether the manifest, the data and the indexes are all there.
func (o Objects) Whole() bool { return o.Published() && o.has(DataName) && o.has(IndexesName) }

// Deleting reports whether a delete has begun.
func (o Objects) Deleting() bool { return o.has(deletingName) }

// blocksCopy reports whether a removal may be running.
func (o Objects) blocksCopy() bool {
	for name, object := range o.ByName {
		if strings.HasPrefix(name, CollectingPrefix) && time.Since(object.Modified) < MarkerLifetime {
			return true
		}
	}
	return o.Deleting()
}

// List returns what the bucket holds of one segment.
func List(ctx context.Context, bucket store.Bucket, id ids.SegmentID) (Objects, error) {
	found := Objects{ID: id}
	for walk := NewWalk(bucket, id.Dir()); !walk.Done(); {
		page, err := walk.Next(ctx)
		if err != nil {
			return found, err
		}
		if len(page) > 0 {
			found = page[0]
		}
	}
	return found, nil
}

// Walk lists the segments under a prefix, one request at a time.
type Walk struct {
	bucket store.Bucket
	next   store.ListRequest
	// open is the last directory seen, which may go on in the next page.
	open []Objects
	done bool
}

// NewWalk starts a walk.
func NewWalk(bucket store.Bucket, prefix string) *Walk {
	return &Walk{bucket: bucket, next: store.ListRequest{Prefix: prefix}}
}

// Done reports whether the last page has been returned.
func (w *Walk) Done() bool { return w.done }

// Next returns whole directories in key order, perhaps none. After an error it
// may be called again.
func (w *Walk) Next(ctx context.Context) ([]Objects, error) {
	listing, err := w.bucket.List(ctx, w.next)
	if err != nil {
		return nil, err
	}
	page := w.open
	for _, object := range listing.Objects {
		id, name, ok := ParseKey(object.Key)
		if !ok {
			continue
		}
		if len(page) == 0 || page[len(page)-1].ID != id {
			page = append(page, Objects{ID: id, ByName: map[string]store.Object{}})
		}
		page[len(page)-1].ByName[name] = object
	}
	w.next.Token, w.done, w.open = listing.Next, listing.Next == "", nil
	if last := len(page) - 1; !w.done && last >= 0 {
		page, w.open = page[:last], []Objects{page[last]}
	}
	return page, nil
}
