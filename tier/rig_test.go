package tier_test

import (
	"context"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/server"
	"github.com/tiercel/tiercel/tier"
)

var (
	quiet      = slog.New(slog.DiscardHandler)
	everything = localog.ReadOptions{MaxBytes: math.MaxInt64, AtLeastOne: true}
)

// sidecar is a real sidecar in this process, and a connection to it that outlasts its restarts.
type sidecar struct {
	t        *testing.T
	dataDir  string
	settings []string
	conn     *grpc.ClientConn
	stop     func()
	calls    atomic.Int64
	// before, if set, sees each call's method, and may fail it.
	before atomic.Pointer[func(method string) error]
}

func startSidecar(t *testing.T, settings ...string) *sidecar {
	s := &sidecar{t: t, dataDir: t.TempDir(), settings: settings}
	s.start()
	t.Cleanup(func() { s.stop() })
	return s
}

func (s *sidecar) start() {
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan net.Addr, 1), make(chan error, 1)
	set := append([]string{"listen=127.0.0.1:0", "data.dir=" + s.dataDir, "shutdown.timeout.ms=0"}, s.settings...)
	go func() {
		ended <- server.Run(ctx, server.Options{Set: set, Log: io.Discard, OnReady: func(a net.Addr) { ready <- a }})
	}()
	var err error
	select {
	case address := <-ready:
		s.conn, err = grpc.NewClient(address.String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	case err = <-ended:
	}
	require.NoError(s.t, err)
	s.stop = func() {
		s.stop = func() {}
		s.conn.Close()
		cancel()
		require.NoError(s.t, <-ended)
	}
}

func (s *sidecar) admit(method string) error {
	s.calls.Add(1)
	if before := s.before.Load(); before != nil {
		return (*before)(filepath.Base(method))
	}
	return nil
}

func (s *sidecar) Invoke(ctx context.Context, method string, request, reply any, opts ...grpc.CallOption) error {
	if err := s.admit(method); err != nil {
		return err
	}
	return s.conn.Invoke(ctx, method, request, reply, opts...)
}

func (s *sidecar) NewStream(
	ctx context.Context, d *grpc.StreamDesc, method string, opts ...grpc.CallOption,
) (grpc.ClientStream, error) {
	if err := s.admit(method); err != nil {
		return nil, err
	}
	return s.conn.NewStream(ctx, d, method, opts...)
}

var errDown = status.Error(codes.Unavailable, "the test has cut the connection")

// failAfter lets n more calls through.
func (s *sidecar) failAfter(n int64) {
	last := s.calls.Load() + n
	s.before.Store(new(func(string) error {
		if s.calls.Load() > last {
			return errDown
		}
		return nil
	}))
}

// partition is what the replicas of one partition share.
type partition struct {
	t      *testing.T
	id     localog.TopicID
	root   string
	bucket string
	// settings are given to each replica's sidecar, after the defaults.
	settings []string
}

func newPartition(t *testing.T, settings ...string) *partition {
	return &partition{t: t, id: localog.NewTopicID(), root: t.TempDir(), bucket: t.TempDir(), settings: settings}
}

type replica struct {
	*tier.Log
	*partition
	local   *localog.Log
	sidecar *sidecar
	dir     string
	options tier.Options
}

// replica returns a new replica with a sidecar of its own. Unless options say otherwise, it has no background passes.
func (p *partition) replica(options tier.Options) *replica {
	logs, err := os.MkdirTemp(p.root, "logs")
	require.NoError(p.t, err)
	if options.Interval == 0 {
		options.Interval = -1
	}
	options.Logger = quiet
	r := &replica{partition: p, dir: filepath.Join(logs, "orders-0"), options: options}
	r.sidecar = startSidecar(p.t, append([]string{"store.url=file://" + p.bucket, "segment.roots=" + logs}, p.settings...)...)
	r.open()
	p.t.Cleanup(func() { r.close() })
	return r
}

func (r *replica) open() {
	config := localog.DefaultConfig()
	config.Replicated, config.SegmentBytes, config.SegmentMs = true, localog.MaxSegmentBytes, math.MaxInt64
	var err error
	r.local, err = localog.OpenWithID(r.dir, r.id, localog.Options{Config: config, Logger: quiet})
	require.NoError(r.t, err)
	r.Log, err = tier.New(r.local, r.sidecar, r.options)
	require.NoError(r.t, err)
}

func (r *replica) close() {
	r.Close()
	require.NoError(r.t, r.local.Close())
}

// kill restarts the replica from its files as they are, without what closing the log would write.
func (r *replica) kill() {
	r.Close()
	require.NoError(r.t, os.CopyFS(r.dir+".image", os.DirFS(r.dir)))
	r.close()
	require.NoError(r.t, os.RemoveAll(r.dir))
	require.NoError(r.t, os.Rename(r.dir+".image", r.dir))
	r.open()
}

func (r *replica) wipe() {
	r.close()
	require.NoError(r.t, os.RemoveAll(r.dir))
	r.open()
}

// record is a record as the tests compare it. Its offset is its place in a list.
type record struct {
	value       string
	timestampMs int64
}

