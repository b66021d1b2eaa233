// Package rules holds the checks on requests and their bodies that every driver
// makes, so that all refuse the same things in the same words. It keeps no state.
package rules

import (
	"errors"
	"fmt"
	"io"
	"math"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/tiercel/tiercel/store"
)

// PageSize is the most entries in one page of a listing.
const PageSize = 1000

const maxKeyBytes = 1024

// PageLimit returns the most entries that the page for a request may have.
func PageLimit(req store.ListRequest) int {
	if req.Limit > 0 {
		return min(req.Limit, PageSize)
	}
	return PageSize
}

// Key refuses keys that a file system, a proxy or S3's XML would turn into
// other keys.
func Key(key string) error {
	if len(key) > maxKeyBytes {
		return fmt.Errorf("invalid key: %d bytes, the limit is %d", len(key), maxKeyBytes)
	}
	if !utf8.ValidString(key) || strings.ContainsFunc(key, unicode.IsControl) {
		return fmt.Errorf("invalid key %q: not printable UTF-8", key)
	}
	for name := range strings.SplitSeq(key, "/") {
		if name == "" || name == "." || name == ".." {
			return fmt.Errorf(`invalid key %q: a name between slashes is empty, "." or ".."`, key)
		}
	}
	return nil
}

// Prefix checks the prefix of a listing.
func Prefix(prefix string) error {
	if prefix == "" {
		return nil
	}
	key, ok := strings.CutSuffix(prefix, "/")
	if !ok {
		return fmt.Errorf("invalid prefix %q: it must end in a slash", prefix)
	}
	return Key(key)
}

// Put checks a request.
func Put(req store.PutRequest) error {
	return errors.Join(Key(req.Key), body(req.Body))
}

// Get checks a request.
func Get(req store.GetRequest) error {
	if req.Offset < 0 || req.Length < 0 || req.Length > math.MaxInt64-req.Offset {
		return fmt.Errorf("invalid range: offset %d, length %d", req.Offset, req.Length)
	}
	return Key(req.Key)
}

// Span returns how many bytes a request selects from an object of this size.
func Span(req store.GetRequest, size int64) (int64, error) {
	if req.Offset+req.Length > size || (req.Offset > 0 && req.Offset == size) {
		return 0, fmt.Errorf("%w: offset %d, length %d, size %d", store.ErrRange, req.Offset, req.Length, size)
	}
	if req.Length == 0 {
		return size - req.Offset, nil
	}
	return req.Length, nil
}

// Upload checks the identity of an upload. Without an id, S3 would take a
// request about an upload for one about the object.
func Upload(upload store.Upload) error {
	if upload.ID == "" {
		return errors.New("invalid upload: it has no id")
	}
	return Key(upload.Key)
}

// UploadPart checks a request.
func UploadPart(req store.UploadPartRequest) error {
	if req.Number < 1 || req.Number > store.MaxParts {
		return fmt.Errorf("invalid part number %d: it must be from 1 to %d", req.Number, store.MaxParts)
	}
	return errors.Join(Upload(req.Upload), body(req.Body))
}

// CompleteUpload checks a request.
func CompleteUpload(req store.CompleteUploadRequest) error {
	if len(req.Parts) == 0 {
		return fmt.Errorf("%w: an upload needs at least one part", store.ErrInvalidPart)
	}
	previous := 0
	for i, part := range req.Parts {
		if part.Number <= previous || part.Number > store.MaxParts {
			return fmt.Errorf("%w: part %d is out of order", store.ErrInvalidPart, part.Number)
		}
		if i < len(req.Parts)-1 && part.Size < store.MinPartBytes {
			return fmt.Errorf("%w: part %d has %d bytes, and all but the last need %d",
				store.ErrInvalidPart, part.Number, part.Size, store.MinPartBytes)
		}
		previous = part.Number
	}
	return Upload(req.Upload)
}

func body(r *io.SectionReader) error {
	if r == nil {
		return errors.New("invalid request: it has no body")
	}
	if r.Size() < 0 || r.Size() > store.MaxPartBytes {
		return fmt.Errorf("invalid body: %d bytes, and one request holds at most %d", r.Size(), store.MaxPartBytes)
	}
	return nil
}
