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
	// url is the endpoint given to sidecars that start from now on.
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
		return errUnless(len(left) == 0, left)
	})
}

// segmentOf returns the id of the segment that a key belongs to.
func segmentOf(key string) string { return path.Base(path.Dir(key)) }

// tiercel returns a command that opens the bucket, with key=value settings.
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

// newSidecar returns a sidecar that is not started yet.
func newSidecar(t testing.TB, b *bucket, name string, settings ...string) *sidecar {
	dir := filepath.Join(t.TempDir(), "data")
	return &sidecar{newProcess(t, name), b, testenv.ReserveAddress(t), dir, settings}
}

// newSidecarBeside returns a sidecar that shares a broker's disk, and points the broker's plugin at it.
func newSidecarBeside(b *broker, store *bucket, settings ...string) *sidecar {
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
	SegmentSizeInBytes int64 `json:",string"`
	State              string
}

// call calls a method of SegmentService with grpcurl, as docs/kafka.md does, and returns the reply.
func (s *sidecar) call(method, request string) string {
	s.t.Helper()
	return output(s.t, exec.Command(testenv.Tool(s.t, "grpcurl", "grpcurl"), "-plaintext",
		"-d", request, s.address, "tiercel.v1.SegmentService/"+method))
}

func (s *sidecar) segments(topic string) []remoteSegment {
	s.t.Helper()
	listing := s.call("ListSegments", `{"topic": "`+topic+`", "partition": 0}`)
	var page struct{ Segments []remoteSegment }
	require.NoError(s.t, json.Unmarshal([]byte(listing), &page))
	return page.Segments
}

// client returns a command that talks to the sidecar.
func (s *sidecar) client(args ...string) *exec.Cmd {
	cmd := exec.Command(testenv.Binary(s.t), append(args, "--server", s.address)...)
	cmd.Env = append(os.Environ(), s.bucket.Env()...)
	return cmd
}

// consume returns the checksums of the values that "tiercel consume" prints.
func (s *sidecar) consume(topic, isolation string) (values []int64) {
	s.t.Helper()
	for line := range strings.Lines(output(s.t, s.client("consume", "--topic", topic, "--isolation-level", isolation))) {
		values = append(values, checksum([]byte(strings.TrimSuffix(line, "\n"))))
	}
	return values
}

// printedValues returns what sidecar.consume gives for records. A null value is printed as an empty one.
func printedValues(records []record) (values []int64) {
	for _, r := range records {
		if r.value == checksum(nil) {
			r.value = checksum([]byte{})
		}
		values = append(values, r.value)
	}
	return values
}

// requireConsume checks "tiercel consume" at both isolation levels.
func (s *sidecar) requireConsume(topic string, h history) {
	s.t.Helper()
	for isolation, want := range h {
		requireSame(s.t, printedValues(want), s.consume(topic, isolation), "tiercel consume, "+isolation)
	}
}
