package fs

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"regexp"
	"slices"
	"strconv"
	"syscall"
	"time"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
)

// An upload is a directory under stagingDir, named by its id. It holds
// recordName, and a file for each part that is named by the part's number: the
// data, then its CRC32C, big-endian.
const (
	recordName     = "upload.json"
	recordVersion  = 1
	maxRecordBytes = 16 << 10
	trailerBytes   = 4
)

var uploadID = regexp.MustCompile(`^[A-Z2-7]{26,64}$`)

type record struct {
	Version int       `json:"version"`
	Key     string    `json:"key"`
	Started time.Time `json:"started"`
}

// CreateUpload implements [store.Bucket].
func (b *Bucket) CreateUpload(ctx context.Context, req store.CreateUploadRequest) (store.Upload, error) {
	upload := store.Upload{Key: req.Key, ID: rand.Text(), Started: time.Now().UTC()}
	err := b.write(ctx, "start upload of", req.Key, rules.Key(req.Key), func(root *os.Root) error {
		return stage(root, stagingDir,
			func(f *os.File) error {
				return json.NewEncoder(f).Encode(record{Version: recordVersion, Key: upload.Key, Started: upload.Started})
			},
			func(staged string) error {
				return publish(root, staged, path.Join(stagingDir, upload.ID, recordName), true)
			})
	})
	if err != nil {
		return store.Upload{}, err
	}
	return upload, nil
}

// UploadPart implements [store.Bucket].
func (b *Bucket) UploadPart(ctx context.Context, req store.UploadPartRequest) (store.Part, error) {
	var part store.Part
	err := b.write(ctx, "upload part of", req.Upload.Key, rules.UploadPart(req), inUpload(req.Upload, func(root *os.Root, dir string) error {
		return stage(root, dir,
			func(f *os.File) (err error) {
				if err := rules.CopyChecked(ctx, f, req.Body, req.CRC32C); err != nil {
					return err
				}
				if err := binary.Write(f, binary.BigEndian, req.CRC32C); err != nil {
					return err
				}
				part, err = describePart(f, req.Number)
				return err
			},
			func(staged string) error {
				if err := root.Rename(staged, partPath(dir, req.Number)); err != nil {
					return err
				}
				return syncDir(root, dir)
			})
	}))
	if err != nil {
		return store.Part{}, err
	}
	return part, nil
}

// ListParts implements [store.Bucket].
func (b *Bucket) ListParts(ctx context.Context, req store.ListPartsRequest) ([]store.Part, error) {
	var parts []store.Part
	err := b.do(ctx, "list parts of", req.Upload.Key, rules.Upload(req.Upload), inUpload(req.Upload, func(root *os.Root, dir string) error {
		entries, err := readDir(root, dir)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			if number, notPart := strconv.Atoi(entry.Name()); notPart == nil {
				f, part, err := openPart(root, dir, number)
				if err != nil {
					return err
				}
				f.Close()
				parts = append(parts, part)
			}
		}
		return nil
	}))
	if err != nil {
		return nil, err
	}
	slices.SortFunc(parts, func(a, b store.Part) int { return a.Number - b.Number })
	return parts, nil
}

// CompleteUpload implements [store.Bucket]. It checks each part again as it
// copies it, and needs room for the object beside its parts.
func (b *Bucket) CompleteUpload(ctx context.Context, req store.CompleteUploadRequest) error {
	key := req.Upload.Key
	return b.write(ctx, "complete upload of", key, rules.CompleteUpload(req), inUpload(req.Upload, func(root *os.Root, dir string) error {
		// Staged inside the upload, so that nothing is published after an abort.
		err := stage(root, dir,
			func(f *os.File) error {
				for _, part := range req.Parts {
					if err := appendPart(ctx, f, root, dir, part); err != nil {
						return err
					}
				}
				return nil
			},
			func(staged string) error { return publish(root, staged, key, req.IfAbsent) })
		if err != nil {
			return err
		}
		return drop(root, req.Upload.ID)
	}))
}

func appendPart(ctx context.Context, to io.Writer, root *os.Root, dir string, want store.Part) error {
	f, part, err := openPart(root, dir, want.Number)
	if err == nil {
		defer f.Close()
		if part.ETag != want.ETag || part.Size != want.Size {
			return fmt.Errorf("%w: part %d was replaced", store.ErrInvalidPart, want.Number)
		}
		err = rules.CopyChecked(ctx, to, io.NewSectionReader(f, 0, part.Size), part.CRC32C)
	}
	if absent(err) || errors.Is(err, store.ErrChecksum) {
		return fmt.Errorf("%w: part %d: %w", store.ErrInvalidPart, want.Number, err)
	}
	return err
}

