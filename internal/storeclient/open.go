// Package storeclient turns the store settings into a store.Bucket that is fit for
// production: it retries, notices stalls, and can be made read-only.
//
// It keeps nothing across a restart. Its buckets are safe for concurrent use;
// a reader from Get belongs to one goroutine, which must close it.
package storeclient

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"regexp"
	"strings"
	"time"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
	"github.com/tiercel/tiercel/store/minio"
	"github.com/tiercel/tiercel/store/s3"
)

// The settings that errors name.
const (
	settingURL          = "store.url"
	settingEndpoint     = "store.endpoint"
	settingRegion       = "store.region"
	settingDriver       = "store.driver"
	settingCAFile       = "store.ca.file"
	settingSSE          = "store.sse"
	settingKMSKeyID     = "store.sse.kms.key.id"
	settingStorageClass = "store.storage.class"
	settingReadOnly     = "store.read.only"
)

// Options are the store settings. Only URL is needed.
type Options struct {
	// URL is file://dir or s3://bucket/prefix. Nothing in it is unescaped.
	URL              string
	Endpoint, Region string
	// Driver is "aws", the default, or "minio".
	Driver string
	CAFile string
	// SSE is empty, "sse-s3" or "sse-kms".
	SSE, KMSKeyID string
	// StorageClass is only checked here. The writes that should have it name it in their requests.
	StorageClass string
	ReadOnly     bool
	// StallTimeout is how long an attempt may go without progress: 30 s if zero.
	StallTimeout time.Duration
	// Observe is called, concurrently, after each attempt. The operation is put,
	// get, list, delete, create_upload, upload_part, list_parts, complete_upload,
	// abort_upload or list_uploads. The bytes are those read, or written with
	// success. A get ends with its body, and took counts only waits for the store.
	Observe func(operation string, bytes int64, took time.Duration, err error)
}

// Open checks the options and returns their bucket, wrapped by Wrap. It sends
// no request.
func Open(ctx context.Context, options Options) (store.Bucket, error) {
	driver, err := openDriver(ctx, options)
	if err != nil {
		return nil, err
	}
	return Wrap(driver, options), nil
}

func openDriver(ctx context.Context, o Options) (store.Bucket, error) {
	openS3, ok := map[string]func(context.Context, store.S3Config) (store.Bucket, error){
		"": s3.Open, "aws": s3.Open, "minio": minio.Open,
	}[o.Driver]
	if !ok {
		return nil, fmt.Errorf("%s is %q: it must be aws or minio", settingDriver, o.Driver)
	}
	scheme, location, _ := strings.Cut(o.URL, "://")
	switch strings.ToLower(scheme) {
	case "file":
		return openDirectory(location, o)
	case "s3":
		config, err := s3Config(location, o)
		if err != nil {
			return nil, err
		}
		driver, err := openS3(ctx, config)
		if err != nil {
			return nil, fmt.Errorf("%s is %s: %w", settingURL, quote(o.URL), err)
		}
		return driver, nil
	case "http", "https":
		return nil, fmt.Errorf("%s is %s: it must be s3://bucket/prefix, with the server's address in %s",
			settingURL, quote(o.URL), settingEndpoint)
	}
	return nil, fmt.Errorf("%s is %s: it must be s3://bucket/prefix or file://directory", settingURL, quote(o.URL))
}

func openDirectory(dir string, o Options) (store.Bucket, error) {
	// Ignoring these would put data on the local disk, or leave it unencrypted,
	// when the operator meant otherwise.
	for _, setting := range [][2]string{
		{settingEndpoint, o.Endpoint}, {settingSSE, o.SSE}, {settingKMSKeyID, o.KMSKeyID}, {settingStorageClass, o.StorageClass},
	} {
		if setting[1] != "" {
			return nil, fmt.Errorf("%s is set, but %s is the directory %q: set it to s3://bucket/prefix", setting[0], settingURL, dir)
		}
	}
	if o.ReadOnly {
		if _, err := os.Stat(dir); err != nil {
			return nil, fmt.Errorf("%s names no directory, and with %s none is created: %w", settingURL, settingReadOnly, err)
		}
	}
	driver, err := fs.Open(dir)
	if err != nil {
		return nil, fmt.Errorf("%s is %q: %w", settingURL, o.URL, err)
	}
	return driver, nil
}

