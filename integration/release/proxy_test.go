package release_test

import (
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/tiercel/tiercel/internal/testenv"
)

// behindProxy returns a MinIO bucket whose endpoint is a proxy, and the settings that point a sidecar at it.
func behindProxy(t *testing.T) (testenv.S3, *testenv.Proxy, []string) {
	store := testenv.MinIO(t)
	proxy := testenv.NewProxy(t, store.Endpoint)
	store.Endpoint = proxy.URL
	return store, proxy, []string{"store.url=s3://" + store.Bucket + "/cluster", "store.endpoint=" + proxy.URL}
}

// dataPartNumber returns the number of the part of a segment.log that a request uploads. It returns "" for any other
// request, such as the part that the start-up check uploads.
func dataPartNumber(r testenv.Request) string {
	if r.Operation != "UploadPart" || !strings.HasSuffix(r.Key, "/segment.log") {
		return ""
	}
	return r.HTTP.URL.Query().Get("partNumber")
}

// stallThirdPart makes the proxy hold up the third part of a segment. The result waits until that has happened.
func stallThirdPart(t *testing.T, proxy *testenv.Proxy) (awaitStall func()) {
	stalled := make(chan struct{})
	noteStall := sync.OnceFunc(func() { close(stalled) })
	proxy.SetHook(func(r testenv.Request) testenv.Fault {
		if dataPartNumber(r) != "3" {
			return testenv.Fault{}
		}
		noteStall()
		return testenv.Fault{Stall: true, After: 1000}
	})
	return func() {
		select {
		case <-stalled:
		case <-time.After(waitTimeout):
			t.Fatal("the third part has not begun")
		}
	}
}

// recordDataParts makes the proxy forward every request. The result returns the numbers of the parts sent since.
func recordDataParts(proxy *testenv.Proxy) (sent func() []string) {
	var mu sync.Mutex
	var numbers []string
	proxy.SetHook(func(r testenv.Request) testenv.Fault {
		mu.Lock()
		defer mu.Unlock()
		if number := dataPartNumber(r); number != "" {
			numbers = append(numbers, number)
		}
		return testenv.Fault{}
	})
	return func() []string {
		mu.Lock()
		defer mu.Unlock()
		return slices.Clone(numbers)
	}
}
