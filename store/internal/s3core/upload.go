package s3core

import (
	"cmp"
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
)

const completed = "CompleteMultipartUploadResult"

func (b *bucket) whole(upload store.Upload) store.Upload {
	upload.Key = b.Config.Prefix + upload.Key
	return upload
}

func (b *bucket) CreateUpload(ctx context.Context, req store.CreateUploadRequest) (_ store.Upload, err error) {
	defer b.describe(&err, "start upload of", req.Key)
	if err := rules.Key(req.Key); err != nil {
		return store.Upload{}, err
	}
	upload := store.Upload{Key: req.Key, Started: time.Now().UTC()}
	class := cmp.Or(req.StorageClass, b.Config.StorageClass)
	err = b.creates.negotiate(func(withCRC bool) error {
		return b.do(ctx, &exchange{document: "InitiateMultipartUploadResult"}, func(ctx context.Context) (err error) {
			upload.ID, err = b.client.CreateUpload(ctx, b.Config.Prefix+req.Key, class, withCRC)
			return err
		})
	})
	if err != nil {
		return store.Upload{}, err
	}
	return upload, rules.Upload(upload)
}

func (b *bucket) UploadPart(ctx context.Context, req store.UploadPartRequest) (_ store.Part, err error) {
	defer b.describe(&err, "upload part of", req.Upload.Key)
	if err := rules.UploadPart(req); err != nil {
		return store.Part{}, err
	}
	// At most twice: after an unconfirmed part, all go with an MD5.
	for {
		etag, unconfirmed, err := b.sendChecked(ctx, &b.parts, req.Body, req.CRC32C, func(ctx context.Context, body Payload) error {
			return b.client.UploadPart(ctx, b.whole(req.Upload), req.Number, body)
		})
		if err != nil {
			return store.Part{}, err
		}
		if !unconfirmed {
			return store.Part{Number: req.Number, Size: req.Body.Size(), ETag: etag, CRC32C: req.CRC32C, Modified: time.Now().UTC()}, nil
		}
	}
}

func (b *bucket) ListParts(ctx context.Context, req store.ListPartsRequest) (_ []store.Part, err error) {
	defer b.describe(&err, "list parts of", req.Upload.Key)
	if err := rules.Upload(req.Upload); err != nil {
		return nil, err
	}
	var all []store.Part
	for last, truncated := 0, true; truncated; {
		var page []store.Part
		err := b.do(ctx, &exchange{document: "ListPartsResult"}, func(ctx context.Context) (err error) {
			page, truncated, err = b.client.ListParts(ctx, b.whole(req.Upload), last)
			return err
		})
		if err != nil {
			return nil, err
		}
		before := last
		for _, part := range page {
			if part.Number > before {
				part.ETag = strings.Trim(part.ETag, `"`)
				all, last = append(all, part), max(last, part.Number)
			}
		}
		if truncated && last == before {
			return nil, errEndless
		}
	}
	if len(all) == 0 {
		return nil, b.checkUploadExists(ctx, req.Upload)
	}
	// SeaweedFS also lists parts that were replaced.
	slices.SortFunc(all, func(a, b store.Part) int { return cmp.Or(a.Number-b.Number, b.Modified.Compare(a.Modified)) })
	return slices.CompactFunc(all, func(a, b store.Part) bool { return a.Number == b.Number }), nil
}

// checkUploadExists is for SeaweedFS, which lists an upload that has gone as one
// without parts.
func (b *bucket) checkUploadExists(ctx context.Context, upload store.Upload) error {
	found, _, err := b.uploadsUnder(ctx, b.whole(upload).Key)
	if errors.Is(err, store.ErrDenied) {
		return nil
	}
	if err == nil && !slices.ContainsFunc(found, func(u store.Upload) bool { return u.ID == upload.ID }) {
		return store.ErrNoUpload
	}
	return err
}

func (b *bucket) CompleteUpload(ctx context.Context, req store.CompleteUploadRequest) (err error) {
	defer b.describe(&err, "complete upload of", req.Upload.Key)
	if err := rules.CompleteUpload(req); err != nil {
		return err
	}
	req.Upload = b.whole(req.Upload)
	err = b.completes.negotiate(func(withCRC bool) error {
		return b.do(ctx, &exchange{document: completed}, func(ctx context.Context) error {
			return b.client.CompleteUpload(ctx, req, withCRC)
		})
	})
	// After a conflict, S3 asks for a new upload, and not for another try at this one. The code can come with a 200.
	reply, ok := errors.AsType[*replyError](err)
	if ok && (reply.status == http.StatusConflict || reply.code == "ConditionalRequestConflict") &&
		!errors.Is(err, store.ErrExists) && !errors.Is(err, store.ErrFull) {
		reply.kind = store.ErrNoUpload
	}
	return err
}

func (b *bucket) AbortUpload(ctx context.Context, req store.AbortUploadRequest) (err error) {
	defer b.describe(&err, "abort upload of", req.Upload.Key)
	if err := rules.Upload(req.Upload); err != nil {
		return err
	}
	err = b.do(ctx, &exchange{}, func(ctx context.Context) error { return b.client.AbortUpload(ctx, b.whole(req.Upload)) })
	if errors.Is(err, store.ErrNoUpload) {
		return nil
	}
	return err
}

func (b *bucket) ListUploads(ctx context.Context, req store.ListUploadsRequest) (_ []store.Upload, err error) {
	defer b.describe(&err, "list uploads of", req.Key)
	if req.Key != "" {
		if err := rules.Key(req.Key); err != nil {
			return nil, err
		}
	}
	found, server, err := b.uploadsUnder(ctx, b.Config.Prefix+req.Key)
	if err == nil && len(found) == 0 && req.Key == "" && b.Config.Prefix != "" && strings.HasPrefix(server, "MinIO") {
		// MinIO lists only the uploads whose key equals the prefix. With an empty prefix, it
		// lists all that it has started since it last came up.
		if found, _, err = b.uploadsUnder(ctx, ""); errors.Is(err, store.ErrDenied) {
			return nil, nil
		}
	}
	var uploads []store.Upload
	for _, upload := range found {
		if key, ours := strings.CutPrefix(upload.Key, b.Config.Prefix); ours && (req.Key == "" || req.Key == key) {
			upload.Key = key
			uploads = append(uploads, upload)
		}
	}
	return uploads, err
}

func (b *bucket) uploadsUnder(ctx context.Context, prefix string) (all []store.Upload, server string, err error) {
	seen := map[[2]string]bool{}
	for marker := new(store.Upload); marker != nil; {
		var page []store.Upload
		x := &exchange{document: "ListMultipartUploadsResult"}
		err := b.do(ctx, x, func(ctx context.Context) (err error) {
			page, marker, err = b.client.ListUploads(ctx, prefix, *marker)
			return err
		})
		if err != nil {
			return nil, "", err
		}
		server = x.reply.Header.Get("Server")
		before := len(all)
		for _, upload := range page {
			if identity := [2]string{upload.Key, upload.ID}; !seen[identity] {
				seen[identity] = true
				all = append(all, upload)
			}
		}
		if marker != nil && len(all) == before {
			return nil, "", errEndless
		}
	}
	return all, server, nil
}