var plainName = regexp.MustCompile(`^[A-Za-z0-9_-]*$`)

func s3Config(location string, o Options) (store.S3Config, error) {
	name, prefix, _ := strings.Cut(location, "/")
	sse, knownSSE := map[string]string{"": "", "sse-s3": "AES256", "sse-kms": "aws:kms"}[o.SSE]
	var err error
	switch {
	case holdsPassword.MatchString(o.URL) || strings.Contains(name, "@") || strings.Contains(location, "?"):
		err = fmt.Errorf("%s takes only s3://bucket/prefix: credentials come from the AWS chain, such as AWS_ACCESS_KEY_ID", settingURL)
	case strings.Contains(name, ":"):
		err = fmt.Errorf("%s is %s: it starts with the bucket's name, and the server's address goes in %s", settingURL, quote(o.URL), settingEndpoint)
	case !plainName.MatchString(o.Region):
		err = fmt.Errorf("%s is %q: it should look like eu-west-1", settingRegion, o.Region)
	case !knownSSE:
		err = fmt.Errorf("%s is %q: it must be sse-s3 or sse-kms", settingSSE, o.SSE)
	case o.KMSKeyID != "" && o.SSE != "sse-kms":
		err = fmt.Errorf("%s needs %s=sse-kms", settingKMSKeyID, settingSSE)
	case !plainName.MatchString(o.StorageClass):
		err = fmt.Errorf("%s is %q: it should look like STANDARD_IA", settingStorageClass, o.StorageClass)
	case strings.EqualFold(o.StorageClass, "GLACIER") || strings.EqualFold(o.StorageClass, "DEEP_ARCHIVE"):
		err = fmt.Errorf("%s is %s, whose objects cannot be read until they are restored: use GLACIER_IR", settingStorageClass, o.StorageClass)
	default:
		err = checkEndpoint(o.Endpoint)
	}
	if err == nil && o.CAFile != "" {
		if _, err = os.Stat(o.CAFile); err != nil {
			err = fmt.Errorf("%s: %w", settingCAFile, err)
		}
	}
	return store.S3Config{
		Bucket: name, Prefix: prefix, Endpoint: o.Endpoint, Region: o.Region, CAFile: o.CAFile,
		ServerSideEncryption: sse, KMSKeyID: o.KMSKeyID,
	}, err
}

func checkEndpoint(endpoint string) error {
	if endpoint == "" {
		return nil
	}
	u, err := url.Parse(endpoint)
	switch {
	case strings.Contains(endpoint, "@"):
		err = errors.New("credentials come from the AWS chain, such as AWS_ACCESS_KEY_ID")
	case err != nil || (u.Scheme != "http" && u.Scheme != "https") || u.Hostname() == "":
		err = errors.New("it must be http://host[:port] or https://host[:port]")
	case strings.Trim(u.Path, "/") != "" || u.RawQuery != "" || u.Fragment != "":
		err = fmt.Errorf("it takes no path, and the bucket goes in %s", settingURL)
	default:
		return nil
	}
	return fmt.Errorf("%s is %s: %w", settingEndpoint, quote(endpoint), err)
}

var (
	holdsPassword = regexp.MustCompile(`://[^/]*:.*@`)
	userInfo      = regexp.MustCompile(`(?s)^([a-zA-Z0-9]+://)?.*@`)
)

// quote leaves out the parts of a URL in which people put secrets.
func quote(address string) string {
	address, _, _ = strings.Cut(userInfo.ReplaceAllString(address, "${1}...@"), "?")
	return fmt.Sprintf("%q", address)
}
