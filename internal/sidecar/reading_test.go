package sidecar

import (
	"bytes"
	"context"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"runtime"
	"runtime/pprof"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func isDownload(s step) bool { return s.is("get", segment.DataName) }

func TestADownloadOutlivesCallersThatGiveUp(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	m := r.handIn("t", hundred(0))
	arrived, release := r.steps.hold(isDownload)
	ctx, cancel := context.WithCancel(r.ctx)
	first, second := make(chan error), make(chan error)
	go func() { first <- errOf(r.read(ctx, m, 0, nil)) }()
	<-arrived
	go func() { second <- errOf(r.read(r.ctx, m, 0, nil)) }()
	cancel()
	requireCode(t, codes.Canceled, <-first)
	for range 3 {
		ctx, cancel := context.WithTimeout(r.ctx, 50*time.Millisecond)
		require.Error(t, errOf(r.read(ctx, m, 0, nil)))
		cancel()
	}
	release()
	require.NoError(t, <-second)
	r.requireContent(m, hundred(0).Bytes())
	assert.Equal(t, 1, r.steps.count("get", segment.DataName))
}

func TestReadAheadIsOnlyForSequentialReaders(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	first, second := r.handIn("t", sized(0, 24)), r.handIn("t", sized(24*16, 2))
	r.steps.set(nil)
	for _, chunk := range []int64{20, 3, 11, 15, 7} {
		require.NoError(t, errOf(r.read(r.ctx, first, chunk*mib, new(int64(mib)))))
	}
	assert.Equal(t, 5, r.steps.count("get", segment.DataName))

	r.restart()
	r.steps.set(nil)
	for chunk := range int64(24) {
		require.NoError(t, errOf(r.read(r.ctx, first, chunk*mib, new(int64(mib)))))
	}
	r.eventually(func(t *assert.CollectT) { assert.Equal(t, 1, r.steps.count("get", dirOf(second)+segment.DataName)) })
	assert.LessOrEqual(t, r.steps.count("get", dirOf(first)+segment.DataName), 8)
}

func dirBytes(dir string) (total int64) {
	_ = filepath.WalkDir(dir, func(_ string, entry fs.DirEntry, err error) error {
		if err == nil {
			if info, err := entry.Info(); err == nil && !entry.IsDir() {
				total += info.Size()
			}
		}
		return nil
	})
	return total
}

func TestTinyCachesUnderManyReadersGiveTheRightBytes(t *testing.T) {
	t.Parallel()
	const segments, perSegment = 5, 40
	r := newRig(t, "cache.memory.bytes=4MiB", "cache.disk.bytes=5MiB", "memory.budget.bytes=16MiB")
	for n := range int64(segments) {
		r.produce("t", sized(n*perSegment, 2.5))
		r.roll("t")
	}
	r.awaitOffsets("t", 0, segments*perSegment, segments*perSegment)
	cacheDir := filepath.Join(r.dataDir, "cache")
	var readers sync.WaitGroup
	for seed := range uint64(32) {
		readers.Go(func() {
			random := rand.New(rand.NewPCG(seed, 0))
			for range 4 {
				offset := random.Int64N(segments * perSegment)
				frames, err := drain(r.Fetch(r.ctx, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "t", Offset: offset}}, MaxBytes: 70_000}))
				if !assert.NoError(t, err) {
					return
				}
				var batches []byte
				for _, frame := range frames {
					batches = append(batches, frame.Batches...)
				}
				if failure := frames[len(frames)-1].Error; failure != nil {
					assert.True(t, offset < 2*perSegment && codes.Code(failure.Code) == codes.OutOfRange, "offset %d: %v", offset, failure)
				} else {
					assert.True(t, bytes.Equal(sized(offset, 1.0/16).Bytes(), batches), "offset %d", offset)
				}
			}
		})
	}
	require.NoError(t, errOf(r.DeleteRecords(r.ctx, &pb.DeleteRecordsRequest{Topic: "t", BeforeOffset: 2 * perSegment})))
	readers.Wait()
	r.requireRecords("t", 0, 2*perSegment, segments*perSegment)
	r.stop()
	assert.InDelta(t, 4*mib, dirBytes(cacheDir), mib)

	// What a kill in mid-write or a bad disk would leave.
	files, _ := filepath.Glob(cacheDir + "/v1/*")
	for i, path := range files {
		if i%2 == 0 {
			flipByte(t, path, 1000)
		} else {
			require.NoError(t, os.Truncate(path, 4000))
		}
	}
	r.start("cache.disk.bytes=3MiB")
	assert.LessOrEqual(t, dirBytes(cacheDir), int64(3*mib))
	r.requireRecords("t", 0, 4*perSegment, segments*perSegment)
	r.restart()
	r.steps.set(nil)
	r.requireRecords("t", 0, 4*perSegment, segments*perSegment)
	assert.Zero(t, r.steps.count("get", segment.DataName), "the disk cache survives a restart")
}

