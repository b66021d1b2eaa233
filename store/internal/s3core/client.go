// Package s3core is what the two S3 drivers share: settings, credentials, the
// HTTP transport, and the whole of the store.Bucket contract. A driver adds
// only a Client, which has its SDK address, sign and decode each request.
//
// Replies are checked here, in the transport, and not by the SDKs, which take
// any 404 for a missing key and any 200 for an empty listing.
//
// Everything is safe for concurrent use, and nothing is kept across a restart.
package s3core

import (
	"context"
	"encoding/base64"
	"encoding/binary"
	"io"

	"github.com/tiercel/tiercel/store"
)

// Client sends each call as one request, with the given context, through the
// Session's RoundTrip. Keys are whole: they include the prefix.
type Client interface {
	Put(ctx context.Context, key, class string, body Payload, ifAbsent bool) error
	// Get's byteRange is a Range header, or empty.
	Get(ctx context.Context, key, byteRange string) (io.ReadCloser, error)
	List(ctx context.Context, prefix, delimiter, token string, limit int) (_ store.Listing, truncated bool, _ error)
	Delete(ctx context.Context, key string) error
	CreateUpload(ctx context.Context, key, class string, withCRC bool) (id string, err error)
	UploadPart(ctx context.Context, upload store.Upload, number int, body Payload) error
	ListParts(ctx context.Context, upload store.Upload, after int) (parts []store.Part, truncated bool, err error)
	CompleteUpload(ctx context.Context, req store.CompleteUploadRequest, withCRC bool) error
	AbortUpload(ctx context.Context, upload store.Upload) error
	// ListUploads continues after the Key and ID of a marker. The next one is nil
	// on the last page.
	ListUploads(ctx context.Context, prefix string, marker store.Upload) (uploads []store.Upload, next *store.Upload, err error)
}

// Payload is a body to send unsigned and unframed, with its checksums as
// headers. A checksum is in base64, or empty to leave its header out.
type Payload struct {
	Reader      io.Reader
	Size        int64
	CRC32C, MD5 string
}

// EncodeCRC returns a CRC32C as S3 writes it.
func EncodeCRC(sum uint32) string {
	return base64.StdEncoding.EncodeToString(binary.BigEndian.AppendUint32(nil, sum))
}

// DecodeCRC returns 0 for what is not a CRC32C.
func DecodeCRC(text string) uint32 {
	if raw, err := base64.StdEncoding.DecodeString(text); err == nil && len(raw) == 4 {
		return binary.BigEndian.Uint32(raw)
	}
	return 0
}
