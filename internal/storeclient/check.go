package storeclient

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"time"

	"github.com/tiercel/tiercel/store"
)

// ProbePrefix is where Check writes. No topic's name starts with "!".
const ProbePrefix = "!probe/"

// Report is what Check found out about a store.
type Report struct {
	// ConditionalWrites says that the store honours IfAbsent. It is false for a
	// read-only store, where that cannot be tried.
	ConditionalWrites bool
}

// Check tries each thing that Tiercel needs of a store, on one small object
// under "!probe/"; with ReadOnly it only lists. If the store is merely down,
// the error is a store.ErrUnavailable. Any other error names the setting to fix.
//
// If b comes from Open or Wrap and the store lacks conditional writes, b looks
// before each write with IfAbsent from then on.
func Check(ctx context.Context, b store.Bucket, options Options) (Report, error) {
	p := probe{bucket: b, key: ProbePrefix + rand.Text(), content: []byte(rand.Text())}
	if _, err := b.List(ctx, store.ListRequest{Prefix: ProbePrefix}); err != nil {
		return Report{}, diagnose(ctx, err, "s3:ListBucket", options)
	}
	if options.ReadOnly {
		return Report{}, nil
	}
	for _, step := range []struct {
		permission string
		run        func(context.Context) error
	}{
		{"s3:PutObject", p.write},
		{"s3:GetObject", p.read},
		{"s3:ListBucket", p.list},
		{"s3:PutObject", p.writeAgain},
		{"s3:PutObject", p.uploadAgain},
		{"s3:AbortMultipartUpload", p.abort},
		{"s3:DeleteObject", p.delete},
	} {
		if err := step.run(ctx); err != nil {
			p.cleanUp(ctx)
			return Report{}, diagnose(ctx, err, step.permission, options)
		}
	}
	if w, ok := b.(*wrapped); ok {
		w.plainPuts.Store(p.plainPuts)
		w.plainCompletes.Store(p.plainCompletes)
	}
	return Report{ConditionalWrites: !p.plainPuts && !p.plainCompletes}, nil
}

type probe struct {
	bucket  store.Bucket
	key     string
	content []byte
	upload  store.Upload

	plainPuts, plainCompletes bool
}

func (p *probe) body() (*io.SectionReader, uint32) {
	return io.NewSectionReader(bytes.NewReader(p.content), 0, int64(len(p.content))),
		crc32.Checksum(p.content, crc32.MakeTable(crc32.Castagnoli))
}

func (p *probe) write(ctx context.Context) error {
	body, crc := p.body()
	return p.bucket.Put(ctx, store.PutRequest{Key: p.key, Body: body, CRC32C: crc})
}

func (p *probe) read(ctx context.Context) error {
	want := p.content[1:9]
	body, err := p.bucket.Get(ctx, store.GetRequest{Key: p.key, Offset: 1, Length: int64(len(want))})
	if err != nil {
		return err
	}
	defer body.Close()
	got, err := io.ReadAll(body)
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("%q read back differently from how it was written", p.key)
	}
	return err
}

func (p *probe) listed(ctx context.Context) (bool, error) {
	for req := (store.ListRequest{Prefix: ProbePrefix}); ; {
		page, err := p.bucket.List(ctx, req)
		for _, object := range page.Objects {
			if object.Key == p.key {
				return true, nil
			}
		}
		if req.Token = page.Next; err != nil || req.Token == "" {
			return false, err
		}
	}
}

func (p *probe) list(ctx context.Context) error {
	found, err := p.listed(ctx)
	if err == nil && !found {
		return fmt.Errorf("%q is not listed after it was written, and Tiercel needs consistent listings", p.key)
	}
	return err
}

func (p *probe) writeAgain(ctx context.Context) (err error) {
	p.plainPuts, err = p.lacksCondition(func(b store.Bucket) error {
		body, crc := p.body()
		return b.Put(ctx, store.PutRequest{Key: p.key, Body: body, CRC32C: crc, IfAbsent: true})
	})
	return err
}

func (p *probe) uploadAgain(ctx context.Context) (err error) {
	if p.upload, err = p.bucket.CreateUpload(ctx, store.CreateUploadRequest{Key: p.key}); err != nil {
		return err
	}
	body, crc := p.body()
	part, err := p.bucket.UploadPart(ctx, store.UploadPartRequest{Upload: p.upload, Number: 1, Body: body, CRC32C: crc})
	if err != nil {
		return err
	}
	p.plainCompletes, err = p.lacksCondition(func(b store.Bucket) error {
		return b.CompleteUpload(ctx, store.CompleteUploadRequest{Upload: p.upload, Parts: []store.Part{part}, IfAbsent: true})
	})
	return err
}

// lacksCondition makes a write that the store should refuse, with nothing in
// between that would refuse it on the store's behalf.
func (p *probe) lacksCondition(write func(store.Bucket) error) (bool, error) {
	b := p.bucket
	if w, ok := b.(*wrapped); ok {
		b = &wrapped{driver: w.driver, options: w.options, probing: true}
	}
	switch err := write(b); {
	case errors.Is(err, store.ErrExists):
		return false, nil
	case err == nil, errors.Is(err, errors.ErrUnsupported), errors.Is(err, store.ErrNoUpload):
		return true, nil
	default:
		return false, err
	}
}

func (p *probe) abort(ctx context.Context) error {
	return p.bucket.AbortUpload(ctx, store.AbortUploadRequest{Upload: p.upload})
}

func (p *probe) delete(ctx context.Context) error {
	if err := p.bucket.Delete(ctx, store.DeleteRequest{Key: p.key}); err != nil {
		return err
	}
	found, err := p.listed(ctx)
	if found {
		return fmt.Errorf("%q is still listed after it was deleted, and Tiercel needs consistent listings", p.key)
	}
	return err
}

// cleanUp does its best after a failure, whose error is the one that matters.
func (p *probe) cleanUp(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	if p.upload.ID != "" {
		_ = p.abort(ctx)
	}
	_ = p.bucket.Delete(ctx, store.DeleteRequest{Key: p.key})
}
