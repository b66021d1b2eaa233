package storeclient

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/store"
)

// Wrap adds to a driver the options' ReadOnly, StallTimeout and Observe, and a
// few seconds of retries after store.ErrUnavailable. A Get continues from the
// last byte that it delivered. The result is also an io.Closer, which drops the
// driver's idle connections.
//
// An attempt whose reply was lost may have taken effect. So a write with
// IfAbsent can fail with store.ErrExists or store.ErrNoUpload because of its
// own success, and CreateUpload can leave a second upload at its key.
func Wrap(driver store.Bucket, options Options) store.Bucket {
	if options.StallTimeout <= 0 {
		options.StallTimeout = defaultStallTimeout
	}
	if options.Observe == nil {
		options.Observe = func(string, int64, time.Duration, error) {}
	}
	return &wrapped{driver: driver, options: options, probeName: rand.Text()}
}

type wrapped struct {
	driver  store.Bucket
	options Options
	// Set once the store is known to ignore or refuse IfAbsent in these calls.
	plainPuts, plainCompletes atomic.Bool
	// probing turns off the fallback for IfAbsent, so that Check sees what the store itself does.
	probing bool
	// probeName starts the keys that Check writes. A repeated check reuses them, so failures do not pile up leftovers.
	probeName string
}

// Server names the service that holds a bucket from Open, however its endpoint was given. It is empty for a directory.
func Server(b store.Bucket) string {
	if w, ok := b.(*wrapped); ok {
		if driver, ok := w.driver.(interface{ Server() string }); ok {
			return driver.Server()
		}
	}
	return ""
}

func (b *wrapped) Close() error {
	if closer, ok := b.driver.(io.Closer); ok {
		return closer.Close()
	}
	return nil
}

func (b *wrapped) Put(ctx context.Context, req store.PutRequest) error {
	c := call{operation: "put", key: req.Key, bytes: sizeOf(req.Body), writes: true}
	return b.create(ctx, req.Key, req.IfAbsent, &b.plainPuts, func(ifAbsent bool) error {
		req.IfAbsent = ifAbsent
		return retryPlain(ctx, b, c, req, b.driver.Put)
	})
}

func (b *wrapped) CompleteUpload(ctx context.Context, req store.CompleteUploadRequest) error {
	var size int64
	for _, part := range req.Parts {
		size += part.Size
	}
	// A store may send nothing while it joins the parts, and a larger object takes it longer.
	c := call{operation: "complete_upload", key: req.Upload.Key, writes: true, timeoutFactor: min(2+size>>30, 60)}
	return b.create(ctx, req.Upload.Key, req.IfAbsent, &b.plainCompletes, func(ifAbsent bool) error {
		req.IfAbsent = ifAbsent
		return retryPlain(ctx, b, c, req, b.driver.CompleteUpload)
	})
}

// create makes a write. On a store without conditional writes it first checks that
// the key is free, which protects an object from all but a writer that races with this one.
func (b *wrapped) create(ctx context.Context, key string, ifAbsent bool, plain *atomic.Bool, write func(ifAbsent bool) error) error {
	if !ifAbsent || !plain.Load() {
		if err := write(ifAbsent); !ifAbsent || b.probing || !errors.Is(err, errors.ErrUnsupported) {
			return err
		}
	}
	body, err := b.Get(ctx, store.GetRequest{Key: key, Length: 1})
	if err == nil {
		body.Close()
	}
	if err == nil || errors.Is(err, store.ErrRange) {
		return fmt.Errorf("write %q: %w", key, store.ErrExists)
	}
	if !errors.Is(err, store.ErrNotFound) {
		return err
	}
	// Only now is it certain that the condition was what the store refused.
	if err = write(false); err == nil {
		plain.Store(true)
	}
	return err
}

func (b *wrapped) List(ctx context.Context, req store.ListRequest) (store.Listing, error) {
	return retry(ctx, b, call{operation: "list", key: req.Prefix}, req, b.driver.List)
}

func (b *wrapped) Delete(ctx context.Context, req store.DeleteRequest) error {
	return retryPlain(ctx, b, call{operation: "delete", key: req.Key, writes: true}, req, b.driver.Delete)
}

func (b *wrapped) CreateUpload(ctx context.Context, req store.CreateUploadRequest) (store.Upload, error) {
	return retry(ctx, b, call{operation: "create_upload", key: req.Key, writes: true}, req, b.driver.CreateUpload)
}

func (b *wrapped) UploadPart(ctx context.Context, req store.UploadPartRequest) (store.Part, error) {
	c := call{operation: "upload_part", key: req.Upload.Key, bytes: sizeOf(req.Body), writes: true}
	return retry(ctx, b, c, req, b.driver.UploadPart)
}

func (b *wrapped) ListParts(ctx context.Context, req store.ListPartsRequest) ([]store.Part, error) {
	return retry(ctx, b, call{operation: "list_parts", key: req.Upload.Key}, req, b.driver.ListParts)
}

func (b *wrapped) AbortUpload(ctx context.Context, req store.AbortUploadRequest) error {
	return retryPlain(ctx, b, call{operation: "abort_upload", key: req.Upload.Key, writes: true}, req, b.driver.AbortUpload)
}

func (b *wrapped) ListUploads(ctx context.Context, req store.ListUploadsRequest) ([]store.Upload, error) {
	return retry(ctx, b, call{operation: "list_uploads", key: req.Key}, req, b.driver.ListUploads)
}

func sizeOf(body *io.SectionReader) int64 {
	if body == nil {
		return 0
	}
	return body.Size()
}
