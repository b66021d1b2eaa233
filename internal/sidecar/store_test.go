package sidecar

import (
	"io"
	"maps"
	"net/http"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// behindProxy returns a proxy to a fresh bucket on MinIO, and the settings that make it a sidecar's store.
func behindProxy(t *testing.T) (*testenv.Proxy, []string) {
	server := testenv.MinIO(t)
	server.Setenv(t)
	proxy := testenv.NewProxy(t, server.Endpoint)
	return proxy, []string{"store.url=s3://" + server.Bucket + "/cluster", "store.endpoint=" + proxy.URL}
}

// newS3Rig leaves out the rig's final check, which can read only a file store.
func newS3Rig(t *testing.T, settings ...string) *rig {
	r := newRig(t, settings...)
	r.damaged = true
	return r
}

// metricsPage returns a page of the sidecar's HTTP server, which must answer 200.
func (r *rig) metricsPage(t require.TestingT, page string) string {
	r.log.Lock()
	addresses := regexp.MustCompile(`"serving metrics" address=(\S+)`).FindAllStringSubmatch(r.log.String(), -1)
	r.log.Unlock()
	url := "http://" + addresses[len(addresses)-1][1] + page
	request, err := http.NewRequestWithContext(r.ctx, http.MethodGet, url, nil)
	require.NoError(t, err)
	request.Close = true
	reply, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, reply.StatusCode)
	return string(text)
}

func (r *rig) storeStatus(t require.TestingT) *pb.StoreStatus {
	reply, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
	require.NoError(t, err)
	return reply.Store
}

func TestOptionalStoreCheckKeepsTheSidecarUpUntilTheStoreWorks(t *testing.T) {
	for _, refusal := range []testenv.Fault{
		{Status: http.StatusBadRequest, Code: "ExpiredToken"},
		{Status: http.StatusNotFound, Code: "NoSuchBucket"},
		testenv.Deny(),
	} {
		t.Run(refusal.Code, func(t *testing.T) {
			proxy, settings := behindProxy(t)
			r := newS3Rig(t, append(settings, "metrics.listen=127.0.0.1:0")...)
			r.produce("t", hundred(0))
			r.stop()

			proxy.SetHook(func(testenv.Request) testenv.Fault { return refusal })
			strict := config.Sources{Set: append(settings, "listen=127.0.0.1:0", "data.dir="+t.TempDir())}
			require.ErrorContains(t, Run(r.ctx, Options{Settings: strict, Log: io.Discard}), refusal.Code)

			r.start("store.check.required=false")
			r.metricsPage(t, "/readyz")
			require.Contains(t, r.metricsPage(t, "/metrics"), "\ntiercel_store_available 0\n")
			require.False(t, r.storeStatus(t).Available)
			require.Contains(t, r.storeStatus(t).Error, refusal.Code)
			r.requireRecords("t", 0, 0, 100)

			proxy.SetHook(nil)
			r.eventually(func(t *assert.CollectT) {
				assert.Contains(t, r.metricsPage(t, "/metrics"), "\ntiercel_store_available 1\n")
			})
			r.fill("t", 1, 2)
			r.awaitTiered("t", 1)
			r.stop()
			require.Regexp(t, `(?s)failed its check[^\n]*`+refusal.Code+`.*passed its check`, r.log.String())
		})
	}
}

// onEach has the proxy answer every request of an operation with a fault.
func onEach(proxy *testenv.Proxy, operation string, fault testenv.Fault) {
	proxy.Reset()
	proxy.SetHook(func(req testenv.Request) testenv.Fault {
		if req.Operation == operation {
			return fault
		}
		return testenv.Fault{}
	})
}