func (r *replica) append(records ...record) {
	list := make([]batch.Record, len(records))
	for i, record := range records {
		list[i] = batch.Record{Value: []byte(record.value), Timestamp: record.timestampMs}
	}
	_, err := r.local.Append(batch.Encode(nil, list), localog.AppendOptions{Buffered: true})
	require.NoError(r.t, err)
}

// hour returns a time long ago, which is later for a greater n.
func hour(n int) int64 { return longAgo.Add(time.Duration(n) * time.Hour).UnixMilli() }

var longAgo = time.Now().AddDate(-3, 0, 0)

// write appends n batches of one record, each dated by its offset, and returns them.
func (r *replica) write(label string, n int) (records []record) {
	for range n {
		offset := int(r.local.Offsets().End)
		records = append(records, record{fmt.Sprintf("%s %04d", label, offset), hour(offset)})
		r.append(records[len(records)-1])
	}
	return records
}

// seal writes a committed segment of n records.
func (r *replica) seal(label string, n int) []record {
	records := r.write(label, n)
	r.roll()
	r.local.AdvanceHighWatermark(math.MaxInt64)
	return records
}

func (r *replica) roll() {
	_, err := r.local.Roll()
	require.NoError(r.t, err)
}

func (r *replica) lead(epoch int32) *replica {
	require.NoError(r.t, r.Lead(epoch))
	return r
}

func (r *replica) maintain() {
	r.t.Helper()
	require.NoError(r.t, r.Maintain(r.t.Context()))
}

// fetch is one round of replication, as the manual describes it. It reports whether it got any records.
func (r *replica) fetch(leader *replica, maxBytes int64, withStart bool) (bool, error) {
	opts := localog.ReadOptions{MaxBytes: maxBytes, AtLeastOne: true, Uncommitted: true}
	found, err := leader.local.Read(r.local.Offsets().End, opts)
	if err != nil {
		return false, err
	}
	defer found.Close()
	batches, err := io.ReadAll(found)
	require.NoError(r.t, err)
	offsets := leader.Position()
	if !withStart {
		offsets.Start = 0
	}
	return len(batches) > 0, r.Replicate(batches, offsets, localog.AppendOptions{Buffered: true})
}

func (r *replica) catchUp(leader *replica) *replica {
	r.t.Helper()
	err := r.Follow(r.t.Context(), leader)
	for more := true; more && err == nil; {
		more, err = r.fetch(leader, 1<<20, true)
	}
	require.NoError(r.t, err)
	return r
}

// readFrom returns the committed records from an offset on.
func (r *replica) readFrom(offset int64, opts localog.ReadOptions) (records []record, _ error) {
	for {
		batches, next, err := r.Read(r.t.Context(), offset, opts)
		if err != nil || len(batches) == 0 {
			return records, err
		}
		for first := true; len(batches) > 0; first = false {
			h, err := batch.Verify(batches)
			require.NoError(r.t, err)
			require.GreaterOrEqual(r.t, h.LastOffset(), offset)
			if !first || h.Size < int64(len(batches)) {
				require.LessOrEqual(r.t, int64(len(batches)), opts.MaxBytes)
			}
			for got, err := range batch.Records(batches) {
				require.NoError(r.t, err)
				if got.Offset >= offset {
					records = append(records, record{string(got.Value), got.Timestamp})
				}
			}
			batches, offset = batches[h.Size:], h.LastOffset()+1
		}
		require.Equal(r.t, offset, next)
	}
}

func (r *replica) requireRecords(want []record) {
	r.t.Helper()
	got, err := r.readFrom(r.local.Offsets().Start, everything)
	require.NoError(r.t, err)
	require.Equal(r.t, want, got)
}

// remote lists the segments that the replica's sidecar knows.
func (r *replica) remote() []*pb.RemoteLogSegmentMetadata {
	request := &pb.ListSegmentsRequest{Topic: "orders", TopicId: r.id.String(), Partition: new(int32)}
	page, err := pb.NewSegmentServiceClient(r.sidecar.conn).ListSegments(r.t.Context(), request)
	require.NoError(r.t, err)
	return page.Segments
}

// remoteRanges returns the first and last offset of each remote segment that has bytes.
func (r *replica) remoteRanges() (ranges [][2]int64) {
	for _, m := range r.remote() {
		if m.SegmentSizeInBytes > 0 {
			ranges = append(ranges, [2]int64{m.StartOffset, m.EndOffset})
		}
	}
	return ranges
}

// lose removes a segment from the bucket behind the sidecars' backs, as a lifecycle rule would.
func (p *partition) lose(m *pb.RemoteLogSegmentMetadata) {
	dir := filepath.Join(p.bucket, "orders", p.id.String(), "0", m.RemoteLogSegmentId.Id)
	require.DirExists(p.t, dir)
	require.NoError(p.t, os.RemoveAll(dir))
}

// copyByHand hands a local segment to the sidecar, as a broker without this package does.
func (r *replica) copyByHand(s localog.SegmentInfo) {
	stream, err := pb.NewSegmentServiceClient(r.sidecar.conn).CopySegment(r.t.Context(), &pb.CopySegmentRequest{LogPath: s.LogPath})
	for err == nil {
		_, err = stream.Recv()
	}
	require.ErrorIs(r.t, err, io.EOF)
}
