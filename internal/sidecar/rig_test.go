package sidecar

import (
	"bytes"
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.uber.org/goleak"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store/fs"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

const (
	mib     = 1 << 20
	topicID = "AAAAAAAAAAAAAAAAAAAABQ"

	maxSegmentHeader = "tiercel-max-segment-bytes"
)

// rig is a sidecar on a file store, with a client. When the test ends, its logs,
// its metadata and the bucket are checked against each other.
type rig struct {
	// exit is what the last Run returned.
	exit error
	pb.SegmentServiceClient
	pb.LogServiceClient
	pb.AdminServiceClient

	t                      *testing.T
	ctx                    context.Context
	bucket                 *fs.Bucket
	storeDir, dataDir, src string
	keyring                string
	settings               []string
	steps                  *steps
	log                    *lockedBuffer
	address                string
	stop                   func()
	// damaged turns the final check off, for a test that leaves damage on purpose.
	damaged bool
}

type lockedBuffer struct {
	sync.Mutex
	bytes.Buffer
}

func (b *lockedBuffer) Write(p []byte) (int, error) {
	b.Lock()
	defer b.Unlock()
	return b.Buffer.Write(p)
}

func newRig(t *testing.T, settings ...string) *rig {
	return (&rig{t: t, storeDir: t.TempDir(), src: t.TempDir()}).neighbour(settings...)
}

// neighbour starts another sidecar on the same bucket.
func (r *rig) neighbour(settings ...string) *rig {
	t := r.t
	n := &rig{t: t, storeDir: r.storeDir, src: r.src, keyring: r.keyring, dataDir: t.TempDir(), steps: &steps{}, log: &lockedBuffer{}}
	var cancel context.CancelFunc
	n.ctx, cancel = context.WithTimeout(context.Background(), 5*time.Minute)
	var err error
	n.bucket, err = fs.Open(n.storeDir)
	require.NoError(t, err)
	n.start(settings...)
	t.Cleanup(func() {
		defer cancel()
		defer func() {
			if n.stop(); t.Failed() {
				t.Log(n.log.String())
			}
		}()
		if n.steps.set(nil); !t.Failed() && !n.damaged && !r.damaged {
			n.check()
		}
	})
	return n
}

// start adds settings to those of earlier starts.
func (r *rig) start(settings ...string) {
	r.t.Helper()
	r.settings = append(r.settings, settings...)
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan net.Addr, 1), make(chan error, 1)
	go func() {
		ended <- Run(ctx, Options{
			Settings: config.Sources{Set: append([]string{
				"listen=127.0.0.1:0", "data.dir=" + r.dataDir, "store.url=file://" + r.storeDir, "segment.roots=" + r.src,
				"remote.log.manager.task.interval.ms=100", "store.upload.part.bytes=5MiB", "shutdown.timeout.ms=1000",
			}, r.settings...)},
			Log: r.log, OnReady: func(address net.Addr) { ready <- address },
			faults: faults{r.steps.wrap, func(write func() error) error { return r.steps.run(ctx, "metadata", "", write) }},
		})
	}()
	select {
	case address := <-ready:
		r.address = address.String()
	case err := <-ended:
		cancel()
		r.t.Fatal(err)
	}
	conn := r.dial()
	r.SegmentServiceClient, r.LogServiceClient, r.AdminServiceClient = pb.NewSegmentServiceClient(conn), pb.NewLogServiceClient(conn), pb.NewAdminServiceClient(conn)
	r.stop = sync.OnceFunc(func() {
		_ = conn.Close()
		cancel()
		r.exit = <-ended
		if r.exit == nil || r.exit.Error() != hosted.ErrNotShipped.Error() {
			assert.NoError(r.t, r.exit)
		}
	})
}

func (r *rig) dial(options ...grpc.DialOption) *grpc.ClientConn {
	conn, err := grpc.NewClient(r.address, append(options, grpc.WithTransportCredentials(insecure.NewCredentials()))...)
	require.NoError(r.t, err)
	return conn
}

func (r *rig) restart(settings ...string) {
	r.t.Helper()
	r.stop()
	r.start(settings...)
}

func (r *rig) restartWithoutMetadata() {
	r.t.Helper()
	r.stop()
	require.NoError(r.t, os.Remove(filepath.Join(r.dataDir, "metadata.db")))
	r.start()
}

// encrypt restarts with a new keyring.
func (r *rig) encrypt() {
	r.keyring = filepath.Join(r.src, ids.NewID().String()+".keyring")
	require.NoError(r.t, keyring.Init(r.keyring))
	r.restart("store.encryption.keyring=" + r.keyring)
}

func (r *rig) eventually(condition func(t *assert.CollectT)) {
	r.t.Helper()
	require.EventuallyWithT(r.t, condition, 90*time.Second, 20*time.Millisecond)
}

