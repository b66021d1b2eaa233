package s3

import (
	"context"
	"strconv"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
	"github.com/tiercel/tiercel/store/internal/s3core"
)

func (c *client) CreateUpload(ctx context.Context, key, class string, withCRC bool) (string, error) {
	in := &s3.CreateMultipartUploadInput{
		Bucket:               c.bucket,
		Key:                  &key,
		ServerSideEncryption: types.ServerSideEncryption(c.config.ServerSideEncryption),
		SSEKMSKeyId:          optional(c.config.KMSKeyID),
		StorageClass:         types.StorageClass(class),
	}
	if withCRC {
		in.ChecksumAlgorithm = types.ChecksumAlgorithmCrc32c
	}
	out, err := c.api.CreateMultipartUpload(ctx, in)
	if err != nil {
		return "", err
	}
	return aws.ToString(out.UploadId), nil
}

func (c *client) UploadPart(ctx context.Context, upload store.Upload, number int, body s3core.Payload) error {
	_, err := c.api.UploadPart(ctx, &s3.UploadPartInput{
		Bucket:         c.bucket,
		Key:            &upload.Key,
		UploadId:       &upload.ID,
		PartNumber:     aws.Int32(int32(number)),
		Body:           body.Reader,
		ContentLength:  &body.Size,
		ChecksumCRC32C: optional(body.CRC32C),
		ContentMD5:     optional(body.MD5),
	}, unsignedPayload)
	return err
}

func (c *client) ListParts(ctx context.Context, upload store.Upload, after int) ([]store.Part, bool, error) {
	out, err := c.api.ListParts(ctx, &s3.ListPartsInput{
		Bucket:           c.bucket,
		Key:              &upload.Key,
		UploadId:         &upload.ID,
		PartNumberMarker: aws.String(strconv.Itoa(after)),
		MaxParts:         aws.Int32(rules.PageSize),
	})
	if err != nil {
		return nil, false, err
	}
	parts := make([]store.Part, len(out.Parts))
	for i, part := range out.Parts {
		parts[i] = store.Part{
			Number:   int(aws.ToInt32(part.PartNumber)),
			Size:     aws.ToInt64(part.Size),
			ETag:     aws.ToString(part.ETag),
			CRC32C:   s3core.DecodeCRC(aws.ToString(part.ChecksumCRC32C)),
			Modified: aws.ToTime(part.LastModified),
		}
	}
	return parts, aws.ToBool(out.IsTruncated), nil
}

func (c *client) CompleteUpload(ctx context.Context, req store.CompleteUploadRequest, withCRC bool) error {
	parts := make([]types.CompletedPart, len(req.Parts))
	for i, part := range req.Parts {
		parts[i] = types.CompletedPart{PartNumber: aws.Int32(int32(part.Number)), ETag: aws.String(`"` + part.ETag + `"`)}
		if withCRC {
			parts[i].ChecksumCRC32C = aws.String(s3core.EncodeCRC(part.CRC32C))
		}
	}
	_, err := c.api.CompleteMultipartUpload(ctx, &s3.CompleteMultipartUploadInput{
		Bucket:          c.bucket,
		Key:             &req.Upload.Key,
		UploadId:        &req.Upload.ID,
		MultipartUpload: &types.CompletedMultipartUpload{Parts: parts},
		IfNoneMatch:     ifNoneMatch(req.IfAbsent),
	})
	return err
}

func (c *client) AbortUpload(ctx context.Context, upload store.Upload) error {
	_, err := c.api.AbortMultipartUpload(ctx, &s3.AbortMultipartUploadInput{Bucket: c.bucket, Key: &upload.Key, UploadId: &upload.ID})
	return err
}

func (c *client) ListUploads(ctx context.Context, prefix string, marker store.Upload) ([]store.Upload, *store.Upload, error) {
	out, err := c.api.ListMultipartUploads(ctx, &s3.ListMultipartUploadsInput{
		Bucket:         c.bucket,
		Prefix:         &prefix,
		KeyMarker:      optional(marker.Key),
		UploadIdMarker: optional(marker.ID),
		MaxUploads:     aws.Int32(rules.PageSize),
		EncodingType:   types.EncodingTypeUrl,
	})
	if err != nil {
		return nil, nil, err
	}
	uploads := make([]store.Upload, len(out.Uploads))
	for i, upload := range out.Uploads {
		uploads[i] = store.Upload{Key: decode(upload.Key, out.EncodingType), ID: aws.ToString(upload.UploadId), Started: aws.ToTime(upload.Initiated)}
	}
	if !aws.ToBool(out.IsTruncated) {
		return uploads, nil, nil
	}
	return uploads, &store.Upload{Key: decode(out.NextKeyMarker, out.EncodingType), ID: aws.ToString(out.NextUploadIdMarker)}, nil
}
