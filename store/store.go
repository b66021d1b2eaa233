// Package store is the contract between Tiercel and an object store. The
// drivers are in the packages below it.
//
// Keys are slash-separated and relative to the driver's prefix. They are
// printable UTF-8, and no name between slashes is empty, "." or "..". A write that
// returns nil is durable, whole, and visible to every later read and listing.
// A write that returns an error may still have taken effect. A driver makes
// one attempt for each call; retrying is the caller's job. Every method is
// safe for concurrent use, and stops reading a request's Body before it returns.
package store

import (
	"context"
	"io"
	"time"
)

// S3's limits on multipart uploads, which every driver shares.
const (
	MaxParts           = 10_000
	MinPartBytes int64 = 5 << 20
	MaxPartBytes int64 = 5 << 30
)

// Bucket is a prefix in an object store.
type Bucket interface {
	// Put writes a whole object.
	Put(ctx context.Context, req PutRequest) error
	// Get opens a byte range of an object. The reader yields exactly that
	// range or fails: a body cut short is an error, never io.EOF.
	Get(ctx context.Context, req GetRequest) (io.ReadCloser, error)
	// List returns one page of keys in byte order.
	List(ctx context.Context, req ListRequest) (Listing, error)
	// Delete removes an object. Deleting what is absent succeeds.
	Delete(ctx context.Context, req DeleteRequest) error

	// CreateUpload starts a multipart upload.
	CreateUpload(ctx context.Context, req CreateUploadRequest) (Upload, error)
	// UploadPart writes one part, replacing any part of the same number.
	UploadPart(ctx context.Context, req UploadPartRequest) (Part, error)
	// ListParts returns every part of an upload, by number.
	ListParts(ctx context.Context, req ListPartsRequest) ([]Part, error)
	// CompleteUpload joins parts into an object. After ErrNoUpload or ErrInvalidPart, abort the upload and start anew.
	CompleteUpload(ctx context.Context, req CompleteUploadRequest) error
	// AbortUpload drops an upload and its parts. Aborting what is absent succeeds.
	AbortUpload(ctx context.Context, req AbortUploadRequest) error
	// ListUploads returns every unfinished upload that matches.
	ListUploads(ctx context.Context, req ListUploadsRequest) ([]Upload, error)
}

// PutRequest is the argument of [Bucket.Put].
type PutRequest struct {
	Key  string
	Body *io.SectionReader
	// CRC32C is the checksum of Body. A body that differs from it is never
	// stored: the call fails with ErrChecksum.
	CRC32C uint32
	// IfAbsent fails the call with ErrExists if the key is taken. A store that
	// lacks conditional writes ignores it, or fails with errors.ErrUnsupported.
	IfAbsent bool
	// StorageClass, if set, replaces the driver's class for this object. A directory has no classes.
	StorageClass string
}

// GetRequest is the argument of [Bucket.Get].
type GetRequest struct {
	Key    string
	Offset int64
	// Length is the number of bytes wanted, or 0 for all that follow Offset.
	// A range that passes the object's end fails with ErrRange, as does one that
	// starts there, unless the object is empty.
	Length int64
}

// ListRequest is the argument of [Bucket.List].
type ListRequest struct {
	// Prefix is empty or ends in a slash.
	Prefix string
	// Shallow stops at the next slash after Prefix, and reports what lies
	// deeper in Listing.Prefixes.
	Shallow bool
	// Token is the Next of the previous page, or empty for the first.
	Token string
	// Limit, if above 0, asks for at most this many entries. A page never has more than 1,000.
	Limit int
}

// Listing is one page of keys.
type Listing struct {
	Objects []Object
	// Prefixes are whole, and end in a slash. Some stores also report prefixes
	// whose last object has been deleted.
	Prefixes []string
	// Next is empty on the last page.
	Next string
}

// Object is a listed object.
type Object struct {
	Key      string
	Size     int64
	Modified time.Time
}

// DeleteRequest is the argument of [Bucket.Delete].
type DeleteRequest struct {
	Key string
}

// Upload is an unfinished multipart upload. Key and ID identify it, also to
// another process.
type Upload struct {
	Key     string
	ID      string
	Started time.Time
}

// Part is a stored part of an upload.
type Part struct {
	// Number runs from 1 to MaxParts.
	Number int
	Size   int64
	ETag   string
	// CRC32C is 0 in a listing from a store that does not report it.
	CRC32C   uint32
	Modified time.Time
}

// CreateUploadRequest is the argument of [Bucket.CreateUpload].
type CreateUploadRequest struct {
	Key string
	// StorageClass is as in PutRequest.
	StorageClass string
}

// UploadPartRequest is the argument of [Bucket.UploadPart].
type UploadPartRequest struct {
	Upload Upload
	Number int
	Body   *io.SectionReader
	// CRC32C is checked as in PutRequest.
	CRC32C uint32
}

// ListPartsRequest is the argument of [Bucket.ListParts].
type ListPartsRequest struct {
	Upload Upload
}

// CompleteUploadRequest is the argument of [Bucket.CompleteUpload].
type CompleteUploadRequest struct {
	Upload Upload
	// Parts are as UploadPart returned them, by number.
	Parts []Part
	// IfAbsent fails the call with ErrExists if the key is taken.
	IfAbsent bool
}

// AbortUploadRequest is the argument of [Bucket.AbortUpload].
type AbortUploadRequest struct {
	Upload Upload
}

// ListUploadsRequest is the argument of [Bucket.ListUploads].
type ListUploadsRequest struct {
	// Key selects the uploads of exactly this key. Empty selects all under the
	// driver's prefix, which MinIO answers only in part.
	Key string
}
