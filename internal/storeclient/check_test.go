package storeclient

import (
	"context"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"math"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
)

func (r *rig) checksClean() {
	r.t.Helper()
	report, err := r.check()
	require.NoError(r.t, err)
	require.True(r.t, report.ConditionalWrites)
	page, err := r.List(r.t.Context(), store.ListRequest{Shallow: true})
	require.NoError(r.t, err)
	require.Zero(r.t, page)
	uploads, err := r.ListUploads(r.t.Context(), store.ListUploadsRequest{})
	require.NoError(r.t, err)
	require.Empty(r.t, uploads)
}

// The proxy names each request after the method of store.Bucket that sends it.
func TestCheckTriesEveryMethodAndNamesItsPermission(t *testing.T) {
	actions := map[string]string{
		"Put": "s3:PutObject", "Get": "s3:GetObject", "List": "s3:ListBucket", "Delete": "s3:DeleteObject",
		"CreateUpload": "s3:PutObject", "UploadPart": "s3:PutObject", "CompleteUpload": "s3:PutObject",
		"ListParts": "s3:ListMultipartUploadParts", "AbortUpload": "s3:AbortMultipartUpload",
		"ListUploads": "s3:ListBucketMultipartUploads",
	}
	onEachDriver(t, func(t *testing.T, r *rig) {
		for method := range reflect.TypeFor[store.Bucket]().Methods() {
			r.proxy.SetHook(func(req request) fault {
				if req.Operation == method.Name {
					return fault{Status: 403, Code: "AccessDenied", Message: "not with " + r.server.SecretKey}
				}
				return fault{}
			})
			for range 3 {
				_, err := r.check()
				require.ErrorContains(t, err, "lack "+actions[method.Name]+" on", "the check must try %s", method.Name)
				require.NotContains(t, err.Error(), r.server.SecretKey)
			}
			r.proxy.SetHook(nil)
			page, err := r.List(t.Context(), store.ListRequest{})
			require.NoError(t, err)
			uploads, err := r.ListUploads(t.Context(), store.ListUploadsRequest{})
			require.NoError(t, err)
			require.LessOrEqual(t, len(page.Objects)+len(uploads), 3, "repeated failures pile nothing up")
			r.checksClean()
		}
	})
}

func TestCheckCostsWhatTheManualSays(t *testing.T) {
	manual, err := os.ReadFile(filepath.Join(testenv.ModuleDir(), "docs", "stores.md"))
	require.NoError(t, err)
	onEachDriver(t, func(t *testing.T, r *rig) {
		// On MinIO, listing all uploads under a prefix takes a second request.
		const forMinIO = 1
		for _, objects := range []int{3, 30} {
			for i := range objects {
				require.NoError(t, r.put(fmt.Sprint("topic/", objects, "/", i), nil))
			}
			// MinIO may close a connection after a write that it refuses, and then a request is sent twice.
			requests := int64(math.MaxInt64)
			for range 4 {
				r.proxy.Reset()
				_, err := r.check()
				require.NoError(t, err)
				requests = min(requests, r.proxy.Total().Requests-forMinIO)
			}
			require.Contains(t, string(manual), fmt.Sprintf("The check makes %d requests", requests))

			r.proxy.Reset()
			_, err := Check(t.Context(), r.Bucket, Options{ReadOnly: true})
			require.NoError(t, err)
			requests = r.proxy.Total().Requests
			require.Equal(t, requests, r.proxy.Count("List").Requests+r.proxy.Count("Get").Requests)
			require.Contains(t, string(manual), fmt.Sprintf("only lists and reads, in %d requests", requests))
		}
	})
}

// editListing answers listings with what edit makes of the request or of the true reply.
type editListing struct {
	store.Bucket
	edit func(store.ListRequest) (store.Listing, error)
}

func (b editListing) List(_ context.Context, req store.ListRequest) (store.Listing, error) {
	return b.edit(req)
}

func TestCheckNamesWhatListingsLack(t *testing.T) {
	r := onFiles(t, Options{})
	for _, key := range []string{"a/b/1", "a-b/1", "c/1"} {
		require.NoError(t, r.put(key, nil))
	}
	list := func(req store.ListRequest) (store.Listing, error) { return r.List(t.Context(), req) }
	// sorted lists in another order, with the number of keys already returned as its token.
	sorted := func(order func(a, b string) int) func(store.ListRequest) (store.Listing, error) {
		return func(req store.ListRequest) (store.Listing, error) {
			page, err := list(store.ListRequest{Prefix: req.Prefix, Shallow: req.Shallow})
			slices.SortFunc(page.Objects, func(a, b store.Object) int { return order(a.Key, b.Key) })
			done, _ := strconv.Atoi(req.Token)
			if page.Objects = page.Objects[done:]; req.Limit > 0 && len(page.Objects) > req.Limit {
				page.Objects, page.Next = page.Objects[:req.Limit], strconv.Itoa(done+req.Limit)
			}
			return page, err
		}
	}
	check := func(readOnly bool, edit func(store.ListRequest) (store.Listing, error)) error {
		_, err := Check(t.Context(), editListing{r.Bucket, edit}, Options{ReadOnly: readOnly})
		return err
	}
	for _, readOnly := range []bool{false, true} {
		backwards := sorted(func(a, b string) int { return strings.Compare(b, a) })
		require.ErrorContains(t, check(readOnly, backwards), "list keys in order, page by page (an S3 Express")
		require.NoError(t, check(readOnly, sorted(func(a, b string) int {
			return slices.Compare(strings.Split(a, "/"), strings.Split(b, "/"))
		})), "SeaweedFS's order")
		require.ErrorContains(t, check(readOnly, func(req store.ListRequest) (store.Listing, error) {
			req.Shallow = false
			return list(req)
		}), "ignores the delimiter")
	}
	stale := func(store.ListRequest) (store.Listing, error) { return store.Listing{}, nil }
	require.ErrorContains(t, check(false, stale), "list an object as soon as it is written")
}

