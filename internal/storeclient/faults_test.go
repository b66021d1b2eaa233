package storeclient

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/storeclient/progress"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
)

func replaceBody(text string) fault {
	return fault{EditReply: func(reply *http.Response) {
		reply.Body = io.NopCloser(strings.NewReader(text))
		reply.Header.Del("Content-Length")
	}}
}

func TestEveryOperationOutlastsThrottlingAndResets(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		r.proxy.SetHook(func(req request) fault {
			switch req.Number {
			case 1:
				return testenv.SlowDown()
			case 2:
				return fault{Reset: true}
			}
			return fault{}
		})
		r.works("dir")
		_, err := r.check()
		require.NoError(t, err)
	})
}

func TestRetriesEnd(t *testing.T) {
	r := &rig{t: t, server: testenv.MinIO(t)}
	r.server.Setenv(t)
	r.proxy = testenv.NewProxy(t, r.server.Endpoint)
	r.options = Options{URL: "s3://" + r.server.Bucket, Endpoint: r.proxy.URL}
	r.reopen()
	r.proxy.SetHook(func(request) fault { return testenv.SlowDown() })
	require.ErrorIs(t, r.put("key", nil), store.ErrUnavailable)
	require.EqualValues(t, maxAttempts, r.proxy.Total().Requests)

	r.inject("Put", testenv.Deny())
	require.ErrorIs(t, r.put("key", nil), store.ErrDenied)
	require.EqualValues(t, 1, r.proxy.Total().Requests)
}

func TestGetContinuesFromTheLastGoodByte(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		data := random(1 << 20)
		require.NoError(t, r.put("key", data))
		// More breaks than one call has attempts.
		breaks := slices.Repeat([]fault{{Reset: true, After: 70_000}}, maxAttempts+1)
		for _, span := range [][2]int64{{0, 0}, {1000, 900_000}} {
			want := data[span[0]:]
			if span[1] > 0 {
				want = want[:span[1]]
			}
			r.inject("Get", breaks...)
			r.reads(want, "key", span[0], span[1])
			require.Equal(t, testenv.Count{Requests: maxAttempts + 2, BytesDown: int64(len(want))}, r.proxy.Count("Get"))
		}
	})
}

func TestGetNeverServesTheWrongRange(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		data := random(17 << 20)
		require.NoError(t, r.put("key", data))
		whole := fault{IgnoreRange: true}
		r.inject("Get", fault{Reset: true, After: 100}, whole)
		r.reads(data[5000:6000], "key", 5000, 1000)
		require.EqualValues(t, 2, r.proxy.Count("Get").Requests)
		r.inject("Get", whole)
		_, err := r.read("key", 5000, 17<<20)
		require.ErrorIs(t, err, store.ErrRange)

		// Too far in to be worth skipping to.
		r.inject("Get", whole)
		r.reads(data[len(data)-10:], "key", int64(len(data)-10), 0)
		require.EqualValues(t, 2, r.proxy.Count("Get").Requests)

		r.proxy.Reset()
		r.proxy.SetHook(func(req request) fault {
			if req.Number <= 2 {
				req.HTTP.Header.Set("Range", []string{"bytes=0-999", "bytes=5000-5001"}[req.Number-1])
			}
			return fault{Resign: true}
		})
		r.reads(data[5000:6000], "key", 5000, 1000)
	})
}

func TestGetDoesNotJoinTwoObjects(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.put("key", []byte("the first object")))
		r.inject("Get", fault{Reset: true, After: 9})
		body, err := r.Get(t.Context(), store.GetRequest{Key: "key"})
		require.NoError(t, err)
		defer body.Close()
		require.NoError(t, r.Delete(t.Context(), store.DeleteRequest{Key: "key"}))
		require.NoError(t, r.put("key", []byte("A SECOND, LONGER OBJECT")))
		got, err := io.ReadAll(body)
		require.ErrorContains(t, err, "replaced")
		require.Equal(t, "the first", string(got))
	})
}