// AbortUpload implements [store.Bucket].
func (b *Bucket) AbortUpload(ctx context.Context, req store.AbortUploadRequest) error {
	err := b.do(ctx, "abort upload of", req.Upload.Key, rules.Upload(req.Upload), inUpload(req.Upload, func(root *os.Root, _ string) error {
		return drop(root, req.Upload.ID)
	}))
	if errors.Is(err, store.ErrNoUpload) {
		return nil
	}
	return err
}

// ListUploads implements [store.Bucket].
func (b *Bucket) ListUploads(ctx context.Context, req store.ListUploadsRequest) ([]store.Upload, error) {
	var uploads []store.Upload
	err := b.do(ctx, "list uploads of", req.Key, rules.Key(cmp.Or(req.Key, "all")), func(root *os.Root) error {
		entries, err := readDir(root, stagingDir)
		for _, entry := range entries {
			upload, err := readUpload(root, entry.Name())
			if err != nil && !errors.Is(err, store.ErrNoUpload) {
				return err
			}
			if err == nil && (req.Key == "" || req.Key == upload.Key) {
				uploads = append(uploads, upload)
			}
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	slices.SortFunc(uploads, func(a, b store.Upload) int {
		return cmp.Or(cmp.Compare(a.Key, b.Key), a.Started.Compare(b.Started))
	})
	return uploads, nil
}

// inUpload runs an operation in an upload's directory, which may go at any time.
func inUpload(upload store.Upload, run func(root *os.Root, dir string) error) func(*os.Root) error {
	return func(root *os.Root) error {
		found, err := readUpload(root, upload.ID)
		if err != nil {
			return err
		}
		if found.Key != upload.Key {
			return store.ErrNoUpload
		}
		if err = run(root, path.Join(stagingDir, upload.ID)); absent(err) {
			if _, gone := readUpload(root, upload.ID); errors.Is(gone, store.ErrNoUpload) {
				return gone
			}
		}
		return err
	}
}

func readUpload(root *os.Root, id string) (store.Upload, error) {
	if !uploadID.MatchString(id) {
		return store.Upload{}, store.ErrNoUpload
	}
	f, err := root.Open(path.Join(stagingDir, id, recordName))
	if absent(err) {
		return store.Upload{}, store.ErrNoUpload
	} else if err != nil {
		return store.Upload{}, err
	}
	defer f.Close()
	var r record
	if err := json.NewDecoder(io.LimitReader(f, maxRecordBytes)).Decode(&r); err != nil {
		return store.Upload{}, fmt.Errorf("read %q: %w", f.Name(), err)
	}
	if r.Version != recordVersion {
		return store.Upload{}, fmt.Errorf("%q has format version %d, and this release reads %d", f.Name(), r.Version, recordVersion)
	}
	return store.Upload{Key: r.Key, ID: id, Started: r.Started}, nil
}

// drop ends an upload in one step, and then frees its space.
func drop(root *os.Root, id string) error {
	dropped := path.Join(stagingDir, droppedPrefix+id)
	if err := root.Rename(path.Join(stagingDir, id), dropped); err != nil && !absent(err) {
		return err
	}
	if err := syncDir(root, stagingDir); err != nil {
		return err
	}
	if err := root.RemoveAll(dropped); !errors.Is(err, syscall.ENOTEMPTY) {
		return err
	}
	// A part that was still being written has added a file since the directory was read.
	return root.RemoveAll(dropped)
}

func partPath(dir string, number int) string { return path.Join(dir, strconv.Itoa(number)) }

func openPart(root *os.Root, dir string, number int) (*os.File, store.Part, error) {
	f, err := root.Open(partPath(dir, number))
	if err != nil {
		return nil, store.Part{}, err
	}
	part, err := describePart(f, number)
	if err != nil {
		f.Close()
		return nil, store.Part{}, err
	}
	return f, part, nil
}

func describePart(f *os.File, number int) (store.Part, error) {
	info, err := f.Stat()
	if err != nil {
		return store.Part{}, err
	}
	part := store.Part{Number: number, Size: info.Size() - trailerBytes, Modified: info.ModTime()}
	if part.Size < 0 {
		return store.Part{}, fmt.Errorf("%w: %q is cut short", store.ErrInvalidPart, f.Name())
	}
	if err := binary.Read(io.NewSectionReader(f, part.Size, trailerBytes), binary.BigEndian, &part.CRC32C); err != nil {
		return store.Part{}, err
	}
	part.ETag = fmt.Sprintf("%08x-%x", part.CRC32C, part.Size)
	return part, nil
}
