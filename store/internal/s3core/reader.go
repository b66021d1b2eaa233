package s3core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
)

// maxSkipBytes is how much is read and dropped when a range request is answered
// with the whole object. Past it, asking again is the better bet.
const maxSkipBytes = 16 << 20

const unknown = -1

func rangeHeader(req store.GetRequest) string {
	switch {
	case req.Length > 0:
		return fmt.Sprintf("bytes=%d-%d", req.Offset, req.Offset+req.Length-1)
	case req.Offset > 0:
		return fmt.Sprintf("bytes=%d-", req.Offset)
	}
	return ""
}

// reader yields exactly the range that was asked for.
type reader struct {
	ctx       context.Context
	bucket    *bucket
	key       string
	exchange  *exchange
	body      io.ReadCloser
	remaining int64
}

// seek works out which bytes the reply holds, and moves to the first one wanted.
func (r *reader) seek(req store.GetRequest) (err error) {
	reply := r.exchange.reply
	if reply.ContentLength == 0 && r.ETag() == `""` {
		// This is how SeaweedFS serves a key that is only a prefix of others.
		return store.ErrNotFound
	}
	if contentRange := reply.Header.Get("Content-Range"); reply.StatusCode != http.StatusOK || contentRange != "" {
		var first, last, size int64
		if _, err := fmt.Sscanf(contentRange, "bytes %d-%d/%d", &first, &last, &size); err == nil {
			if r.remaining, err = rules.Span(req, size); err != nil {
				return err
			}
			if first == req.Offset && last-first+1 >= r.remaining {
				return nil
			}
		}
		return fmt.Errorf("%w: asked for %q and got %.80q", store.ErrUnavailable, rangeHeader(req), contentRange)
	}

	switch {
	case reply.ContentLength != unknown:
		if r.remaining, err = rules.Span(req, reply.ContentLength); err != nil {
			return err
		}
	case req.Length > 0:
		r.remaining = req.Length
	case reply.Uncompressed || len(reply.TransferEncoding) > 0:
		r.remaining = unknown
	default:
		return fmt.Errorf("%w: the reply does not show where it ends", store.ErrUnavailable)
	}
	if req.Offset > maxSkipBytes {
		return fmt.Errorf("%w: asked for %q and got the whole object", store.ErrUnavailable, rangeHeader(req))
	}
	if req.Offset > 0 {
		if _, err := io.CopyN(io.Discard, r.body, req.Offset); err != nil {
			return cmp.Or(r.ctx.Err(), broken(err))
		}
	}
	return nil
}

func (r *reader) Read(p []byte) (n int, err error) {
	if r.remaining == 0 {
		return 0, io.EOF
	}
	if err := r.ctx.Err(); err != nil {
		return 0, err
	}
	if r.remaining == unknown {
		if n, err = r.body.Read(p); errors.Is(err, io.EOF) {
			r.remaining = 0
		}
	} else {
		n, err = r.body.Read(p[:min(int64(len(p)), r.remaining)])
		r.remaining -= int64(n)
	}
	if err == nil || r.remaining == 0 {
		return n, nil
	}
	err = cmp.Or(r.ctx.Err(), broken(err))
	r.bucket.describe(&err, "read", r.key)
	return n, err
}

// ETag lets a caller that continues a broken read see that the object is the same.
func (r *reader) ETag() string { return r.exchange.reply.Header.Get("ETag") }

func (r *reader) Close() error {
	defer r.exchange.cancel()
	return r.body.Close()
}
