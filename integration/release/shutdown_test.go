package release_test

import (
	"bytes"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const fetchedBatches = 8

// beginFetch starts a Fetch and receives its first frame. A small flow-control window then blocks the sidecar until
// the caller reads more.
func beginFetch(s *sidecar) (stream pb.LogService_FetchClient, first []byte, size int) {
	for range fetchedBatches {
		batches := noisyBatches(0, 1, 1_000_000)
		s.append("events", batches)
		size += len(batches)
	}
	narrow := s.dial(grpc.WithStaticStreamWindowSize(64 << 10))
	stream, err := pb.NewLogServiceClient(narrow).Fetch(s.t.Context(),
		&pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "events"}}})
	require.NoError(s.t, err)
	reply, err := stream.Recv()
	require.NoError(s.t, err)
	return stream, reply.Batches, size
}

func TestShutdownLetsCallsFinish(t *testing.T) {
	t.Parallel()
	s := start(t, noStore, t.TempDir(), "shutdown.timeout.ms=600000", "client.stall.timeout.ms=600000",
		"metrics.listen=127.0.0.1:0")
	stream, fetched, size := beginFetch(s)
	s.terminate()
	await(t, func(c *assert.CollectT) { require.Equal(c, 503, s.statusOf(c, "/readyz")) })
	require.Equal(t, 200, s.statusOf(t, "/healthz"))

	replies, err := receiveAll(stream, nil)
	require.NoError(t, err)
	for _, reply := range replies {
		fetched = append(fetched, reply.Batches...)
	}
	require.Equal(t, size, len(fetched))
	s.awaitExit()
}

func TestShutdownHasADeadline(t *testing.T) {
	t.Parallel()
	for name, hold := range map[string]func(*sidecar){
		"a client that does not read": func(s *sidecar) { beginFetch(s) },
		"a client that never speaks": func(s *sidecar) {
			conn, err := net.Dial("tcp", s.target)
			require.NoError(s.t, err)
			s.t.Cleanup(func() { _ = conn.Close() })
			_, err = conn.Read(make([]byte, 1)) // The sidecar has accepted it.
			require.NoError(s.t, err)
		},
		"a watcher of health": func(s *sidecar) {
			watch, err := healthpb.NewHealthClient(s.conn).Watch(s.t.Context(), &healthpb.HealthCheckRequest{})
			require.NoError(s.t, err)
			_, err = watch.Recv()
			require.NoError(s.t, err)
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			s := start(t, noStore, t.TempDir(), "shutdown.timeout.ms=500", "client.stall.timeout.ms=600000")
			hold(s)
			s.stop()
		})
	}
}

func TestShutdownLeavesACopyResumable(t *testing.T) {
	t.Parallel()
	const batches, batchBytes = 18, 1_000_000 // four parts
	for _, owner := range []string{"handed in", "hosted"} {
		t.Run(owner, func(t *testing.T) {
			t.Parallel()
			store, proxy, settings := behindProxy(t)
			dataDir, root, log := t.TempDir(), t.TempDir(), noisyBatches(0, batches, batchBytes)
			// With this shutdown timeout, the test fails if the sidecar waits for the copy.
			settings = append(settings, "segment.roots="+root, "store.upload.part.bytes=5MiB",
				"store.upload.concurrency=1", "shutdown.timeout.ms=600000")
			s := start(t, store, dataDir, settings...)

			awaitStall := stallThirdPart(t, proxy)
			request, interrupted := brokerSegment(t, root, "events", 0, log), make(chan error, 1)
			if owner == "hosted" {
				s.append("events", log)
				s.roll("events")
				log = s.fetch("events", 0)
			} else {
				go func() { _, err := s.copy(request); interrupted <- err }()
			}
			awaitStall()
			s.stop()

			sent := recordDataParts(proxy)
			resumed := start(t, store, dataDir, settings...)
			if owner != "hosted" {
				require.Equal(t, codes.Unavailable, status.Code(<-interrupted))
				_, err := resumed.copy(request)
				require.NoError(t, err)
			}
			id := resumed.awaitSegment("events", 0).RemoteLogSegmentId
			require.Equal(t, []string{"3", "4"}, sent())
			stored, err := resumed.read(id)
			require.NoError(t, err)
			require.True(t, bytes.Equal(log, stored), "the stored segment differs")
		})
	}
}

func TestFilesAndSocketAreClosedToOthers(t *testing.T) {
	t.Parallel()
	dir, err := os.MkdirTemp("", "modes") // A socket's path must be short.
	require.NoError(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	socket, keyring := filepath.Join(dir, "socket"), filepath.Join(dir, "keyring")
	run(t, dir, "sh", "-c", `umask 0 && "$0" keyring init "$1"`, testenv.Binary(t), keyring)
	s := start(t, noStore, filepath.Join(dir, "data"), "listen=unix://"+socket, "store.encryption.keyring="+keyring,
		"log.dirs="+filepath.Join(dir, "disk", "logs"), "cache.dir="+filepath.Join(dir, "cache"),
		"cache.disk.bytes=64MiB")
	s.append("events", noisyBatches(0, 3, 1_000_000))
	s.roll("events")
	s.alter("events", map[string]string{"local.retention.bytes": "0"})
	s.awaitLocalStart("events", 3)
	s.fetch("events", 0)

	check := func() map[string]fs.FileMode {
		modes := map[string]fs.FileMode{}
		require.NoError(t, filepath.Walk(dir, func(path string, info fs.FileInfo, err error) error {
			if err == nil {
				modes[info.Name()] = info.Mode().Perm()
				assert.True(t, path == socket || info.Mode()&0o027 == 0, "%s has mode %v", path, info.Mode())
			} else if os.IsNotExist(err) {
				return nil
			}
			return err
		}))
		return modes
	}
	require.EqualValues(t, 0o660, check()["socket"])
	s.stop()
	modes := check()
	require.NotContains(t, modes, "socket")
	for name, mode := range map[string]fs.FileMode{
		"data": 0o700, "cache": 0o700, "keyring": 0o600, "metadata.db": 0o600, "settings.json": 0o600,
		"manifest.json": 0o640, "00000000000000000003.log": 0o640,
	} {
		assert.Equal(t, mode, modes[name], name)
	}
}
