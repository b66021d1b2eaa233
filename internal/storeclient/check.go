package storeclient

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"slices"
	"strings"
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

// step is one thing that Tiercel needs of a store.
type step struct {
	// action is the permission that S3 asks for, and purpose completes "needed to".
	action, purpose string
	// writes leaves the step out for a read-only store.
	writes bool
	run    func(*probe, context.Context) error
	// hint is added to the message if the step fails for a reason other than a missing permission.
	hint string
}

const expressHint = " (an S3 Express directory bucket cannot: use a general purpose bucket)"

var listing = step{action: "s3:ListBucket", purpose: "list objects", run: (*probe).list}

// steps run in this order. Uploads are listed and aborted before one is left
// open, and the listings come when the probe's objects are there to be listed.
var steps = []step{
	listing,
	{"s3:PutObject", "write objects", true, (*probe).put, ""},
	{"s3:GetObject", "read part of an object", true, (*probe).getRange, ""},
	{"s3:GetObject or an unconditional s3:ListBucket", "see that a key is missing", false, (*probe).getMissing, ""},
	{"s3:PutObject", "write an object only if it is absent", true, (*probe).putAgain, ""},
	{"s3:ListBucketMultipartUploads", "list the uploads of one key", true, (*probe).listUploads, expressHint},
	{"s3:ListBucketMultipartUploads", "list all unfinished uploads", true, (*probe).listAllUploads, ""},
	{"s3:AbortMultipartUpload", "abort an upload", true, (*probe).abort, ""},
	{"s3:PutObject", "upload an object in parts", true, (*probe).uploadAgain, ""},
	{"s3:ListMultipartUploadParts", "resume an upload", true, (*probe).listParts, ""},
	{"s3:PutObject", "complete an upload only if its object is absent", true, (*probe).completeAgain, ""},
	{"s3:PutObject", "write with " + settingStorageClass, true, (*probe).useStorageClass, ""},
	{"s3:AbortMultipartUpload", "abort an upload", true, (*probe).abort, ""},
	{"s3:PutObject", "complete an upload", true, (*probe).upload, ""},
	{"s3:GetObject", "read a whole object", true, (*probe).getWhole, ""},
	{"s3:ListBucket", "list keys in order, page by page", false, (*probe).listPages, expressHint},
	{"s3:ListBucket", "list one level of keys", false, (*probe).listShallow, ""},
	{"s3:ListBucket", "list an object as soon as it is written", true, (*probe).listWritten, ""},
	{"s3:DeleteObject", "delete objects", true, (*probe).delete, ""},
	{"s3:ListBucket", "see at once that an object is deleted", true, (*probe).listDeleted, ""},
}

// Check tries every operation that a sidecar uses later, on three small objects under "!probe/" which it then deletes.
// With ReadOnly it only lists and reads. If the store is merely down, the error is a store.ErrUnavailable. Any other
// error names what failed and what to change. Two checks of one bucket must not run at once.
//
// If b comes from Open or Wrap and the store lacks conditional writes, b from then on
// checks that the key is free before each write with IfAbsent.
func Check(ctx context.Context, b store.Bucket, options Options) (Report, error) {
	p := newProbe(b, options)
	for _, s := range steps {
		if s.writes && options.ReadOnly {
			continue
		}
		if err := s.run(p, ctx); err != nil {
			p.cleanUp(ctx)
			return Report{}, diagnose(ctx, err, s, options)
		}
	}
	if w, ok := b.(*wrapped); ok {
		w.plainPuts.Store(p.plainPuts)
		w.plainCompletes.Store(p.plainCompletes)
	}
	return Report{ConditionalWrites: !options.ReadOnly && !p.plainPuts && !p.plainCompletes}, nil
}

// CheckListing is only the first step of Check. It is for repair tools, which must work on whatever can still be read.
func CheckListing(ctx context.Context, b store.Bucket, options Options) error {
	if err := listing.run(newProbe(b, options), ctx); err != nil {
		return diagnose(ctx, err, listing, options)
	}
	return nil
}

// probe is the state of one check.
type probe struct {
	bucket  store.Bucket
	class   string
	content []byte
	// Two objects are written by Put and one by an upload. The missing key is never written.
	putKey, otherKey, uploadKey, missingKey string

	// written and unfinished are what may have to be cleaned up.
	written    []string
	unfinished []store.Upload
	complete   store.CompleteUploadRequest

	plainPuts, plainCompletes bool
}