func TestCheckNamesTheRulesOfOtherBuckets(t *testing.T) {
	onEachDriver(t, func(_ *testing.T, r *rig) {
		// In a directory bucket, the prefix of a listing of uploads must end in a slash.
		r.proxy.SetHook(func(req request) fault {
			if req.Operation == "ListUploads" && !strings.HasSuffix(req.HTTP.URL.Query().Get("prefix"), "/") {
				return fault{Status: 400, Code: "InvalidRequest"}
			}
			return fault{}
		})
		r.advises("list the uploads of one key (an S3 Express directory bucket cannot", func(*Options) {})

		// S3 hides that a key is missing from a caller whose s3:ListBucket does not apply.
		r.inject("Get", testenv.Deny())
		r.advises("an unconditional s3:ListBucket", func(o *Options) { o.ReadOnly = true })

		r.inject("CompleteUpload", fault{}, fault{Status: 400, Code: "InvalidPart"})
		r.advises("must be able to complete an upload", func(*Options) {})
		r.checksClean()

		r.inject("CompleteUpload", fault{Status: 409, Code: "ConditionalRequestConflict"})
		_, err := r.check()
		require.ErrorIs(r.t, err, store.ErrUnavailable, "a conflict does not show that conditions are ignored")
		r.checksClean()
	})
}

func TestCheckLeavesNothingBehind(t *testing.T) {
	onFiles(t, Options{}).checksClean()
	onEachDriver(t, func(_ *testing.T, r *rig) { r.checksClean() })
}

// unretried spares a test the back-off before an error that it expects.
type unretried struct{ store.Bucket }

func (u unretried) List(ctx context.Context, req store.ListRequest) (store.Listing, error) {
	return u.Bucket.(*wrapped).driver.List(ctx, req)
}

// advises checks with the options changed, and then changes them back.
func (r *rig) advises(want string, change func(*Options)) {
	r.t.Helper()
	defer func(o Options) { r.options = o }(r.options)
	change(&r.options)
	r.reopen()
	_, err := Check(r.t.Context(), unretried{r.Bucket}, r.options)
	require.ErrorContains(r.t, err, want)
	require.NotErrorIs(r.t, err, store.ErrUnavailable)
	require.NotContains(r.t, err.Error(), r.server.SecretKey)
	require.NotContains(r.t, err.Error(), "\x1b")
	r.t.Log(err)
}

func TestCheckNamesWhatIsWrong(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		same := func(*Options) {}
		r.advises("the bucket of store.url", func(o *Options) { o.URL = "s3://no-such-bucket/x" })
		r.advises("try http://", func(o *Options) { o.Endpoint = strings.Replace(o.Endpoint, "http", "https", 1) })
		r.advises(settingStorageClass, func(o *Options) { o.StorageClass = "CHEAP" })
		for _, status := range []int{200, 302, 403, 404} {
			site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				w.WriteHeader(status)
				fmt.Fprint(w, "<html>\x1b[31mWelcome</html>")
			}))
			defer site.Close()
			r.advises("is not an S3 API", func(o *Options) { o.Endpoint = site.URL })
		}

		t.Setenv("AWS_SECRET_ACCESS_KEY", r.server.SecretKey+"x")
		r.advises("the secret key is wrong", same)
		t.Setenv("AWS_ACCESS_KEY_ID", "UNKNOWNKEY")
		r.advises("does not know the access key", same)
	})
}

func TestCustomCA(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		front := httptest.NewUnstartedServer(r.proxy)
		front.Config.ErrorLog = log.New(io.Discard, "", 0)
		front.StartTLS()
		defer front.Close()
		r.advises(settingCAFile, func(o *Options) { o.Endpoint = front.URL })
		r.advises("try https://", func(o *Options) { o.Endpoint = strings.Replace(front.URL, "https", "http", 1) })

		r.options.Endpoint, r.options.CAFile = front.URL, filepath.Join(t.TempDir(), "ca.pem")
		require.NoError(t, os.WriteFile(r.options.CAFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: front.Certificate().Raw}), 0o600))
		r.reopen()
		r.checksClean()
		r.works("dir")
	})
}

