package segment

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/store"
)

const (
	// removalTimeout is far below MarkerLifetime, so that a removal has ended before copies ignore its marker.
	removalTimeout = 10 * time.Minute
	// MarkerLifetime is how long a collecting marker blocks copies of its segment.
	MarkerLifetime = time.Hour
)

var markerContent = []byte(`{"version":1}` + "\n")

func mark(ctx context.Context, bucket store.Bucket, id ids.SegmentID, name string) error {
	return bucket.Put(ctx, store.PutRequest{Key: id.Dir() + name, Body: InMemory(markerContent), CRC32C: checksum(markerContent)})
}

func remove(ctx context.Context, bucket store.Bucket, id ids.SegmentID, names ...string) error {
	for _, name := range names {
		if err := bucket.Delete(ctx, store.DeleteRequest{Key: id.Dir() + name}); err != nil {
			return err
		}
	}
	return nil
}

// Delete removes a segment and whatever is left of attempts to copy it.
func Delete(ctx context.Context, bucket store.Bucket, id ids.SegmentID) error {
	ctx, cancel := context.WithTimeout(ctx, removalTimeout)
	defer cancel()
	if err := mark(ctx, bucket, id, deletingName); err != nil {
		return err
	}
	if err := deleteForeign(ctx, bucket, id); err != nil {
		return err
	}
	if err := sweep(ctx, own(bucket), id); err != nil {
		return err
	}
	return remove(ctx, bucket, id, deletingName)
}

// Collect removes what a failed copy or an interrupted delete has left. It
// leaves a published segment alone, unless its delete has begun.
func Collect(ctx context.Context, bucket store.Bucket, id ids.SegmentID) (removed bool, err error) {
	return Uploader{Bucket: bucket}.Collect(ctx, id)
}

// Collect is like the function Collect, but names its marker after the uploader.
// If it is interrupted, the leftover marker then does not block that uploader's later copies.
func (up Uploader) Collect(ctx context.Context, id ids.SegmentID) (removed bool, err error) {
	bucket := own(up.Bucket)
	ctx, cancel := context.WithTimeout(ctx, removalTimeout)
	defer cancel()
	// A copy that writes its manifest after the listing below will see this marker, and fail.
	marker := CollectingPrefix + cmp.Or(up.ID, ids.NewID()).String()
	if err := mark(ctx, bucket, id, marker); err != nil {
		return false, err
	}
	found, err := List(ctx, bucket, id)
	if err != nil {
		return false, err
	}
	// Only a caller's delete reaches a foreign segment.
	if found.Deleting() {
		if err := deleteForeign(ctx, up.Bucket, id); err != nil {
			return false, err
		}
	}
	if removed = found.Deleting() || !found.Published(); removed {
		if err := sweep(ctx, bucket, id); err != nil {
			return false, err
		}
	}
	if found.Deleting() {
		if err := remove(ctx, bucket, id, deletingName); err != nil {
			return false, err
		}
	}
	return removed, remove(ctx, bucket, id, marker)
}

// Marked reports whether a listing shows the uploader's own marker.
func (up Uploader) Marked(found Objects) bool { return found.has(CollectingPrefix + up.ID.String()) }

// Unmark removes the uploader's own marker, which an interrupted Collect has left.
func (up Uploader) Unmark(ctx context.Context, id ids.SegmentID) error {
	return remove(ctx, up.Bucket, id, CollectingPrefix+up.ID.String())
}

// Scraps returns the uploading and collecting markers, which are leftovers once their work has ended.
func (o Objects) Scraps() []store.Object {
	var scraps []store.Object
	for name, object := range o.ByName {
		if name == uploadingName || strings.HasPrefix(name, CollectingPrefix) {
			scraps = append(scraps, object)
		}
	}
	slices.SortFunc(scraps, func(a, b store.Object) int { return strings.Compare(a.Key, b.Key) })
	return scraps
}

// RemoveScraps removes the scraps in a listing, and any unfinished upload. The
// caller must know that the work they belong to has ended.
func RemoveScraps(ctx context.Context, bucket store.Bucket, found Objects) error {
	if err := abortUploads(ctx, bucket, found.ID); err != nil {
		return err
	}
	for _, scrap := range found.Scraps() {
		if err := bucket.Delete(ctx, store.DeleteRequest{Key: scrap.Key}); err != nil {
			return err
		}
	}
	return nil
}

// sweep removes the manifest first, and repeats until a listing shows nothing,
// since a copy may still be writing.
func sweep(ctx context.Context, bucket store.Bucket, id ids.SegmentID) error {
	for {
		if err := remove(ctx, bucket, id, ManifestName, DataName, IndexesName); err != nil {
			return err
		}
		if err := abortUploads(ctx, bucket, id); err != nil {
			return err
		}
		found, err := List(ctx, bucket, id)
		if err != nil {
			return err
		}
		if found.has(uploadingName) {
			if err := DropUploads(ctx, bucket, id); err != nil {
				return err
			}
		}
		if !found.Published() && !found.has(DataName) && !found.has(IndexesName) {
			return nil
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
}

// Uploads returns a segment's unfinished multipart uploads.
func Uploads(ctx context.Context, bucket store.Bucket, id ids.SegmentID) ([]store.Upload, error) {
	var all []store.Upload
	for _, name := range []string{DataName, IndexesName} {
		uploads, err := bucket.ListUploads(ctx, store.ListUploadsRequest{Key: id.Dir() + name})
		if err != nil {
			return nil, err
		}
		all = append(all, uploads...)
	}
	return all, nil
}

func abortUploads(ctx context.Context, bucket store.Bucket, id ids.SegmentID) error {
	uploads, err := Uploads(ctx, bucket, id)
	for i := 0; err == nil && i < len(uploads); i++ {
		err = bucket.AbortUpload(ctx, store.AbortUploadRequest{Upload: uploads[i]})
	}
	return err
}

// DropUploads aborts every unfinished upload of a segment.
func DropUploads(ctx context.Context, bucket store.Bucket, id ids.SegmentID) error {
	if err := abortUploads(ctx, bucket, id); err != nil {
		return err
	}
	return remove(ctx, bucket, id, uploadingName)
}