func newProbe(b store.Bucket, options Options) *probe {
	name := rand.Text()
	if w, ok := b.(*wrapped); ok {
		name = w.probeName
	}
	// gc recognises a probe's key by its alphabet, which is that of rand.Text.
	key := ProbePrefix + name
	return &probe{
		bucket: b, class: options.StorageClass, content: []byte(name),
		putKey: key + "A", otherKey: key + "B", uploadKey: key + "C", missingKey: key + "D",
	}
}

func (p *probe) body() (*io.SectionReader, uint32) {
	return io.NewSectionReader(bytes.NewReader(p.content), 0, int64(len(p.content))),
		crc32.Checksum(p.content, crc32.MakeTable(crc32.Castagnoli))
}

func (p *probe) put(ctx context.Context) error {
	for _, key := range []string{p.putKey, p.otherKey} {
		p.written = append(p.written, key)
		body, crc := p.body()
		if err := p.bucket.Put(ctx, store.PutRequest{Key: key, Body: body, CRC32C: crc}); err != nil {
			return err
		}
	}
	return nil
}

func (p *probe) putAgain(ctx context.Context) (err error) {
	p.plainPuts, err = p.lacksCondition(func(b store.Bucket) error {
		body, crc := p.body()
		return b.Put(ctx, store.PutRequest{Key: p.putKey, Body: body, CRC32C: crc, IfAbsent: true})
	})
	return err
}

// lacksCondition makes a conditional write to a key that is taken, and reports whether the store failed to refuse it.
func (p *probe) lacksCondition(write func(store.Bucket) error) (bool, error) {
	b := p.bucket
	if w, ok := b.(*wrapped); ok {
		b = &wrapped{driver: w.driver, options: w.options, probing: true}
	}
	err := write(b)
	reply, isReply := errors.AsType[refusal](err)
	switch {
	case errors.Is(err, store.ErrExists):
		return false, nil
	case errors.Is(err, store.ErrNoUpload) && isReply && reply.ErrorCode() != "NoSuchUpload":
		// A conflict says nothing about the condition, so the check must be repeated.
		return false, fmt.Errorf("%w: %w", store.ErrUnavailable, err)
	case err == nil, errors.Is(err, errors.ErrUnsupported), errors.Is(err, store.ErrNoUpload):
		// The upload is gone if an attempt succeeded and its reply was lost.
		return true, nil
	}
	return false, err
}

func (p *probe) get(ctx context.Context, req store.GetRequest, want []byte) error {
	body, err := p.bucket.Get(ctx, req)
	if err != nil {
		return err
	}
	defer body.Close()
	got, err := io.ReadAll(io.LimitReader(body, int64(len(want))+1))
	if err == nil && !bytes.Equal(got, want) {
		return fmt.Errorf("%q read back differently from how it was written", req.Key)
	}
	return err
}

func (p *probe) getRange(ctx context.Context) error {
	return p.get(ctx, store.GetRequest{Key: p.putKey, Offset: 1, Length: 8}, p.content[1:9])
}

func (p *probe) getWhole(ctx context.Context) error {
	return p.get(ctx, store.GetRequest{Key: p.uploadKey}, p.content)
}

func (p *probe) getMissing(ctx context.Context) error {
	body, err := p.bucket.Get(ctx, store.GetRequest{Key: p.missingKey})
	if err == nil {
		body.Close()
		return fmt.Errorf("%q can be read, though it was never written", p.missingKey)
	}
	if errors.Is(err, store.ErrNotFound) {
		return nil
	}
	return err
}

// listUploads finds what an earlier check could not abort.
func (p *probe) listUploads(ctx context.Context) (err error) {
	p.unfinished, err = p.bucket.ListUploads(ctx, store.ListUploadsRequest{Key: p.putKey})
	return err
}

func (p *probe) listAllUploads(ctx context.Context) error {
	_, err := p.bucket.ListUploads(ctx, store.ListUploadsRequest{})
	return err
}

func (p *probe) createUpload(ctx context.Context, key, class string) (store.Upload, error) {
	upload, err := p.bucket.CreateUpload(ctx, store.CreateUploadRequest{Key: key, StorageClass: class})
	if err == nil {
		p.unfinished = append(p.unfinished, upload)
	}
	return upload, err
}

// sendPart starts an upload, and leaves the request that would complete it in p.complete.
func (p *probe) sendPart(ctx context.Context, key string) error {
	upload, err := p.createUpload(ctx, key, "")
	if err != nil {
		return err
	}
	body, crc := p.body()
	part, err := p.bucket.UploadPart(ctx, store.UploadPartRequest{Upload: upload, Number: 1, Body: body, CRC32C: crc})
	p.complete = store.CompleteUploadRequest{Upload: upload, Parts: []store.Part{part}, IfAbsent: true}
	return err
}