func TestARefusedCompletionLeadsToANewUploadAndThenToAnError(t *testing.T) {
	for _, refusal := range []testenv.Fault{
		{Status: http.StatusConflict, Code: "ConditionalRequestConflict"},
		{Status: http.StatusBadRequest, Code: "InvalidPart"},
	} {
		t.Run(refusal.Code, func(t *testing.T) {
			proxy, settings := behindProxy(t)
			r := newS3Rig(t, settings...)
			requests := func() []int64 {
				count := func(operation string) int64 { return proxy.Count(operation).Requests }
				return []int64{count("CreateUpload"), count("CompleteUpload"), count("AbortUpload")}
			}
			proxy.Reset()
			proxy.SetHook(func(req testenv.Request) testenv.Fault {
				if req.Operation == "CompleteUpload" && req.Number == 1 {
					return refusal
				}
				return testenv.Fault{}
			})
			r.requireContent(r.copy(r.writeLog("t", 0, twoParts)), twoParts)
			require.Equal(t, []int64{2, 2, 1}, requests())

			onEach(proxy, "CompleteUpload", refusal)
			_, err := r.tryCopy(r.ctx, r.requestFor(twoParts))
			requireCode(t, codes.FailedPrecondition, err, "refused to complete 3 uploads", refusal.Code)
			require.Equal(t, []int64{3, 3, 3}, requests())
			require.Contains(t, r.status(t, "t").LastError, refusal.Code)
		})
	}
}

func TestOnlyDataAndIndexesGetTheStorageClass(t *testing.T) {
	for _, driver := range []string{"aws", "minio"} {
		t.Run(driver, func(t *testing.T) {
			const class = "REDUCED_REDUNDANCY"
			proxy, settings := behindProxy(t)
			var mu sync.Mutex
			written := map[string]bool{}
			proxy.SetHook(func(req testenv.Request) testenv.Fault {
				name, got := path.Base(req.Key), req.HTTP.Header.Get("X-Amz-Storage-Class")
				// The check starts an upload with the class, and never completes it.
				if req.Operation == "Put" || req.Operation == "CreateUpload" && !strings.Contains(req.Key, "!probe/") {
					assert.Equal(t, name == segment.DataName || name == segment.IndexesName, got == class, req.Key)
					mu.Lock()
					defer mu.Unlock()
					written[req.Operation+" "+name] = true
				}
				return testenv.Fault{}
			})
			r := newS3Rig(t, append(settings, "store.driver="+driver, "store.storage.class="+class)...)
			r.delete(r.copy(r.writeLog("t", 0, twoParts)).RemoteLogSegmentId)
			r.fill("hosted", 0, 1)
			r.awaitTiered("hosted", 1)
			r.eventually(func(t *assert.CollectT) {
				mu.Lock()
				defer mu.Unlock()
				assert.Subset(t, slices.Collect(maps.Keys(written)), []string{
					"CreateUpload segment.log", "Put segment.log", "Put indexes", "Put manifest.json", "Put uploading",
					"Put deleting", "Put 00000000000000000001.json",
				})
			})
		})
	}
}

func TestAPendingDeleteNeverReachesAnotherEndpoint(t *testing.T) {
	server := testenv.MinIO(t)
	server.Setenv(t)
	// The second proxy stands for a replica: another server with the same bucket and segments.
	first, replica := testenv.NewProxy(t, server.Endpoint), testenv.NewProxy(t, server.Endpoint)
	r := newS3Rig(t, "store.url=s3://"+server.Bucket, "store.endpoint="+first.URL)
	// startDelete stops the sidecar with a delete that it has recorded and could not begin.
	startDelete := func() *pb.RemoteLogSegmentMetadata {
		m := r.handIn("t", hundred(0))
		r.steps.fail(errOutage, func(s step) bool { return s.op == "put" })
		require.Equal(t, metadata.DeleteStarted, r.delete(m.RemoteLogSegmentId))
		r.stop()
		r.steps.set(nil)
		return m
	}

	startDelete()
	t.Setenv("AWS_ENDPOINT_URL_S3", first.URL+"/")
	r.start("store.endpoint=")
	r.eventually(func(t *assert.CollectT) { assert.Empty(t, r.list(t, "t"), "it is the same server") })

	m := startDelete()
	t.Setenv("AWS_ENDPOINT_URL_S3", replica.URL)
	r.start()
	require.FileExists(t, filepath.Join(r.dataDir, "metadata.db.other"))
	require.Equal(t, metadata.CopyFinished, r.list(t, "t")[0].State)
	r.requireContent(m, hundred(0).Bytes())
}