// check waits until the listing is the bucket's manifests, and then reads every
// segment whole and every log from end to end.
func (r *rig) check() {
	keys, err := keyring.Open(r.keyring)
	require.NoError(r.t, err)
	r.eventually(func(t *assert.CollectT) {
		var listed, published []string
		reply, err := r.ListSegments(r.ctx, &pb.ListSegmentsRequest{})
		require.NoError(t, err)
		for _, m := range reply.Segments {
			require.NotEqual(t, metadata.DeleteStarted, m.State)
			if m.State == metadata.CopyFinished {
				listed = append(listed, dirOf(m))
			}
		}
		for walk := segment.NewWalk(r.bucket, ""); !walk.Done(); {
			page, err := walk.Next(r.ctx)
			require.NoError(t, err)
			for _, found := range page {
				require.False(t, found.Deleting(), found.ID)
				if found.Published() {
					published = append(published, found.ID.Dir())
					m, err := segment.ReadManifest(r.ctx, r.bucket, found.ID)
					require.NoError(t, err)
					stored, err := segment.Open(r.bucket, m, keys, new(limit.Quota))
					require.NoError(t, err)
					require.NoError(t, stored.Verify(r.ctx, nil))
				}
			}
		}
		require.ElementsMatch(t, published, listed)
		state, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
		require.NoError(t, err)
		for _, p := range state.Partitions {
			if p.Hosted {
				offsets, err := r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: p.Topic, Partition: p.Partition})
				require.NoError(t, err)
				r.consume(t, p.Topic, p.Partition, offsets.LogStartOffset, offsets.LogEndOffset)
			}
		}
	})
}

func dirOf(m *pb.RemoteLogSegmentMetadata) string {
	id, _ := ids.ParseSegmentID(m.RemoteLogSegmentId)
	return id.Dir()
}

// path returns the file that holds one of a segment's objects.
func (r *rig) path(m *pb.RemoteLogSegmentMetadata, name string) string {
	return filepath.Join(r.storeDir, dirOf(m), name)
}

// objects lists the keys and unfinished uploads, but for the states of hosted logs.
func (r *rig) objects() (keys []string) {
	listing, err := r.bucket.List(r.ctx, listAll)
	require.NoError(r.t, err)
	for _, object := range listing.Objects {
		// A journal keeps its fences, its fillers and its newest entry, but no records.
		if strings.HasPrefix(object.Key, tail.Prefix) {
			if content, _ := os.ReadFile(filepath.Join(r.storeDir, object.Key)); !bytes.Contains(content, []byte(`"block"`)) {
				continue
			}
		}
		keys = append(keys, object.Key)
	}
	uploads, err := r.bucket.ListUploads(r.ctx, listAllUploads)
	require.NoError(r.t, err)
	for _, upload := range uploads {
		keys = append(keys, "upload of "+upload.Key)
	}
	return slices.DeleteFunc(keys, func(key string) bool { return strings.Contains(key, "/hosted/") || strings.HasPrefix(key, "!probe/") })
}

// write puts a file under segment.roots, and returns its path.
func (r *rig) write(name string, content []byte) string {
	path := filepath.Join(r.src, name)
	require.NoError(r.t, os.MkdirAll(filepath.Dir(path), 0o700))
	require.NoError(r.t, os.WriteFile(path, content, 0o600))
	return path
}

// writeLog makes a segment of partition 0 of a topic, in a directory of its own.
func (r *rig) writeLog(topic string, start int64, log []byte) string {
	dir := filepath.Join(ids.NewID().String(), topic+"-0")
	r.write(filepath.Join(dir, "partition.metadata"), []byte("version: 0\ntopic_id: "+topicID))
	return r.write(filepath.Join(dir, fmt.Sprintf("%020d.log", start)), log)
}

func newID(topic string) *pb.RemoteLogSegmentId {
	return &pb.RemoteLogSegmentId{Topic: topic, TopicId: topicID, Id: ids.NewID().String()}
}

// sized describes about that many MiB, in batches of 64 KiB.
func sized(start int64, mebibytes float64) testlog.Log {
	return testlog.Log{Start: start, Batches: int(mebibytes * 16), ValueSize: 64<<10 - 80}
}

func requireCode(t require.TestingT, want codes.Code, err error, mentions ...string) {
	if h, ok := t.(*testing.T); ok {
		h.Helper()
	}
	require.Equal(t, want, status.Code(err), "%v", err)
	for _, text := range mentions {
		require.ErrorContains(t, err, text)
	}
}

func flipByte(t *testing.T, path string, position int64) {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	content[position] ^= 1
	require.NoError(t, os.WriteFile(path, content, 0o600))
}

func errOf[T any](_ T, err error) error { return err }

func itoa[N int | int64](n N) string { return fmt.Sprint(n) }