func TestFailuresAreNeverAbsenceOrSuccess(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.put("key", []byte("data")))
		// A gateway's own 404, which names no error of S3's.
		r.inject("Get", fault{Status: 404})
		_, err := r.read("key", 0, 0)
		require.Error(t, err)
		require.NotErrorIs(t, err, store.ErrNotFound)
		r.inject("Delete", fault{Status: 404})
		require.Error(t, r.Delete(t.Context(), store.DeleteRequest{Key: "key"}))

		for _, text := range []string{"", "<html></html>", "<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>"} {
			r.inject("List", replaceBody(text))
			_, err = r.List(t.Context(), store.ListRequest{})
			require.Error(t, err, text)
		}
		r.inject("List", replaceBody("<ListBucketResult><Name>cut</Name>"))
		page, err := r.List(t.Context(), store.ListRequest{})
		require.NoError(t, err)
		require.Len(t, page.Objects, 1)

		// Deletes go one at a time, so none can fail unseen inside a bulk reply.
		r.inject("Delete", fault{Status: 200, Code: "AccessDenied"}, fault{Status: 200, Code: "InternalError"})
		require.ErrorIs(t, r.Delete(t.Context(), store.DeleteRequest{Key: "key"}), store.ErrDenied)
		require.NoError(t, r.Delete(t.Context(), store.DeleteRequest{Key: "key"}))
		require.Equal(t, r.proxy.Count("Delete"), r.proxy.Total())
		_, err = r.read("key", 0, 0)
		require.ErrorIs(t, err, store.ErrNotFound)
	})
}

func TestCompletionCountsOnlyWhenTheReplySaysSo(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		complete := r.sendParts("key", []byte("data"))
		r.inject("CompleteUpload", fault{Status: 200, Code: "InvalidPart"}, fault{Status: 200, Code: "InternalError"})
		require.ErrorIs(t, r.CompleteUpload(t.Context(), complete), store.ErrInvalidPart)
		require.NoError(t, r.CompleteUpload(t.Context(), complete))
		r.reads([]byte("data"), "key", 0, 0)

		for i, lost := range []fault{{DropReply: true}, replaceBody("    ")} {
			key := fmt.Sprint("lost", i)
			complete = r.sendParts(key, []byte("data"))
			r.inject("CompleteUpload", lost)
			err := r.CompleteUpload(t.Context(), complete)
			require.True(t, errors.Is(err, store.ErrExists) || errors.Is(err, store.ErrNoUpload), err)
			r.reads([]byte("data"), key, 0, 0)
		}
		r.inject("Put", fault{DropReply: true})
		require.ErrorIs(t, r.put("lost", []byte("data")), store.ErrExists)
	})
}

func TestStalledTransfersAreTriedAgain(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		// Larger than the sockets' buffers, and sent from a file.
		data := random(16 << 20)
		name := filepath.Join(t.TempDir(), "segment")
		require.NoError(t, os.WriteFile(name, data, 0o600))
		file, err := os.Open(name)
		require.NoError(t, err)
		defer file.Close()
		_, crc := bodyOf(data)

		// Only the first attempt has a short timeout, so a slow machine cannot fail the second.
		var stalled []string
		b := r.Bucket.(*wrapped)
		b.options.Observe = func(operation string, _ int64, _ time.Duration, err error) {
			if errors.Is(err, errStalled) && errors.Is(err, store.ErrUnavailable) {
				stalled, b.options.StallTimeout = append(stalled, operation), time.Minute
				r.proxy.SetHook(nil)
			}
		}
		stall := func(operation string, after int64) {
			b.options.StallTimeout = 300 * time.Millisecond
			r.inject(operation, fault{Stall: true, After: after})
		}
		stall("Put", 1000)
		require.NoError(t, r.Put(t.Context(), store.PutRequest{Key: "key", Body: io.NewSectionReader(file, 0, 16<<20), CRC32C: crc}))
		stall("Get", 1000)
		r.reads(data, "key", 0, 0)
		stall("List", 0)
		_, err = r.List(t.Context(), store.ListRequest{})
		require.NoError(t, err)
		require.Equal(t, []string{"put", "get", "list"}, stalled)
	})
}

