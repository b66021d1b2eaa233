package storeclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/tiercel/tiercel/store"
)

// After an attempt that delivered this much, the count of failed attempts starts again.
const worthwhileBytes = 64 << 10

func (b *wrapped) Get(ctx context.Context, req store.GetRequest) (io.ReadCloser, error) {
	d := &download{ctx: ctx, bucket: b, rest: req}
	if err := d.connect(); err != nil {
		return nil, err
	}
	return d, nil
}

// download is a Get that reconnects after a failure, and continues from the last byte that it delivered.
type download struct {
	ctx    context.Context
	bucket *wrapped
	rest   store.GetRequest
	etag   string
	tries  retries
	// err ends the download, once the bytes before it are delivered.
	err error

	// The current attempt, if body is set.
	body   io.ReadCloser
	dog    *watchdog
	bytes  int64
	waited time.Duration
}

func (d *download) connect() error {
	for {
		started := time.Now()
		d.dog = watch(d.ctx, d.bucket.options.StallTimeout)
		body, err := d.bucket.driver.Get(d.dog.ctx, d.rest)
		d.dog.pause()
		d.bytes, d.waited = 0, time.Since(started)
		if err == nil {
			d.body = body
			if err = d.checkSameObject(); err != nil {
				return d.disconnect(err)
			}
			return nil
		}
		if err = d.tries.wait(d.ctx, d.disconnect(err)); err != nil {
			return err
		}
	}
}

// checkSameObject keeps the start of one object from being joined to the end
// of another.
func (d *download) checkSameObject() error {
	tagged, ok := d.body.(interface{ ETag() string })
	if !ok {
		return nil
	}
	// A proxy that compresses a reply marks its tag as weak.
	etag := strings.TrimPrefix(tagged.ETag(), "W/")
	if d.etag != "" && etag != d.etag {
		return fmt.Errorf("get %q: %w: the object was replaced during the read", d.rest.Key, store.ErrUnavailable)
	}
	d.etag = etag
	return nil
}

func (d *download) disconnect(err error) error {
	if d.body != nil {
		d.body.Close()
		d.body = nil
	}
	err = d.dog.finish("get", d.rest.Key, err)
	d.bucket.options.Observe("get", d.bytes, d.waited, err)
	return err
}

func (d *download) Read(p []byte) (int, error) {
	for d.err == nil {
		if d.body == nil {
			d.err = d.connect()
		} else if n := d.readOnce(p); n > 0 || len(p) == 0 {
			return n, nil
		}
	}
	return 0, d.err
}

func (d *download) readOnce(p []byte) int {
	// The stall timeout runs only during this read, so a slow caller does not count as a stalled store.
	started := time.Now()
	d.dog.restart()
	n, err := d.body.Read(p)
	d.dog.pause()
	d.waited += time.Since(started)
	d.bytes += int64(n)
	d.rest.Offset += int64(n)

	bounded := d.rest.Length > 0
	if bounded {
		d.rest.Length -= int64(n)
	}
	switch {
	case (bounded && d.rest.Length == 0) || (!bounded && errors.Is(err, io.EOF)):
		_ = d.disconnect(nil)
		d.err = io.EOF
	case err != nil:
		if errors.Is(err, io.EOF) {
			err = fmt.Errorf("get %q: %w: %w", d.rest.Key, store.ErrUnavailable, io.ErrUnexpectedEOF)
		}
		if d.bytes >= worthwhileBytes {
			d.tries = retries{}
		}
		d.err = d.tries.wait(d.ctx, d.disconnect(err))
	}
	return n
}

func (d *download) Close() error {
	if d.body != nil {
		_ = d.disconnect(nil)
	}
	d.err = os.ErrClosed
	return nil
}
