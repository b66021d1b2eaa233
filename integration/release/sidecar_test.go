// Package release_test checks the promises of a release: that its names and stored files keep working, that it can
// share a bucket with the current binary, and that its metrics, deployment files and shutdown are as documented.
package release_test

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// waitTimeout ends a wait for an event that never comes. It is long enough for a heavily loaded machine.
const waitTimeout = 90 * time.Second

// noStore is for a process whose store is a directory. Its dummy credentials keep the AWS credential chain from
// asking a metadata service.
var noStore = testenv.S3{Endpoint: "http://127.0.0.1:1", AccessKey: "unused", SecretKey: "unused", Region: "us-east-1"}

// sidecar is a running tiercel process, with a client for each of its services.
type sidecar struct {
	pb.SegmentServiceClient
	pb.LogServiceClient
	pb.AdminServiceClient
	t                   *testing.T
	conn                *grpc.ClientConn
	target, httpAddress string
	logPath             string
	process             *os.Process
	exited              chan struct{}
	exit                error // It is set before exited is closed.
}

// start runs the current binary as a sidecar, and returns once it serves.
func start(t *testing.T, store testenv.S3, dataDir string, settings ...string) *sidecar {
	t.Helper()
	return startBinary(t, testenv.Binary(t), store, dataDir, settings...)
}

// startBinary sets the umask to 0, so that every file gets exactly the mode that the sidecar asks for.
func startBinary(t *testing.T, binary string, store testenv.S3, dataDir string, settings ...string) *sidecar {
	t.Helper()
	args := []string{"-c", `umask 0 && exec "$@"`, "sh", binary, "serve"}
	for _, setting := range append([]string{
		"data.dir=" + dataDir, "listen=127.0.0.1:0", "logging.format=json", "remote.log.manager.task.interval.ms=200",
	}, settings...) {
		args = append(args, "--set", setting)
	}
	cmd := exec.CommandContext(t.Context(), "sh", args...)
	cmd.Env = append(os.Environ(), store.Env()...)
	return launch(t, cmd)
}

// launch starts a serve command that logs JSON, and returns once it serves.
func launch(t *testing.T, cmd *exec.Cmd) *sidecar {
	t.Helper()
	s := &sidecar{t: t, logPath: filepath.Join(t.TempDir(), "log"), exited: make(chan struct{})}
	log, err := os.Create(s.logPath)
	require.NoError(t, err)
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	require.NoError(t, cmd.Start())
	s.process = cmd.Process
	go func() { s.exit = cmd.Wait(); close(s.exited) }()
	t.Cleanup(func() {
		<-s.exited
		if t.Failed() {
			text := s.log()
			t.Logf("the end of the sidecar's log:\n%s", text[max(0, len(text)-3000):])
		}
	})

	for began := time.Now(); s.target == ""; s.target = s.loggedAddress("serving") {
		select {
		case <-s.exited:
			t.Fatalf("the sidecar has exited: %v", s.exit)
		case <-time.After(20 * time.Millisecond):
			require.Less(t, time.Since(began), waitTimeout, "the sidecar does not serve")
		}
	}
	if filepath.IsAbs(s.target) {
		s.target = "unix://" + s.target
	}
	s.httpAddress, s.conn = s.loggedAddress("serving metrics"), s.dial()
	s.SegmentServiceClient = pb.NewSegmentServiceClient(s.conn)
	s.LogServiceClient = pb.NewLogServiceClient(s.conn)
	s.AdminServiceClient = pb.NewAdminServiceClient(s.conn)
	return s
}

func (s *sidecar) dial(options ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(s.target, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	require.NoError(s.t, err)
	s.t.Cleanup(func() { _ = conn.Close() })
	return conn
}

func (s *sidecar) log() string { return string(readFile(s.t, s.logPath)) }

func (s *sidecar) loggedAddress(message string) string {
	for line := range strings.Lines(s.log()) {
		var entry struct{ Msg, Address string }
		if json.Unmarshal([]byte(line), &entry) == nil && entry.Msg == message {
			return entry.Address
		}
	}
	return ""
}

func (s *sidecar) terminate() { require.NoError(s.t, s.process.Signal(syscall.SIGTERM)) }

// awaitExit requires exit status 0. Its timeout is shorter than those of gRPC and the store, so that it fails if
// the sidecar waits for one of them.
func (s *sidecar) awaitExit() {
	s.t.Helper()
	select {
	case <-s.exited:
		require.NoError(s.t, s.exit)
	case <-time.After(25 * time.Second):
		s.t.Fatal("the sidecar still runs after SIGTERM")
	}
}

func (s *sidecar) stop() { s.t.Helper(); s.terminate(); s.awaitExit() }

// kill ends the sidecar as kill -9 does.
func (s *sidecar) kill() {
	require.NoError(s.t, s.process.Kill())
	<-s.exited
}

func (s *sidecar) append(topic string, batches []byte) {
	s.t.Helper()
	_, err := s.Append(s.t.Context(), &pb.AppendRequest{Topic: topic, Batches: batches})
	require.NoError(s.t, err)
}

func (s *sidecar) roll(topic string) {
	s.t.Helper()
	_, err := s.Roll(s.t.Context(), &pb.RollRequest{Topic: topic})
	require.NoError(s.t, err)
}

func (s *sidecar) alter(topic string, set map[string]string) {
	s.t.Helper()
	_, err := s.AlterConfigs(s.t.Context(), &pb.AlterConfigsRequest{Topic: topic, Set: set})
	require.NoError(s.t, err)
}

func (s *sidecar) copy(request *pb.CopySegmentRequest) (*pb.RemoteLogSegmentMetadata, error) {
	replies, err := receiveAll(s.CopySegment(s.t.Context(), request))
	if err != nil {
		return nil, err
	}
	return replies[len(replies)-1].Metadata, nil
}

// read returns a whole segment, in as many calls as fetch.max.bytes makes it take.
func (s *sidecar) read(id *pb.RemoteLogSegmentId) (data []byte, _ error) {
	for {
		replies, err := receiveAll(
			s.ReadSegment(s.t.Context(), &pb.ReadSegmentRequest{SegmentId: id, StartPosition: int64(len(data))}),
		)
		if err != nil {
			return nil, err
		}
		data = append(data, joinData(replies)...)
		if int64(len(data)) == replies[len(replies)-1].GetSegmentSizeInBytes() {
			return data, nil
		}
	}
}

// fetch returns the batches of one Fetch call.
func (s *sidecar) fetch(topic string, offset int64) (batches []byte) {
	s.t.Helper()
	replies, err := receiveAll(
		s.Fetch(s.t.Context(), &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: topic, Offset: offset}}}),
	)
	require.NoError(s.t, err)
	for _, reply := range replies {
		require.Nil(s.t, reply.Error, "%s at offset %d", topic, offset)
		batches = append(batches, reply.Batches...)
	}
	return batches
}

