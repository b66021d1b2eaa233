// Package minio is a [store.Bucket] on S3 or a compatible store, through
// MinIO's Go client. Its guarantees are those of package store.
package minio

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/url"
	"strings"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/minio/minio-go/v7/pkg/encrypt"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/s3core"
)

const crcHeader = "X-Amz-Checksum-Crc32c"

// Open checks config and returns its bucket, without sending a request. The
// bucket is also an io.Closer, which drops idle connections.
func Open(ctx context.Context, config store.S3Config) (store.Bucket, error) {
	session, err := s3core.NewSession(ctx, config)
	if err != nil {
		return nil, err
	}
	if session.FIPS || session.DualStack {
		return nil, errors.New("the minio driver cannot honour AWS_USE_FIPS_ENDPOINT or AWS_USE_DUALSTACK_ENDPOINT, " +
			"nor the profile's use_fips_endpoint or use_dualstack_endpoint: use the aws driver, or name that endpoint")
	}
	config = session.Config
	c := &client{
		session: session,
		bucket:  config.Bucket,
		host:    "s3." + config.Region + ".amazonaws.com",
		options: minio.Options{Secure: true, Region: config.Region, MaxRetries: 1},
	}
	if config.Endpoint != "" {
		endpoint, err := url.Parse(config.Endpoint)
		if err != nil {
			return nil, err
		}
		c.host, c.options.Secure, c.options.BucketLookup = endpoint.Host, endpoint.Scheme == "https", minio.BucketLookupPath
	} else if strings.HasPrefix(config.Region, "cn-") {
		c.host += ".cn"
	}
	if _, err := minio.New(c.host, &minio.Options{Secure: c.options.Secure}); err != nil {
		return nil, err
	}
	switch config.ServerSideEncryption {
	case "AES256":
		c.encryption = encrypt.NewSSE()
	case "aws:kms":
		if c.encryption, err = encrypt.NewSSEKMS(config.KMSKeyID, nil); err != nil {
			return nil, err
		}
	}
	return session.Bucket(c), nil
}

type client struct {
	session      *s3core.Session
	bucket, host string
	options      minio.Options
	encryption   encrypt.ServerSide
}

// core returns a client for one call. That costs microseconds, and is the only
// way to give a context to a paged listing.
func (c *client) core(ctx context.Context) (*minio.Core, error) {
	keys := s3core.Credentials(ctx)
	options := c.options
	options.Creds = credentials.NewStaticV4(keys.AccessKeyID, keys.SecretAccessKey, keys.SessionToken)
	options.Transport = transport{ctx, c.session}
	core, err := minio.NewCore(c.host, &options)
	if err == nil {
		// Gateway endpoints in a VPC may serve only the plain names.
		core.SetS3EnableDualstack(false)
	}
	return core, err
}

type transport struct {
	ctx     context.Context
	session *s3core.Session
}

func (t transport) RoundTrip(req *http.Request) (*http.Response, error) {
	return t.session.RoundTrip(req.WithContext(t.ctx))
}

// newObject returns the options of a request that starts an object. The library
// sends UserMetadata with S3's own names as plain headers.
func (c *client) newObject(class string) minio.PutObjectOptions {
	return minio.PutObjectOptions{
		ServerSideEncryption: c.encryption,
		StorageClass:         class,
		UserMetadata:         map[string]string{},
		DisableContentSha256: true,
	}
}

func (c *client) Put(ctx context.Context, key, class string, body s3core.Payload, ifAbsent bool) error {
	core, err := c.core(ctx)
	if err != nil {
		return err
	}
	options := c.newObject(class)
	if body.CRC32C != "" {
		options.UserMetadata[crcHeader] = body.CRC32C
	}
	if ifAbsent {
		options.SetMatchETagExcept("*")
	}
	_, err = core.PutObject(ctx, c.bucket, key, body.Reader, body.Size, body.MD5, "", options)
	return err
}

func (c *client) Get(ctx context.Context, key, byteRange string) (io.ReadCloser, error) {
	core, err := c.core(ctx)
	if err != nil {
		return nil, err
	}
	var options minio.GetObjectOptions
	if byteRange != "" {
		options.Set("Range", byteRange)
	}
	body, _, _, err := core.GetObject(ctx, c.bucket, key, options)
	return body, err
}

func (c *client) List(ctx context.Context, prefix, delimiter, token string, limit int) (store.Listing, bool, error) {
	core, err := c.core(ctx)
	if err != nil {
		return store.Listing{}, false, err
	}
	out, err := core.ListObjectsV2(c.bucket, prefix, "", token, delimiter, limit)
	if err != nil {
		return store.Listing{}, false, err
	}
	page := store.Listing{Next: out.NextContinuationToken}
	for _, object := range out.Contents {
		page.Objects = append(page.Objects, store.Object{Key: object.Key, Size: object.Size, Modified: object.LastModified})
	}
	for _, deeper := range out.CommonPrefixes {
		page.Prefixes = append(page.Prefixes, deeper.Prefix)
	}
	return page, out.IsTruncated, nil
}

func (c *client) Delete(ctx context.Context, key string) error {
	core, err := c.core(ctx)
	if err != nil {
		return err
	}
	return core.RemoveObject(ctx, c.bucket, key, minio.RemoveObjectOptions{})
}
