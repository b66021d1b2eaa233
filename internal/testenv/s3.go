package testenv

import (
	"context"
	"crypto/rand"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/minio/minio-go/v7/pkg/credentials"
)

const defaultRegion = "us-east-1"

// S3 is a bucket on a real server. Endpoint is a URL.
type S3 struct {
	Endpoint, Bucket, AccessKey, SecretKey, Region string
}

// Env returns the variables that give a child process these credentials, and
// keep the AWS credential chain from looking anywhere else. Append them to the
// rest of its environment.
func (s S3) Env() []string {
	return []string{
		"AWS_ACCESS_KEY_ID=" + s.AccessKey,
		"AWS_SECRET_ACCESS_KEY=" + s.SecretKey,
		"AWS_REGION=" + s.Region,
		"AWS_EC2_METADATA_DISABLED=true",
		"AWS_CONFIG_FILE=" + os.DevNull,
		"AWS_SHARED_CREDENTIALS_FILE=" + os.DevNull,
		"AWS_SESSION_TOKEN=", "AWS_PROFILE=", "AWS_DEFAULT_PROFILE=", "AWS_DEFAULT_REGION=", "AWS_CA_BUNDLE=",
		"AWS_ENDPOINT_URL=", "AWS_ENDPOINT_URL_S3=", "AWS_WEB_IDENTITY_TOKEN_FILE=",
		"AWS_CONTAINER_CREDENTIALS_FULL_URI=", "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI=",
	}
}

// Setenv puts Env in this process's environment for the rest of the test,
// which cannot then be parallel.
func (s S3) Setenv(t testing.TB) {
	t.Helper()
	for _, variable := range s.Env() {
		name, value, _ := strings.Cut(variable, "=")
		t.Setenv(name, value)
	}
}

// Client returns a client for looking at the bucket without Tiercel's drivers.
func (s S3) Client(t testing.TB) *minio.Client {
	t.Helper()
	client, err := s.client()
	must(t, err)
	return client
}

func (s S3) client() (*minio.Client, error) {
	endpoint, err := url.Parse(s.Endpoint)
	if err != nil {
		return nil, err
	}
	return minio.New(endpoint.Host, &minio.Options{
		Creds:      credentials.NewStaticV4(s.AccessKey, s.SecretKey, ""),
		Secure:     endpoint.Scheme == "https",
		Region:     s.Region,
		MaxRetries: 1,
		// Without keep-alives, no idle connection is left to trip a check for leaked goroutines.
		Transport: &http.Transport{DisableKeepAlives: true, DisableCompression: true},
	})
}

// secrets maps access keys to secret keys, so that a Proxy can sign.
var secrets sync.Map

// withBucket makes a fresh bucket on the server, and removes it when the test ends.
func (s S3) withBucket(t testing.TB) S3 {
	t.Helper()
	s.Bucket = randomName()
	secrets.Store(s.AccessKey, s.SecretKey)
	client := s.Client(t)
	if err := client.MakeBucket(t.Context(), s.Bucket, minio.MakeBucketOptions{Region: s.Region}); err != nil {
		t.Fatalf("make a bucket at %s: %v", s.Endpoint, err)
	}
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		// The test may have stopped the server, or removed the bucket itself.
		_ = client.RemoveBucketWithOptions(ctx, s.Bucket, minio.RemoveBucketOptions{ForceDelete: true})
	})
	return s
}

// await polls until the server accepts these credentials. It gives up as soon as exited returns an error.
func (s S3) await(exited func() error) error {
	client, err := s.client()
	if err != nil {
		return err
	}
	for deadline := time.Now().Add(2 * time.Minute); time.Now().Before(deadline); time.Sleep(25 * time.Millisecond) {
		ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
		_, err = client.ListBuckets(ctx)
		cancel()
		if err == nil {
			return nil
		}
		if err := exited(); err != nil {
			return err
		}
	}
	return fmt.Errorf("%s did not come up: %w", s.Endpoint, err)
}

// newAccount draws random credentials, so that another test's server cannot be mistaken for this one.
func newAccount(port int, region string) S3 {
	return S3{
		Endpoint:  fmt.Sprintf("http://127.0.0.1:%d", port),
		AccessKey: rand.Text()[:20],
		SecretKey: rand.Text(),
		Region:    region,
	}
}

func randomName() string { return "tiercel-test-" + strings.ToLower(rand.Text()[:12]) }