func (s *sidecar) awaitLocalStart(topic string, offset int64) {
	s.t.Helper()
	await(s.t, func(c *assert.CollectT) {
		offsets, err := s.ListOffsets(s.t.Context(), &pb.ListOffsetsRequest{Topic: topic})
		require.NoError(c, err)
		require.Equal(c, offset, offsets.LocalLogStartOffset)
	})
}

func receiveAll[T any](stream grpc.ServerStreamingClient[T], err error) (replies []*T, _ error) {
	for err == nil {
		var reply *T
		reply, err = stream.Recv()
		if errors.Is(err, io.EOF) {
			return replies, nil
		}
		replies = append(replies, reply)
	}
	return nil, err
}

func joinData[T interface{ GetData() []byte }](replies []T) (data []byte) {
	for _, reply := range replies {
		data = append(data, reply.GetData()...)
	}
	return data
}

func await(t *testing.T, check func(*assert.CollectT)) {
	t.Helper()
	require.EventuallyWithT(t, check, waitTimeout, 50*time.Millisecond)
}

func readFile(t require.TestingT, path ...string) []byte {
	content, err := os.ReadFile(filepath.Join(path...))
	require.NoError(t, err)
	return content
}

// noise returns incompressible bytes that depend only on the seed.
func noise(seed, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8)}).Read(data)
	return data
}

// encode makes a batch of each record, at the record's offset.
func encode(records ...batch.Record) (batches []byte) {
	for _, record := range records {
		offset := record.Offset
		record.Offset = 0
		one := batch.Encode(nil, []batch.Record{record})
		binary.BigEndian.PutUint64(one, uint64(offset))
		batches = append(batches, one...)
	}
	return batches
}

// noisyBatches returns count batches from an offset on. Each has one incompressible value of the given size.
func noisyBatches(offset int64, count, size int) []byte {
	var batches bytes.Buffer
	for i := range count {
		batches.Write(
			encode(batch.Record{Offset: offset + int64(i), Timestamp: time.Now().UnixMilli(), Value: noise(i, size)}),
		)
	}
	return batches.Bytes()
}

// brokerSegment writes a segment of partition 0 under root, as a broker would have.
func brokerSegment(t *testing.T, root, topic string, baseOffset int64, batches []byte) *pb.CopySegmentRequest {
	dir := filepath.Join(root, topic+"-0")
	path := filepath.Join(dir, fmt.Sprintf("%020d.log", baseOffset))
	require.NoError(t, os.MkdirAll(dir, 0o750))
	const metadata = "version: 0\ntopic_id: dGllcmNlbC1maXh0dXJlcw\n"
	require.NoError(t, os.WriteFile(filepath.Join(dir, "partition.metadata"), []byte(metadata), 0o600))
	require.NoError(t, os.WriteFile(path, batches, 0o600))
	return &pb.CopySegmentRequest{LogPath: path}
}

// run runs a program that must succeed, and returns its standard output.
func run(t *testing.T, dir string, command ...string) string {
	t.Helper()
	return runWithStore(t, noStore, dir, command...)
}

// runWithStore is run with a store's credentials in the program's environment.
func runWithStore(t *testing.T, store testenv.S3, dir string, command ...string) string {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), command[0], command[1:]...)
	var stderr bytes.Buffer
	cmd.Dir, cmd.Env, cmd.Stderr = dir, append(os.Environ(), store.Env()...), &stderr
	output, err := cmd.Output()
	require.NoError(t, err, "%s\n%s%s", cmd, output, &stderr)
	return string(output)
}

// awaitSegment returns the finished remote segment that holds an offset.
func (s *sidecar) awaitSegment(topic string, offset int64) (m *pb.RemoteLogSegmentMetadata) {
	s.t.Helper()
	await(s.t, func(c *assert.CollectT) {
		found, err := s.FindSegment(s.t.Context(), &pb.FindSegmentRequest{Topic: topic, Offset: offset})
		require.NoError(c, err)
		m = found.Metadata
	})
	return m
}
