package segment

import (
	"bytes"
	"cmp"
	"context"
	"errors"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/store"
)

// Uploader writes segments to a bucket.
type Uploader struct {
	Bucket      store.Bucket
	Compression string
	// StorageClass applies to the data and the indexes. Manifests and markers get the store's default.
	StorageClass string
	// Keyring, if not nil, encrypts new segments.
	Keyring     *keyring.Keyring
	PartBytes   int64
	Concurrency int
	SpoolDir    string
	Quota       *limit.Quota
	// ID, if set, identifies this process's clean-up markers. It must stay the same across restarts, and no
	// two processes may have it at once.
	ID ids.ID
	// ChunkBytes and PageChunks are left at zero, except to test with little data.
	ChunkBytes, PageChunks int64
}

// Attempt is one try at an upload.
type Attempt struct {
	Journal Journal
	// Finished is true if a copy under this id is known to have succeeded, so
	// that its objects need not be read again.
	Finished bool
	// Sent is called, from any goroutine, with each amount of the log that has reached the store.
	Sent func(bytes int64)
}

// ErrAgain is wrapped by failures after which an immediate new attempt can succeed.
var ErrAgain = errors.New("the copy must start again")

var errStale = errors.New("the source differs from the parts sent earlier")

// MemoryBytes is roughly the most memory that one upload holds.
func (up Uploader) MemoryBytes() int64 {
	if up.Compression == CompressionZstd || up.Keyring != nil {
		return 4 * ChunkBytes
	}
	return 2 * ChunkBytes
}

type upload struct {
	Uploader
	Attempt
	id       ids.SegmentID
	src      *Source
	progress *progress
	codec    codec
	// found is what the bucket held at the start. It is empty if the upload did not list the segment.
	found Objects
	seen  *scan
}

// Upload stores a segment, or succeeds if it is already stored with the same content. It resumes from the
// parts that the journal and the store still have.
func (up Uploader) Upload(ctx context.Context, src *Source, attempt Attempt) (*Manifest, error) {
	id, err := src.Check()
	if err != nil {
		return nil, err
	}
	if src.Metadata.SegmentSizeInBytes == 0 {
		src, err = src.placeholder()
		if err != nil {
			return nil, err
		}
	}
	up.Bucket = own(up.Bucket)
	u := &upload{Uploader: up, Attempt: attempt, id: id, src: src}
	m, err := u.run(ctx)
	switch {
	case err == nil || ctx.Err() != nil:
	case u.sourceUnchanged() != nil:
		err = u.sourceUnchanged()
	case errors.Is(err, errStale), errors.Is(err, store.ErrNoUpload), errors.Is(err, store.ErrInvalidPart):
		err = u.startAgain(ctx, err)
	case errors.Is(err, store.ErrNotFound):
		err = errkind.Unavailable.Errorf("segment %s was removed while it was copied: %w", id, ErrAgain)
	}
	return m, err
}

func (u *upload) run(ctx context.Context) (*Manifest, error) {
	if err := u.loadPlan(); err != nil {
		return nil, err
	}
	// Check first what is already stored, except for a new small segment, which is quicker to just send.
	if u.Finished || u.progress.resumed || u.src.Metadata.SegmentSizeInBytes > u.PartBytes {
		var err error
		u.found, err = List(ctx, u.Bucket, u.id)
		if err != nil {
			return nil, err
		}
		if u.found.blocksCopy() {
			return nil, u.blocked(ctx, u.found)
		}
		if u.found.Published() {
			return u.acceptExisting(ctx)
		}
	}
	u.Finished = false
	m, err := u.write(ctx)
	if errors.Is(err, store.ErrExists) || errkind.Exists.Has(err) {
		if m, existingErr := u.acceptExisting(ctx); !errkind.Exists.Has(err) || !errors.Is(existingErr, store.ErrNotFound) {
			return m, existingErr
		}
	}
	if err != nil {
		return nil, err
	}
	return m, u.confirm(ctx, m)
}

