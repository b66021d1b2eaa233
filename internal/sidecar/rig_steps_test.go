package sidecar

import (
	"context"
	"fmt"
	"io"
	"strings"
	"sync"

	"github.com/tiercel/tiercel/store"
)

var (
	listAll        = store.ListRequest{}
	listAllUploads = store.ListUploadsRequest{}
	errOutage      = fmt.Errorf("injected: %w", store.ErrUnavailable)
)

// step is one operation on the bucket, or one write of metadata.
type step struct {
	ctx     context.Context
	op, key string
	do      func() error
}

func (s step) is(op, keySuffix string) bool { return s.op == op && strings.HasSuffix(s.key, keySuffix) }

func (s step) writes() bool { return s.op != "get" && !strings.HasPrefix(s.op, "list") }

// steps lets a test count, hold up or fail them.
type steps struct {
	mu   sync.Mutex
	hook func(step) error
	seen []step
}

// set installs a hook that makes each step, or does not; and starts a new count.
func (s *steps) set(hook func(step) error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.hook, s.seen = hook, nil
}

// fail fails the steps that match.
func (s *steps) fail(err error, match func(step) bool) {
	s.set(func(s step) error {
		if match(s) {
			return err
		}
		return s.do()
	})
}

// hold keeps the steps that match waiting until release is called.
func (s *steps) hold(match func(step) bool) (arrived <-chan struct{}, release func()) {
	reached, released := make(chan struct{}), make(chan struct{})
	reach := sync.OnceFunc(func() { close(reached) })
	s.set(func(s step) error {
		if match(s) {
			reach()
			select {
			case <-released:
			case <-s.ctx.Done():
				return s.ctx.Err()
			}
		}
		return s.do()
	})
	return reached, sync.OnceFunc(func() { close(released) })
}

func (s *steps) count(op, keySuffix string) (n int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, seen := range s.seen {
		if seen.is(op, keySuffix) {
			n++
		}
	}
	return n
}

func (s *steps) run(ctx context.Context, op, key string, do func() error) error {
	s.mu.Lock()
	hook := s.hook
	s.seen = append(s.seen, step{op: op, key: key})
	s.mu.Unlock()
	if hook == nil {
		return do()
	}
	return hook(step{ctx, op, key, do})
}

func (s *steps) wrap(bucket store.Bucket) store.Bucket { return steppedBucket{s, bucket} }

type steppedBucket struct {
	steps  *steps
	bucket store.Bucket
}

func stepped[Request, Reply any](ctx context.Context, b steppedBucket, op, key string, call func(context.Context, Request) (Reply, error), request Request) (reply Reply, err error) {
	err = b.steps.run(ctx, op, key, func() (err error) { reply, err = call(ctx, request); return err })
	return reply, err
}

func (b steppedBucket) Put(ctx context.Context, r store.PutRequest) error {
	return b.steps.run(ctx, "put", r.Key, func() error { return b.bucket.Put(ctx, r) })
}

func (b steppedBucket) Get(ctx context.Context, r store.GetRequest) (io.ReadCloser, error) {
	body, err := stepped(ctx, b, "get", r.Key, b.bucket.Get, r)
	if err != nil && body != nil {
		_ = body.Close()
	}
	return body, err
}

func (b steppedBucket) List(ctx context.Context, r store.ListRequest) (store.Listing, error) {
	return stepped(ctx, b, "list", r.Prefix, b.bucket.List, r)
}

func (b steppedBucket) Delete(ctx context.Context, r store.DeleteRequest) error {
	return b.steps.run(ctx, "delete", r.Key, func() error { return b.bucket.Delete(ctx, r) })
}

func (b steppedBucket) CreateUpload(ctx context.Context, r store.CreateUploadRequest) (store.Upload, error) {
	return stepped(ctx, b, "create", r.Key, b.bucket.CreateUpload, r)
}

func (b steppedBucket) UploadPart(ctx context.Context, r store.UploadPartRequest) (store.Part, error) {
	return stepped(ctx, b, "part", fmt.Sprintf("%s#%d", r.Upload.Key, r.Number), b.bucket.UploadPart, r)
}

func (b steppedBucket) ListParts(ctx context.Context, r store.ListPartsRequest) ([]store.Part, error) {
	return stepped(ctx, b, "list parts", r.Upload.Key, b.bucket.ListParts, r)
}

func (b steppedBucket) CompleteUpload(ctx context.Context, r store.CompleteUploadRequest) error {
	return b.steps.run(ctx, "complete", r.Upload.Key, func() error { return b.bucket.CompleteUpload(ctx, r) })
}

func (b steppedBucket) AbortUpload(ctx context.Context, r store.AbortUploadRequest) error {
	return b.steps.run(ctx, "abort", r.Upload.Key, func() error { return b.bucket.AbortUpload(ctx, r) })
}

func (b steppedBucket) ListUploads(ctx context.Context, r store.ListUploadsRequest) ([]store.Upload, error) {
	return stepped(ctx, b, "list uploads", r.Key, b.bucket.ListUploads, r)
}
