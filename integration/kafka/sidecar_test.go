package kafka_test

import (
	"context"
	"encoding/json"
	"net"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

// bucket is MinIO behind a proxy that every sidecar goes through.
type bucket struct {
	*testenv.Server
	t     testing.TB
	proxy *testenv.Proxy
	// url is where later sidecars find the store.
	url string

	mu sync.Mutex
	// uploaded has each key that an upload was begun for: MinIO lists uploads by exact key.
	uploaded []string
	stallIf  func(testenv.Request) bool
	stalled  chan string
}

func newBucket(t testing.TB) *bucket {
	b := &bucket{Server: testenv.OwnMinIO(t), t: t}
	b.proxy = testenv.NewProxy(t, b.Endpoint)
	b.url = b.proxy.URL
	b.proxy.SetHook(func(r testenv.Request) testenv.Fault {
		b.mu.Lock()
		defer b.mu.Unlock()
		if r.Operation == "CreateUpload" {
			b.uploaded = append(b.uploaded, r.Key)
		}
		if b.stallIf == nil || !b.stallIf(r) {
			return testenv.Fault{}
		}
		select {
		case b.stalled <- r.Key:
		default:
		}
		return testenv.Fault{Stall: true, After: 1000}
	})
	return b
}

// stall leaves matching requests hanging, and reports the first one's key. Nil
// lets later requests through.
func (b *bucket) stall(match func(testenv.Request) bool) <-chan string {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stallIf, b.stalled = match, make(chan string, 1)
	return b.stalled
}

func laterParts(r testenv.Request) bool {
	return r.Operation == "UploadPart" && r.HTTP.URL.Query().Get("partNumber") != "1"
}

func (b *bucket) keys(topic string) (keys []string) {
	options := minio.ListObjectsOptions{Prefix: "cluster/" + topic + "/", Recursive: true}
	for object := range b.Client(b.t).ListObjects(context.Background(), b.Bucket, options) {
		require.NoError(b.t, object.Err)
		keys = append(keys, object.Key)
	}
	return keys
}

func (b *bucket) unfinishedUploads() (keys []string) {
	b.mu.Lock()
	begun := slices.Clone(b.uploaded)
	b.mu.Unlock()
	for _, key := range begun {
		for upload := range b.Client(b.t).ListIncompleteUploads(context.Background(), b.Bucket, key, true) {
			require.NoError(b.t, upload.Err)
			keys = append(keys, upload.Key)
		}
	}
	return keys
}

func (b *bucket) awaitEmpty(topic string) {
	b.t.Helper()
	await(b.t, topic+" to leave the bucket", func() error {
		left := append(b.keys(topic), b.unfinishedUploads()...)
		return unless(len(left) == 0, left)
	})
}

// segmentOf returns the id of the segment that a key belongs to.
func segmentOf(key string) string { return path.Base(path.Dir(key)) }

// tiercel is a command that opens the bucket, with key=value settings.
func (b *bucket) tiercel(args []string, settings ...string) *exec.Cmd {
	for _, setting := range append([]string{"store.url=s3://" + b.Bucket + "/cluster", "store.endpoint=" + b.url}, settings...) {
		args = append(args, "--set", setting)
	}
	cmd := exec.Command(testenv.Binary(b.t), args...)
	cmd.Dir, cmd.Env = b.t.TempDir(), append(os.Environ(), b.Env()...)
	return cmd
}

type sidecar struct {
	*process
	bucket   *bucket
	address  string
	dir      string
	settings []string
}

// newSidecar is not started yet.
func newSidecar(t testing.TB, b *bucket, name string, settings ...string) *sidecar {
	dir := filepath.Join(t.TempDir(), "data")
	return &sidecar{newProcess(t, name), b, freeAddress(t), dir, settings}
}

// beside is a sidecar that shares a broker's disk.
func beside(b *broker, store *bucket, settings ...string) *sidecar {
	require.NoError(b.t, os.MkdirAll(b.dir, 0o750))
	s := newSidecar(b.t, store, "sidecar-of-"+b.name, append(settings, "segment.roots="+b.dir)...)
	b.tierThrough(s.address)
	return s
}

func (s *sidecar) start() {
	s.t.Helper()
	s.run(s.bucket.tiercel([]string{"serve"}, append([]string{
		"listen=" + s.address, "data.dir=" + s.dir, "remote.log.manager.task.interval.ms=1000",
	}, s.settings...)...))
	network := "tcp"
	address, unix := strings.CutPrefix(s.address, "unix://")
	if unix {
		network = "unix"
	}
	await(s.t, s.name+" to listen", func() error {
		require.True(s.t, s.running(), "%s has exited", s.name)
		conn, err := net.Dial(network, address)
		if err != nil {
			return err
		}
		return conn.Close()
	})
}

// remoteSegment is RemoteLogSegmentMetadata as grpcurl prints it.
type remoteSegment struct {
	RemoteLogSegmentID struct{ ID, TopicID string }
	StartOffset        int64 `json:",string"`
	EndOffset          int64 `json:",string"`
	State              string
}

func (s *sidecar) segments(topic string) []remoteSegment {
	s.t.Helper()
	listing := output(s.t, exec.Command(testenv.Tool(s.t, "grpcurl", "grpcurl"), "-plaintext",
		"-d", `{"topic": "`+topic+`", "partition": 0}`, s.address, "tiercel.v1.SegmentService/ListSegments"))
	var page struct{ Segments []remoteSegment }
	require.NoError(s.t, json.Unmarshal([]byte(listing), &page))
	return page.Segments
}

// requireConsume compares the values that "tiercel consume" prints.
func (s *sidecar) requireConsume(topic string, h history) {
	s.t.Helper()
	for isolation, flags := range map[string][]string{uncommitted: nil, committed: {"--isolation-level", committed}} {
		args := append([]string{"consume", "--server", s.address, "--topic", topic}, flags...)
		var want, got []int64
		for line := range strings.Lines(output(s.t, exec.Command(testenv.Binary(s.t), args...))) {
			got = append(got, checksum([]byte(strings.TrimSuffix(line, "\n"))))
		}
		for _, r := range h[isolation] {
			want = append(want, r.value)
		}
		requireSame(s.t, want, got, "tiercel consume, "+isolation)
	}
}