func (p *probe) uploadAgain(ctx context.Context) error { return p.sendPart(ctx, p.putKey) }

func (p *probe) listParts(ctx context.Context) error {
	_, err := p.bucket.ListParts(ctx, store.ListPartsRequest{Upload: p.complete.Upload})
	return err
}

func (p *probe) completeAgain(ctx context.Context) (err error) {
	p.plainCompletes, err = p.lacksCondition(func(b store.Bucket) error { return b.CompleteUpload(ctx, p.complete) })
	return err
}

// useStorageClass only starts an upload, because a class may bill even a tiny object for a minimum size and time.
func (p *probe) useStorageClass(ctx context.Context) (err error) {
	if p.class != "" {
		_, err = p.createUpload(ctx, p.putKey, p.class)
	}
	return err
}

func (p *probe) abort(ctx context.Context) error {
	for ; len(p.unfinished) > 0; p.unfinished = p.unfinished[1:] {
		if err := p.bucket.AbortUpload(ctx, store.AbortUploadRequest{Upload: p.unfinished[0]}); err != nil {
			return err
		}
	}
	return nil
}

func (p *probe) upload(ctx context.Context) error {
	p.written = append(p.written, p.uploadKey)
	if err := p.sendPart(ctx, p.uploadKey); err != nil {
		return err
	}
	p.complete.IfAbsent = !p.plainCompletes
	err := p.bucket.CompleteUpload(ctx, p.complete)
	if errors.Is(err, store.ErrExists) || errors.Is(err, store.ErrNoUpload) {
		// An earlier check left the object, or a reply was lost. The next step reads the object.
		return p.abort(ctx)
	}
	if err == nil {
		p.unfinished = nil
	}
	return err
}

func (p *probe) list(ctx context.Context) error {
	_, err := p.bucket.List(ctx, store.ListRequest{Prefix: ProbePrefix, Limit: 1})
	return err
}

// listPages reads the first three pages of the whole store. Drivers sort each page, so only the order from one page
// to the next shows the store's own. The first two are short, so that the probe's objects alone fill three.
func (p *probe) listPages(ctx context.Context) error {
	var last, token string
	for _, limit := range []int{1, 1, 100} {
		page, err := p.bucket.List(ctx, store.ListRequest{Token: token, Limit: limit})
		if err != nil {
			return err
		}
		for _, object := range page.Objects {
			// SeaweedFS sorts each directory by itself, which serves too because it keeps a segment's keys together.
			if object.Key <= last && slices.Compare(strings.Split(object.Key, "/"), strings.Split(last, "/")) <= 0 {
				return fmt.Errorf("the store lists %q after %q", object.Key, last)
			}
			last = object.Key
		}
		token = page.Next
		if token == "" {
			break
		}
	}
	return nil
}

func (p *probe) listShallow(ctx context.Context) error {
	page, err := p.bucket.List(ctx, store.ListRequest{Shallow: true, Limit: 10})
	for _, object := range page.Objects {
		if strings.Contains(object.Key, "/") {
			return fmt.Errorf("the store ignores the delimiter, and lists %q", object.Key)
		}
	}
	return err
}

// expectListed fails unless a listing shows exactly want of the probe's objects.
func (p *probe) expectListed(ctx context.Context, want int) error {
	found := 0
	for req := (store.ListRequest{Prefix: ProbePrefix}); ; {
		page, err := p.bucket.List(ctx, req)
		if err != nil {
			return err
		}
		for _, object := range page.Objects {
			if object.Key == p.putKey || object.Key == p.otherKey || object.Key == p.uploadKey {
				found++
			}
		}
		req.Token = page.Next
		if req.Token == "" {
			break
		}
	}
	if found != want {
		return fmt.Errorf("a listing shows %d of the check's objects when there are %d", found, want)
	}
	return nil
}

func (p *probe) listWritten(ctx context.Context) error { return p.expectListed(ctx, len(p.written)) }

func (p *probe) listDeleted(ctx context.Context) error { return p.expectListed(ctx, 0) }

func (p *probe) delete(ctx context.Context) error {
	for ; len(p.written) > 0; p.written = p.written[1:] {
		if err := p.bucket.Delete(ctx, store.DeleteRequest{Key: p.written[0]}); err != nil {
			return err
		}
	}
	return nil
}

// cleanUp removes what it can after a failure. Its own errors are dropped, because the first one is the cause.
func (p *probe) cleanUp(ctx context.Context) {
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 2*time.Second)
	defer cancel()
	_ = p.abort(ctx)
	_ = p.delete(ctx)
}