func TestDriversReportProgress(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.put("first", []byte("write")))
		file, err := os.Create(filepath.Join(t.TempDir(), "segment"))
		require.NoError(t, err)
		defer file.Close()
		data := random(9 << 20)
		_, err = file.Write(data)
		require.NoError(t, err)
		inMemory, crc := bodyOf(data)
		for _, body := range []*io.SectionReader{inMemory, io.NewSectionReader(file, 0, 9<<20)} {
			var mu sync.Mutex
			reports := 0
			ctx := progress.With(t.Context(), func() { mu.Lock(); reports++; mu.Unlock() })
			require.NoError(t, r.Bucket.(*wrapped).driver.Put(ctx, store.PutRequest{Key: "key", Body: body, CRC32C: crc}))
			require.GreaterOrEqual(t, reports, 3)
		}
	})
}

func openDescriptors() int {
	dir, err := os.Open("/dev/fd")
	if err != nil {
		panic(err)
	}
	defer dir.Close()
	names, _ := dir.Readdirnames(-1)
	return len(names)
}

func TestAbandonedGetsReleaseTheirConnections(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		r.options.Endpoint = r.server.Endpoint
		r.reopen()
		require.NoError(t, r.put("key", random(1<<20)))
		before := openDescriptors()
		for i := range 20 {
			ctx, cancel := context.WithCancel(t.Context())
			defer cancel()
			body, err := r.Get(ctx, store.GetRequest{Key: "key"})
			require.NoError(t, err)
			if i%2 == 0 {
				cancel()
				_, err = io.ReadAll(body)
				require.ErrorIs(t, err, context.Canceled)
			}
			require.NoError(t, body.Close())
		}
		require.Eventually(t, func() bool { return openDescriptors() <= before }, 30*time.Second, 10*time.Millisecond)
	})
}

func TestCredentialsRefreshAndSurviveAFailingProvider(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		dir := t.TempDir()
		// Always about to expire. The third call fails, and prints a secret as it does.
		script := fmt.Sprintf(`echo >> %[1]s/calls
			if [ $(wc -l < %[1]s/calls) = 3 ]; then echo 'broken %[3]s'; exit; fi
			echo '{"Version": 1, "AccessKeyId": "%[2]s", "SecretAccessKey": "%[3]s", "Expiration": "%[4]s"}'`,
			dir, r.server.AccessKey, r.server.SecretKey, time.Now().Add(30*time.Second).Format(time.RFC3339))
		require.NoError(t, os.WriteFile(dir+"/provider", []byte(script), 0o600))
		require.NoError(t, os.WriteFile(dir+"/config", []byte("[default]\ncredential_process = sh "+dir+"/provider\n"), 0o600))
		t.Setenv("AWS_ACCESS_KEY_ID", "")
		t.Setenv("AWS_CONFIG_FILE", dir+"/config")
		var failures []string
		r.options.Observe = func(operation string, _ int64, _ time.Duration, err error) {
			if err != nil {
				failures = append(failures, operation)
				require.NotContains(t, err.Error(), r.server.SecretKey)
			}
		}
		r.reopen()
		r.works("dir")
		require.Equal(t, []string{"upload_part"}, failures)
	})
}

func TestRewrittenCredentialsFileIsPickedUp(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		file := filepath.Join(t.TempDir(), "credentials")
		write := func(accessKey string) {
			require.NoError(t, os.WriteFile(file, fmt.Appendf(nil,
				"[default]\naws_access_key_id = %s\naws_secret_access_key = %s\n", accessKey, r.server.SecretKey), 0o600))
		}
		write("REVOKEDKEY")
		t.Setenv("AWS_ACCESS_KEY_ID", "")
		t.Setenv("AWS_SHARED_CREDENTIALS_FILE", file)
		r.reopen()
		write(r.server.AccessKey)
		require.NoError(t, r.put("key", nil))
		require.EqualValues(t, 2, r.proxy.Count("Put").Requests)
	})
}
