package sidecar

import (
	"io"
	"net/http"
	"regexp"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/testenv"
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
func (r *rig) metricsPage(t require.TestingT, path string) string {
	r.log.Lock()
	addresses := regexp.MustCompile(`"serving metrics" address=(\S+)`).FindAllStringSubmatch(r.log.String(), -1)
	r.log.Unlock()
	url := "http://" + addresses[len(addresses)-1][1] + path
	request, err := http.NewRequestWithContext(r.ctx, http.MethodGet, url, nil)
	require.NoError(t, err)
	request.Close = true
	reply, err := http.DefaultClient.Do(request)
	require.NoError(t, err)
	defer reply.Body.Close()
	page, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	require.Equal(t, http.StatusOK, reply.StatusCode)
	return string(page)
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
