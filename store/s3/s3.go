// Package s3 is a [store.Bucket] on S3 or a compatible store, through the AWS
// SDK for Go. Its guarantees are those of package store.
package s3

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
	v4 "github.com/aws/aws-sdk-go-v2/aws/signer/v4"
	"github.com/aws/aws-sdk-go-v2/service/s3"
	"github.com/aws/aws-sdk-go-v2/service/s3/types"
	"github.com/aws/smithy-go/middleware"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/s3core"
)

// Open checks config and returns its bucket, without sending a request. The
// bucket is also an io.Closer, which drops idle connections.
func Open(ctx context.Context, config store.S3Config) (store.Bucket, error) {
	session, err := s3core.NewSession(ctx, config)
	if err != nil {
		return nil, err
	}
	if region := session.Config.Region; strings.Contains(region, "_") {
		return nil, fmt.Errorf("the AWS SDK refuses the underscore in region %q: use the minio driver", region)
	}
	return newBucket(session, session), nil
}

func newBucket(session *s3core.Session, transport http.RoundTripper) store.Bucket {
	config := session.Config
	var variant s3.EndpointResolverOptions
	if session.FIPS {
		variant.UseFIPSEndpoint = aws.FIPSEndpointStateEnabled
	}
	if session.DualStack {
		variant.UseDualStackEndpoint = aws.DualStackEndpointStateEnabled
	}
	api := s3.New(s3.Options{
		Region:          config.Region,
		BaseEndpoint:    optional(config.Endpoint),
		UsePathStyle:    config.Endpoint != "",
		EndpointOptions: variant,
		HTTPClient:      httpClient{transport},
		Retryer:         aws.NopRetryer{},
		Credentials: aws.CredentialsProviderFunc(func(ctx context.Context) (aws.Credentials, error) {
			return s3core.Credentials(ctx), nil
		}),
		// The caller has computed the checksums, and they go in headers.
		RequestChecksumCalculation: aws.RequestChecksumCalculationWhenRequired,
		ResponseChecksumValidation: aws.ResponseChecksumValidationWhenRequired,
		// "Expect: 100-continue" would add a round trip to each part.
		ContinueHeaderThresholdBytes: -1,
		DisableS3ExpressSessionAuth:  aws.Bool(true),
		APIOptions:                   []func(*middleware.Stack) error{leaveAcceptEncodingUnsigned},
	})
	return session.Bucket(&client{api: api, config: config, bucket: &config.Bucket})
}

type httpClient struct{ http.RoundTripper }

func (c httpClient) Do(req *http.Request) (*http.Response, error) { return c.RoundTrip(req) }

// A proxy that rewrote a signed Accept-Encoding would break the signature.
func leaveAcceptEncodingUnsigned(stack *middleware.Stack) error {
	_, _ = stack.Finalize.Remove("DisableAcceptEncodingGzip")
	return nil
}

// The body's checksum is signed, so hashing the body again would add nothing.
var unsignedPayload = s3.WithAPIOptions(v4.SwapComputePayloadSHA256ForUnsignedPayloadMiddleware)

type client struct {
	api    *s3.Client
	config store.S3Config
	bucket *string
}

func (c *client) Put(ctx context.Context, key, class string, body s3core.Payload, ifAbsent bool) error {
	_, err := c.api.PutObject(ctx, &s3.PutObjectInput{
		Bucket:               c.bucket,
		Key:                  &key,
		Body:                 body.Reader,
		ContentLength:        &body.Size,
		ChecksumCRC32C:       optional(body.CRC32C),
		ContentMD5:           optional(body.MD5),
		IfNoneMatch:          ifNoneMatch(ifAbsent),
		ServerSideEncryption: types.ServerSideEncryption(c.config.ServerSideEncryption),
		SSEKMSKeyId:          optional(c.config.KMSKeyID),
		StorageClass:         types.StorageClass(class),
	}, unsignedPayload)
	return err
}

func (c *client) Get(ctx context.Context, key, byteRange string) (io.ReadCloser, error) {
	out, err := c.api.GetObject(ctx, &s3.GetObjectInput{Bucket: c.bucket, Key: &key, Range: optional(byteRange)})
	if err != nil {
		return nil, err
	}
	return out.Body, nil
}

func (c *client) List(ctx context.Context, prefix, delimiter, token string, limit int) (store.Listing, bool, error) {
	out, err := c.api.ListObjectsV2(ctx, &s3.ListObjectsV2Input{
		Bucket:            c.bucket,
		Prefix:            &prefix,
		Delimiter:         optional(delimiter),
		ContinuationToken: optional(token),
		MaxKeys:           aws.Int32(int32(limit)),
		EncodingType:      types.EncodingTypeUrl,
	})
	if err != nil {
		return store.Listing{}, false, err
	}
	page := store.Listing{Next: aws.ToString(out.NextContinuationToken)}
	for _, object := range out.Contents {
		page.Objects = append(page.Objects, store.Object{
			Key:      decode(object.Key, out.EncodingType),
			Size:     aws.ToInt64(object.Size),
			Modified: aws.ToTime(object.LastModified),
		})
	}
	for _, deeper := range out.CommonPrefixes {
		page.Prefixes = append(page.Prefixes, decode(deeper.Prefix, out.EncodingType))
	}
	return page, aws.ToBool(out.IsTruncated), nil
}

func (c *client) Delete(ctx context.Context, key string) error {
	_, err := c.api.DeleteObject(ctx, &s3.DeleteObjectInput{Bucket: c.bucket, Key: &key})
	return err
}

func decode(key *string, encoding types.EncodingType) string {
	if encoding == types.EncodingTypeUrl {
		if decoded, err := url.QueryUnescape(aws.ToString(key)); err == nil {
			return decoded
		}
	}
	return aws.ToString(key)
}

func optional(value string) *string {
	if value == "" {
		return nil
	}
	return &value
}

func ifNoneMatch(ifAbsent bool) *string {
	if ifAbsent {
		return aws.String("*")
	}
	return nil
}
