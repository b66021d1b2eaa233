package bench

import (
	"bufio"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// rig is a row's directory and bucket.
type rig struct {
	b    *testing.B
	root string
	s3   testenv.S3
	// endpoint is where sidecars find the store.
	endpoint string
	// prefix is where in the bucket they keep their objects.
	prefix string
	// gogc, if set, turns off the pacing of Go's collector in later sidecars.
	gogc string
}

func newRig(b *testing.B, needBytes int64) *rig {
	r := &rig{b: b, root: testenv.LargeDir(b, needBytes+gib), s3: testenv.OwnMinIO(b).S3}
	r.endpoint, r.prefix = r.s3.Endpoint, "tiercel"
	return r
}

// in returns the same rig for use in a sub-benchmark.
func (r *rig) in(b *testing.B) *rig {
	sub := *r
	sub.b = b
	return &sub
}

// behindProxy sends later sidecars through a proxy that counts and delays.
func (r *rig) behindProxy() *testenv.Proxy {
	proxy := testenv.NewProxy(r.b, r.s3.Endpoint)
	proxy.SetDelay(storeDelay)
	r.endpoint = proxy.URL
	// Another endpoint counts as another store, and the rebuild of the metadata must not be measured.
	s := r.sidecar()
	defer s.stop()
	conn := s.dial(stockClient)
	defer conn.Close()
	require.Eventually(r.b, func() bool {
		reply, err := pb.NewAdminServiceClient(conn).GetStatus(r.b.Context(), &pb.GetStatusRequest{})
		return err == nil && !reply.Store.Rebuilding
	}, time.Minute, 50*time.Millisecond)
	return proxy
}

// empty fails unless the bucket holds at least size bytes, and then removes
// them and the sidecar's data.dir.
func (r *rig) empty(size int64) {
	client, ctx := r.s3.Client(r.b), r.b.Context()
	for object := range client.ListObjects(ctx, r.s3.Bucket, minio.ListObjectsOptions{Recursive: true}) {
		require.NoError(r.b, object.Err)
		size -= object.Size
	}
	require.LessOrEqual(r.b, size, int64(0), "bytes missing from the bucket")
	require.NoError(r.b, client.RemoveBucketWithOptions(ctx, r.s3.Bucket, minio.RemoveBucketOptions{ForceDelete: true}))
	require.NoError(r.b, client.MakeBucket(ctx, r.s3.Bucket, minio.MakeBucketOptions{}))
	require.NoError(r.b, os.RemoveAll(filepath.Join(r.root, "data")))
	time.Sleep(scaled(3 * time.Second)) // MinIO empties its trash every two seconds.
}

// command has only the environment that it needs, and ends with this process.
func (r *rig) command(program string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(r.b.Context(), program, args...)
	cmd.Env = append(r.s3.Env(), "HOME="+r.root, "PATH="+os.Getenv("PATH"), "GOGC="+r.gogc)
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	return cmd
}

func (r *rig) helper(role string, args ...string) *exec.Cmd {
	self, err := os.Executable()
	require.NoError(r.b, err)
	cmd := r.command(self, args...)
	cmd.Env = append(cmd.Env, roleVariable+"="+role)
	return cmd
}

// server is a running sidecar, or its peer.
type server struct {
	b       *testing.B
	address string
	pid     int
	stop    func()
}

var servingLine = regexp.MustCompile(`msg=serving address=(\S+)`)

func (r *rig) serve(cmd *exec.Cmd) *server {
	log, err := cmd.StderrPipe()
	require.NoError(r.b, err)
	require.NoError(r.b, cmd.Start())
	s := &server{b: r.b, pid: cmd.Process.Pid}
	s.stop = sync.OnceFunc(func() { _ = cmd.Process.Signal(syscall.SIGTERM); _ = cmd.Wait() })
	r.b.Cleanup(s.stop)
	lines, last := bufio.NewScanner(log), ""
	for lines.Scan() {
		last = lines.Text()
		if match := servingLine.FindStringSubmatch(last); match != nil {
			s.address = match[1]
			go func() { _, _ = io.Copy(io.Discard, log) }()
			return s
		}
	}
	r.b.Fatalf("%s did not start: %s", cmd.Path, last)
	return nil
}

// sidecar starts the real program, with the defaults but for settings. It keeps
// the data.dir of the one before, and so knows its segments, but caches nothing.
func (r *rig) sidecar(settings ...string) *server { return r.start(testenv.Binary(r.b), settings...) }

func (r *rig) start(program string, settings ...string) *server {
	settings = append(settings, "listen=127.0.0.1:0", "data.dir="+filepath.Join(r.root, "data"), "segment.roots="+r.root,
		"store.url=s3://"+r.s3.Bucket+"/"+r.prefix, "store.endpoint="+r.endpoint)
	var debugAddress string
	if *profiles != "" {
		debugAddress = testenv.ReserveAddress(r.b)
		settings = append(settings, "metrics.listen="+debugAddress, "metrics.pprof.enable=true")
	}
	args := []string{"serve"}
	for _, setting := range append(settings, strings.Fields(*extra)...) {
		args = append(args, "--set", setting)
	}
	settle()
	s := r.serve(r.command(program, args...))
	if debugAddress != "" {
		s.profile(debugAddress)
	}
	return s
}

// profile makes stop wait for the profile, and save it.
func (s *server) profile(address string) {
	var fetching errgroup.Group
	fetching.Go(func() error {
		reply, err := http.Get("http://" + address + "/debug/pprof/profile?seconds=5")
		if err != nil {
			return err
		}
		defer reply.Body.Close()
		profile, err := io.ReadAll(reply.Body)
		if err != nil {
			return err
		}
		return os.WriteFile(filepath.Join(*profiles, fmt.Sprint(strings.ReplaceAll(s.b.Name(), "/", "-"), "-", s.pid, ".prof")), profile, 0o600)
	})
	stop := s.stop
	s.stop = func() { defer stop(); require.NoError(s.b, fetching.Wait()) }
}

// measure returns what moving size bytes costs the server.
func (s *server) measure(size int64, work func()) figures {
	cpu, watch := testenv.CPUTime(s.pid), startStopwatch()
	work()
	return watch.stop(size, testenv.CPUTime(s.pid)-cpu, testenv.PeakMiB(s.pid))
}

// dial returns a connection for the caller to close.
func (s *server) dial(c client) *grpc.ClientConn {
	conn, err := c.dial(s.address)
	require.NoError(s.b, err)
	return conn
}

// copy stores each of a partition's segments, that many at once.
func (s *server) copy(p partition, atOnce int) {
	conn := s.dial(stockClient)
	defer conn.Close()
	copies, ctx := errgroup.WithContext(s.b.Context())
	copies.SetLimit(atOnce)
	for _, path := range p.logs {
		copies.Go(func() error {
			stream, err := pb.NewSegmentServiceClient(conn).CopySegment(ctx, &pb.CopySegmentRequest{LogPath: path})
			for reply := (*pb.CopySegmentResponse)(nil); err == nil && reply.GetMetadata() == nil; {
				reply, err = stream.Recv()
			}
			return err
		})
	}
	require.NoError(s.b, copies.Wait())
}

// host appends at least size bytes to a new hosted log.
func (r *rig) host(s *server, topic string, size int64) partition {
	conn, next := s.dial(stockClient), batches()
	defer conn.Close()
	p := partition{topic: topic}
	request := &pb.AppendRequest{Topic: topic, Durability: pb.Durability_DURABILITY_BUFFERED}
	for p.size < size {
		for request.Batches = request.Batches[:0]; len(request.Batches) < mib; {
			request.Batches = append(request.Batches, next()...)
		}
		reply, err := pb.NewLogServiceClient(conn).Append(r.b.Context(), request)
		require.NoError(r.b, err)
		p.size, p.endOffset = p.size+int64(len(request.Batches)), reply.LastOffset+1
	}
	p.dir = filepath.Join(r.root, "data", "logs", topic+"-0")
	p.logs = glob(r.b, p.dir, "*.log")
	return p
}

// tiered returns a partition that is only in the bucket.
func (r *rig) tiered(topic string, segments, segmentBytes int64) partition {
	p, s := writePartition(r.b, r.root, topic, segments, segmentBytes), r.sidecar()
	defer s.stop()
	s.copy(p, 1)
	require.NoError(r.b, os.RemoveAll(p.dir))
	return p
}