func (u *upload) loadPlan() (err error) {
	u.progress = &progress{journal: u.Journal}
	p, size := &u.progress.plan, u.src.Metadata.SegmentSizeInBytes
	compression := cmp.Or(u.Compression, CompressionNone)
	known, err := u.progress.get(planName, p)
	if err != nil {
		return err
	}
	u.progress.resumed = known && p.Version <= journalVersion && p.Size == size &&
		(p.Layout.Encryption != nil) == (u.Keyring != nil)
	if !u.progress.resumed {
		if known {
			if err := u.Journal.Clear(); err != nil {
				return err
			}
		}
		*p = plan{Version: journalVersion, Size: size, PartBytes: u.PartBytes, Layout: Layout{
			CopyID: ids.NewID(), Compression: compression,
			ChunkBytes: cmp.Or(u.ChunkBytes, ChunkBytes), PageChunks: cmp.Or(u.PageChunks, pageChunks),
		}}
		if u.Keyring != nil {
			p.Layout.Encryption, err = u.Keyring.NewKey(u.id.Dir())
			if err != nil {
				return err
			}
		}
	}
	u.codec, err = newCodec(u.id, p.Layout, u.Keyring)
	return err
}

func (u *upload) startAgain(ctx context.Context, cause error) error {
	found, err := List(ctx, u.Bucket, u.id)
	if err != nil {
		return err
	}
	if errors.Is(cause, errStale) {
		if found.has(DataName) {
			return errkind.Exists.Errorf("an unfinished copy of segment %s holds other content: delete the segment first", u.id)
		}
		if err := errors.Join(abortUploads(ctx, u.Bucket, u.id), u.Journal.Clear()); err != nil {
			return err
		}
	} else if errors.Is(cause, store.ErrInvalidPart) {
		if err := abortUploads(ctx, u.Bucket, u.id); err != nil {
			return err
		}
	}
	return errkind.Unavailable.Errorf("segment %s: %w: %w", u.id, cause, ErrAgain)
}

func (u *upload) blocked(ctx context.Context, found Objects) error {
	// A marker of our own was left by interrupted work, since the caller holds the segment's lock.
	if u.Marked(found) {
		if err := u.Unmark(ctx, u.id); err != nil {
			return err
		}
		return errkind.Unavailable.Errorf("a clean-up of segment %s was cut short: %w", u.id, ErrAgain)
	}
	return errkind.Unavailable.Errorf("segment %s is being deleted, or examined by gc", u.id)
}

func (u *upload) sourceUnchanged() error {
	if u.src.Unchanged == nil {
		return nil
	}
	return u.src.Unchanged()
}

// acceptExisting succeeds if the segment that is already published has the same content as the source.
func (u *upload) acceptExisting(ctx context.Context) (*Manifest, error) {
	m, err := ReadManifest(ctx, u.Bucket, u.id)
	if errkind.NotFound.Has(err) {
		return nil, store.ErrNotFound
	} else if err != nil {
		return nil, err
	}
	other := errkind.Exists.Errorf("segment %s is already stored, with other content than %s", u.id, u.src.Name)
	if m.Size != u.src.Metadata.SegmentSizeInBytes || m.Empty != u.src.empty || (m.Owner == OwnerHosted) != u.src.Hosted {
		return nil, other
	}
	stored, err := Open(u.Bucket, m, u.Keyring, u.Quota)
	if err != nil {
		return nil, err
	}
	if u.seen == nil {
		if err := u.readLog(ctx, m.ChunkBytes, func(chunk []byte, _ uint32, _ Mark) error { u.Sent(int64(len(chunk))); return nil }); err != nil {
			return nil, err
		}
	}
	if !bytes.Equal(m.Digest, stored.codec.digest(u.seen.content.Sum(nil))) {
		return nil, other
	}
	if _, _, err := describe(u.id, u.src, u.seen); err != nil {
		return nil, err
	}
	if err := u.confirm(ctx, m); err != nil {
		return nil, err
	}
	if u.Finished || m.CopyID == u.progress.plan.Layout.CopyID {
		return m, nil
	}
	if err := stored.Verify(ctx, nil); err != nil {
		return nil, err
	}
	return m, u.confirm(ctx, m)
}

// confirm lists the segment, and fails if a delete or gc has overlapped the copy.
func (u *upload) confirm(ctx context.Context, m *Manifest) error {
	found, err := List(ctx, u.Bucket, u.id)
	if err != nil {
		return err
	}
	if !u.Finished && found.Published() && !found.Whole() {
		if err := u.Bucket.Delete(ctx, store.DeleteRequest{Key: u.id.Dir() + ManifestName}); err != nil {
			return err
		}
		return store.ErrNotFound
	}
	if found.blocksCopy() {
		return u.blocked(ctx, found)
	}
	if !found.Published() {
		return store.ErrNotFound
	}
	if err := m.CheckObjects(found); err != nil {
		return err
	}
	if found.has(uploadingName) {
		return DropUploads(ctx, u.Bucket, u.id)
	}
	return nil
}
