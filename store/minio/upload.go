package minio

import (
	"context"
	"net/http"

	"github.com/minio/minio-go/v7"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
	"github.com/tiercel/tiercel/store/internal/s3core"
)

func (c *client) CreateUpload(ctx context.Context, key, class string, withCRC bool) (string, error) {
	core, err := c.core(ctx)
	if err != nil {
		return "", err
	}
	options := c.newObject(class)
	if withCRC {
		options.UserMetadata["X-Amz-Checksum-Algorithm"] = "CRC32C"
	}
	return core.NewMultipartUpload(ctx, c.bucket, key, options)
}

func (c *client) UploadPart(ctx context.Context, upload store.Upload, number int, body s3core.Payload) error {
	core, err := c.core(ctx)
	if err != nil {
		return err
	}
	options := minio.PutObjectPartOptions{Md5Base64: body.MD5, DisableContentSha256: true}
	if body.CRC32C != "" {
		options.CustomHeader = http.Header{crcHeader: {body.CRC32C}}
	}
	_, err = core.PutObjectPart(ctx, c.bucket, upload.Key, upload.ID, number, body.Reader, body.Size, options)
	return err
}

func (c *client) ListParts(ctx context.Context, upload store.Upload, after int) ([]store.Part, bool, error) {
	core, err := c.core(ctx)
	if err != nil {
		return nil, false, err
	}
	out, err := core.ListObjectParts(ctx, c.bucket, upload.Key, upload.ID, after, rules.PageSize)
	if err != nil {
		return nil, false, err
	}
	parts := make([]store.Part, len(out.ObjectParts))
	for i, part := range out.ObjectParts {
		parts[i] = store.Part{
			Number:   part.PartNumber,
			Size:     part.Size,
			ETag:     part.ETag,
			CRC32C:   s3core.DecodeCRC(part.ChecksumCRC32C),
			Modified: part.LastModified,
		}
	}
	return parts, out.IsTruncated, nil
}

func (c *client) CompleteUpload(ctx context.Context, req store.CompleteUploadRequest, withCRC bool) error {
	core, err := c.core(ctx)
	if err != nil {
		return err
	}
	parts := make([]minio.CompletePart, len(req.Parts))
	for i, part := range req.Parts {
		parts[i] = minio.CompletePart{PartNumber: part.Number, ETag: part.ETag}
		if withCRC {
			parts[i].ChecksumCRC32C = s3core.EncodeCRC(part.CRC32C)
		}
	}
	var options minio.PutObjectOptions
	if req.IfAbsent {
		options.SetMatchETagExcept("*")
	}
	_, err = core.CompleteMultipartUpload(ctx, c.bucket, req.Upload.Key, req.Upload.ID, parts, options)
	return err
}

func (c *client) AbortUpload(ctx context.Context, upload store.Upload) error {
	core, err := c.core(ctx)
	if err != nil {
		return err
	}
	return core.AbortMultipartUpload(ctx, c.bucket, upload.Key, upload.ID)
}

func (c *client) ListUploads(ctx context.Context, prefix string, marker store.Upload) ([]store.Upload, *store.Upload, error) {
	core, err := c.core(ctx)
	if err != nil {
		return nil, nil, err
	}
	out, err := core.ListMultipartUploads(ctx, c.bucket, prefix, marker.Key, marker.ID, "", rules.PageSize)
	if err != nil {
		return nil, nil, err
	}
	uploads := make([]store.Upload, len(out.Uploads))
	for i, upload := range out.Uploads {
		uploads[i] = store.Upload{Key: upload.Key, ID: upload.UploadID, Started: upload.Initiated}
	}
	if !out.IsTruncated {
		return uploads, nil, nil
	}
	return uploads, &store.Upload{Key: out.NextKeyMarker, ID: out.NextUploadIDMarker}, nil
}