func TestClientsThatStopReadingCannotKeepMemory(t *testing.T) {
	r := newRig(t, "memory.budget.bytes=32MiB", "cache.memory.bytes=16MiB", "client.stall.timeout.ms=3000")
	log := sized(0, 8).Bytes()
	m := r.copy(r.writeLog("t", 0, log))
	r.requireContent(m, log)
	heap := func() int64 {
		var stats runtime.MemStats
		runtime.GC()
		runtime.GC()
		runtime.ReadMemStats(&stats)
		return int64(stats.HeapAlloc)
	}
	before := heap()
	conn := r.dial(grpc.WithStaticStreamWindowSize(64 << 10))
	defer conn.Close()
	var stalled []pb.SegmentService_ReadSegmentClient
	for i := range int64(250) {
		stream, err := pb.NewSegmentServiceClient(conn).ReadSegment(r.ctx, &pb.ReadSegmentRequest{SegmentId: m.RemoteLogSegmentId, StartPosition: i * 1000})
		require.NoError(t, err)
		require.NoError(t, errOf(stream.Header()))
		stalled = append(stalled, stream)
	}
	// Unbounded, their frames alone would take 500 MiB. The client's own buffers take 16.
	assert.Less(t, heap()-before, int64(64*mib))
	var readers sync.WaitGroup
	for i := range int64(250) {
		readers.Go(func() {
			got, err := r.read(r.ctx, m, i*30_000, new(int64(100_000)))
			assert.True(t, bytes.Equal(log[i*30_000:][:100_000], got), err)
		})
	}
	readers.Wait()
	r.eventually(func(t *assert.CollectT) {
		messages, err := drain(r.ReadSegment(r.ctx, &pb.ReadSegmentRequest{SegmentId: m.RemoteLogSegmentId, Length: new(int64(mib))}))
		require.NoError(t, err)
		assert.Equal(t, 1, len(messages), "frames are whole again")
	})
	requireCode(t, codes.Unavailable, errOf(drain(stalled[0], nil)))
}

func TestFailedAndCancelledFetchesLeakNothing(t *testing.T) {
	r := newRig(t, "cache.memory.bytes=4MiB", "memory.budget.bytes=32MiB")
	r.produce("t", sized(0, 6))
	r.roll("t")
	r.produce("t", sized(96, 2))
	r.awaitOffsets("t", 0, 96, 128)
	r.requireRecords("t", 0, 0, 128)
	descriptors := func() int {
		entries, _ := os.ReadDir("/dev/fd")
		return len(entries)
	}
	files := descriptors()
	random := rand.New(rand.NewPCG(5, 6))
	for i := range 1000 {
		if i == 100 {
			r.steps.fail(errOutage, isDownload)
		}
		ctx, cancel := context.WithCancel(r.ctx)
		stream, err := r.Fetch(ctx, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "t", Offset: random.Int64N(140)}}, MaxWaitMs: new(int64(200_000))})
		require.NoError(t, err)
		timer := time.AfterFunc(time.Duration(random.IntN(2000))*time.Microsecond, cancel)
		_, _ = stream.Recv()
		timer.Stop()
		cancel()
	}
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) {
		var stacks bytes.Buffer
		require.NoError(t, pprof.Lookup("goroutine").WriteTo(&stacks, 1))
		assert.NotRegexp(t, `internal/(fetch|cache)\.|logService\.Fetch`, stacks.String(), "a fetch or a download still runs")
		assert.LessOrEqual(t, descriptors(), files+1)
		frames, err := drain(r.Fetch(r.ctx, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "t", Offset: 96}}, MaxBytes: mib}))
		require.NoError(t, err)
		assert.Equal(t, 1, len(frames), "the budget is whole again")
	})
}