type failing struct {
	store.Bucket
	err error
}

func (f failing) List(context.Context, store.ListRequest) (store.Listing, error) {
	return store.Listing{}, fmt.Errorf("%w: %w", store.ErrUnavailable, f.err)
}

func TestUnknownHostIsAMistakeAndAFailingResolverIsNot(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		_, err := Check(t.Context(), Wrap(failing{err: &net.DNSError{IsNotFound: true}}, Options{}), Options{Endpoint: "http://minio"})
		require.ErrorContains(t, err, `store.endpoint "http://minio" names an unknown host`)
		require.NotErrorIs(t, err, store.ErrUnavailable)
		_, err = Check(t.Context(), Wrap(failing{err: &net.DNSError{IsTimeout: true}}, Options{}), Options{})
		require.ErrorIs(t, err, store.ErrUnavailable)
	})
}

func TestStoreThatIsDownIsUnavailableUntilItIsBack(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		r.proxy.SetHook(func(request) fault { return fault{Reset: true} })
		_, err := Check(t.Context(), unretried{r.Bucket}, r.options)
		require.ErrorIs(t, err, store.ErrUnavailable)
		r.proxy.SetHook(nil)
		r.checksClean()
	})
}

func TestOpenNamesTheBadSetting(t *testing.T) {
	testenv.S3{AccessKey: "key", SecretKey: "secret", Region: "us-east-1"}.Setenv(t)
	const url, endpoint = "s3://bucket/prefix", "http://127.0.0.1:1"
	dir := t.TempDir()
	for _, c := range []struct {
		options Options
		want    string
	}{
		{Options{}, settingURL},
		{Options{URL: dir}, "file://directory"},
		{Options{URL: "file://"}, settingURL},
		{Options{URL: "file://" + os.DevNull}, "not a directory"},
		{Options{URL: "file://" + dir, Endpoint: endpoint}, settingEndpoint},
		{Options{URL: "file://" + dir, SSE: "sse-s3"}, settingSSE},
		{Options{URL: "http://me:hunter2@127.0.0.1/bucket"}, settingEndpoint},
		{Options{URL: "s3://127.0.0.1:9000/bucket"}, settingEndpoint},
		{Options{URL: "s3://me:hunter2/x@bucket"}, "AWS_ACCESS_KEY_ID"},
		{Options{URL: url + "?secret=hunter2"}, "AWS_ACCESS_KEY_ID"},
		{Options{URL: "s3://"}, "bucket name"},
		{Options{URL: "s3://bucket/a/../b"}, settingURL},
		{Options{URL: url, Driver: "gcs"}, settingDriver},
		{Options{URL: url, Endpoint: "localhost:9000"}, "http://host"},
		{Options{URL: url, Endpoint: "http://me:hunter2@127.0.0.1"}, settingEndpoint},
		{Options{URL: url, Endpoint: endpoint + "/bucket"}, "takes no path"},
		{Options{URL: url, Region: "eu west"}, settingRegion},
		{Options{URL: url, Region: "my_site"}, "use the minio driver"},
		{Options{URL: url, SSE: "yes"}, settingSSE},
		{Options{URL: url, KMSKeyID: "key"}, "store.sse=sse-kms"},
		{Options{URL: url, StorageClass: "DEEP_ARCHIVE"}, "cannot be read"},
		{Options{URL: url, CAFile: dir + "/missing"}, settingCAFile},
		{Options{URL: url, CAFile: os.DevNull}, "no PEM certificate"},
	} {
		_, err := Open(t.Context(), c.options)
		require.ErrorContains(t, err, c.want, c.options)
		require.NotContains(t, err.Error(), "hunter2")
	}
}

func TestSlashesAroundThePrefixAndEndpointDoNotMatter(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.put("key", []byte("data")))
		r.options.URL += "/"
		r.options.Endpoint += "/"
		r.reopen()
		r.reads([]byte("data"), "key", 0, 0)
		r.options.URL = "s3://" + r.server.Bucket
		r.reopen()
		r.reads([]byte("data"), r.options.Driver+"/key", 0, 0)
	})
}

func TestCheckPassesOnSeaweedFS(t *testing.T) {
	if os.Getenv("TIERCEL_TEST_SEAWEEDFS") != "1" {
		t.Skip("set TIERCEL_TEST_SEAWEEDFS=1 to run the check on SeaweedFS")
	}
	onServer(t, testenv.SeaweedFS(t).S3, func(t *testing.T, r *rig) {
		for _, key := range []string{"a/b/1", "a-b/1", "c/1"} {
			require.NoError(t, r.put(key, []byte("data")))
			for _, readOnly := range []bool{false, true} {
				_, err := Check(t.Context(), r.Bucket, Options{ReadOnly: readOnly})
				require.NoError(t, err)
			}
		}
	})
}