func TestCodingsCoexistAndKeysRotate(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var logs [][]byte
	var stored []*pb.RemoteLogSegmentMetadata
	add := func(compressible bool) []byte {
		log := sized(int64(24*len(logs)), 1.5)
		log.Compressible = compressible
		path := r.writeLog("t", log.Start, log.Bytes())
		require.NoError(t, os.WriteFile(path[:len(path)-3]+"index", []byte("a secret index"), 0o600))
		logs, stored = append(logs, log.Bytes()), append(stored, r.copy(path))
		object, err := os.ReadFile(r.path(stored[len(stored)-1], segment.DataName))
		require.NoError(t, err)
		return object
	}
	add(true)
	r.restart("store.compression=zstd")
	assert.Less(t, len(add(true)), len(logs[1])/10)
	assert.True(t, bytes.Equal(add(false), logs[2]), "what does not shrink is stored as it is")
	r.encrypt()
	assert.False(t, bytes.Contains(add(false), testlog.Value(0, 72, 40, false)))
	indexes, err := os.ReadFile(r.path(stored[3], segment.IndexesName))
	require.NoError(t, err)
	assert.NotContains(t, string(indexes), "secret")
	require.NoError(t, keyring.Rotate(r.keyring))
	add(true)

	r.restart()
	for i, m := range stored {
		got, err := r.read(r.ctx, m, mib-7, new(int64(100)))
		require.NoError(t, err)
		assert.Equal(t, logs[i][mib-7:][:100], got)
		index, err := r.readIndex(m, pb.IndexType_INDEX_TYPE_OFFSET)
		require.NoError(t, err)
		assert.Equal(t, "a secret index", string(index))
	}
	assert.True(t, bytes.Equal(bytes.Join(logs, nil), r.fetchOne(t, "t", 0, 0).batches))

	keyless := r.neighbour()
	keyless.damaged = true
	requireCode(t, codes.FailedPrecondition, errOf(keyless.read(r.ctx, stored[3], 0, nil)), "store.encryption.keyring is not set")
	keyless.encrypt()
	requireCode(t, codes.FailedPrecondition, keyless.fetchOne(t, "t", 72, 0).err, "lacks")
}

// The quotas are so low that no machine is slow enough to pass by accident.
func TestQuotasHoldTransfersBackUntilTheyAreLifted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	request := r.requestFor(sized(0, 1).Bytes())
	for setting, transfer := range []func() error{
		func() error { return errOf(r.tryCopy(r.ctx, request)) },
		func() error { return errOf(r.read(r.ctx, request.Metadata, 0, nil)) },
	} {
		key := "remote.log.manager." + []string{"copy", "fetch"}[setting] + ".max.bytes.per.second"
		r.alter("", map[string]string{key: "2000"})
		outcome := make(chan error, 1)
		go func() { outcome <- transfer() }()
		select {
		case err := <-outcome:
			t.Fatalf("%s did not hold: %v", key, err)
		case <-time.After(time.Second):
		}
		require.NoError(t, errOf(r.AlterConfigs(r.ctx, &pb.AlterConfigsRequest{Delete: []string{key}})))
		require.NoError(t, <-outcome)
	}
}
