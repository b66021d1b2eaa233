package sidecar

import (
	"bytes"
	"os"
	"path/filepath"
	"slices"
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	grpcmetadata "google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestCopyByPathWorksOutTheRest(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	log := append(testlog.Log{Start: 500, Batches: 10, PerBatch: 3, Epoch: 2}.Bytes(), testlog.Log{Start: 530, Batches: 5, Epoch: 4}.Bytes()...)
	path := r.write("my-topic-7/00000000000000000500.log", log)
	r.write("my-topic-7/partition.metadata", []byte("\ufeffversion: 0\r\ntopic_id: "+topicID+"\r\n"))
	r.write("my-topic-7/00000000000000000500.index", []byte("offsets"))
	r.write("my-topic-7/00000000000000000500.timeindex", nil)
	r.write("my-topic-7/00000000000000000500.snapshot", []byte("of the segment before"))
	r.write("my-topic-7/00000000000000000535.snapshot", []byte("producers"))
	r.write("my-topic-7/leader-epoch-checkpoint", []byte("0\n3\n2 0\n4 530\n5 900\n"))

	m := r.copy(path)
	id := m.RemoteLogSegmentId
	assert.Equal(t, []any{"my-topic", topicID, int32(7)}, []any{id.Topic, id.TopicId, id.Partition})
	assert.Equal(t, []int64{500, 534, testlog.FirstTimestamp + 5340, int64(len(log))}, []int64{m.StartOffset, m.EndOffset, m.MaxTimestampMs, m.SegmentSizeInBytes})
	assert.Equal(t, map[int32]int64{2: 500, 4: 530}, m.SegmentLeaderEpochs)
	assert.Equal(t, metadata.CopyFinished, m.State)
	assert.True(t, m.TxnIdxEmpty)
	object, err := os.ReadFile(r.path(m, segment.DataName))
	require.NoError(t, err)
	assert.Equal(t, log, object)
	for kind, want := range map[pb.IndexType]string{
		pb.IndexType_INDEX_TYPE_OFFSET: "offsets", pb.IndexType_INDEX_TYPE_TIMESTAMP: "",
		pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT: "producers", pb.IndexType_INDEX_TYPE_LEADER_EPOCH: "0\n2\n2 0\n4 530\n",
	} {
		got, err := r.readIndex(m, kind)
		require.NoError(t, err)
		assert.Equal(t, want, string(got))
	}

	r.steps.set(nil)
	assert.Equal(t, m.String(), r.copy(path).String())
	assert.Zero(t, r.steps.count("put", ""))
	r.restartWithoutMetadata()
	assert.Equal(t, m.String(), r.copy(path).String())
	assert.Len(t, r.objects(), 3)
}

func TestIndexesThatWereNotHandedInAreNotFound(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	m := r.copy(r.write("bare-0/segment.log", hundred(3).Bytes()))
	assert.EqualValues(t, 300, m.StartOffset)
	for kind := range segment.IndexNames {
		_, err := r.readIndex(m, kind)
		requireCode(t, codes.NotFound, err)
	}
	_, err := r.readIndex(m, 99)
	requireCode(t, codes.InvalidArgument, err, "type")
	r.requireRecords("bare", 0, 300, 400)
}

func TestCopyReadsOnlyRegularFilesUnderTheRoots(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	outside := filepath.Join(t.TempDir(), "t-0")
	require.NoError(t, os.Mkdir(outside, 0o700))
	secret := filepath.Join(outside, "00000000000000000000.log")
	require.NoError(t, os.WriteFile(secret, hundred(0).Bytes(), 0o600))
	good := r.writeLog("t", 0, hundred(0).Bytes())
	dir := filepath.Dir(good)
	relative, err := filepath.Rel(dir, secret)
	require.NoError(t, err)
	require.NoError(t, os.Symlink(secret, dir+"/absolute.log"))
	require.NoError(t, os.Symlink(relative, dir+"/relative.log"))
	require.NoError(t, os.Symlink(outside+"/absent", dir+"/dangling.log"))
	require.NoError(t, os.Symlink(outside, r.src+"/t-1"))
	require.NoError(t, syscall.Mkfifo(dir+"/pipe.log", 0o600))

	for path, want := range map[string]codes.Code{
		secret: codes.PermissionDenied, outside + "/absent.log": codes.PermissionDenied, r.src + "-sibling/x.log": codes.PermissionDenied,
		dir + "/" + relative: codes.PermissionDenied, dir + "/absolute.log": codes.PermissionDenied, dir + "/relative.log": codes.PermissionDenied,
		dir + "/dangling.log": codes.PermissionDenied, r.src + "/t-1/" + filepath.Base(secret): codes.PermissionDenied, "t-0/x.log": codes.PermissionDenied,
		dir + "/absent.log": codes.NotFound, dir: codes.InvalidArgument, dir + "/pipe.log": codes.InvalidArgument, "": codes.InvalidArgument,
		dir + "/a\x00b": codes.InvalidArgument, r.write("t-2/empty.log", nil): codes.InvalidArgument,
		r.write("no partition/x.log", hundred(0).Bytes()): codes.InvalidArgument, r.write("bad topic-0/x.log", hundred(0).Bytes()): codes.InvalidArgument,
	} {
		_, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: path})
		assert.Equal(t, want, status.Code(err), "%q: %v", path, err)
	}
	_, err = r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: good, Indexes: []*pb.SegmentIndex{
		{Type: pb.IndexType_INDEX_TYPE_OFFSET, Source: &pb.SegmentIndex_Path{Path: secret}},
	}})
	requireCode(t, codes.PermissionDenied, err)
	require.NoError(t, os.Symlink(secret, dir+"/00000000000000000000.index"))
	_, err = r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: good})
	requireCode(t, codes.PermissionDenied, err)
	assert.Empty(t, r.objects())
	assert.Empty(t, r.list(t, ""))

	require.NoError(t, os.Symlink(good, dir+"/inside.log"))
	r.copy(dir + "/inside.log")
}

func TestCopyChecksTheSourceAndLeavesNothingIfItIsWrong(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	log := sized(100, 6).Bytes()
	path := r.writeLog("t", 100, log)
	for field, given := range map[string]*pb.RemoteLogSegmentMetadata{
		"segment_size_in_bytes":         {SegmentSizeInBytes: 5},
		"start_offset is 90":            {StartOffset: 90},
		"start_offset is 101":           {StartOffset: 101},
		"end_offset is 150":             {EndOffset: 150},
		"end_offset is 9999":            {EndOffset: 9999},
		"max_timestamp_ms":              {MaxTimestampMs: 5},
		"segment_leader_epochs":         {SegmentLeaderEpochs: map[int32]int64{1: 150, 2: 120}},
		"custom_metadata has 100000 by": {CustomMetadata: make([]byte, 100_000)},
		"topic_id":                      {RemoteLogSegmentId: &pb.RemoteLogSegmentId{Topic: "t", TopicId: "../x"}},
	} {
		_, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: path, Metadata: given})
		requireCode(t, codes.InvalidArgument, err, field)
	}
	size := len(log) / 96
	damaged := bytes.Clone(log)
	damaged[90*size+1000] ^= 1
	for position, content := range map[int][]byte{90 * size: damaged, 95 * size: log[:len(log)-1], len(log): append(bytes.Clone(log), log[:size]...)} {
		_, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: r.writeLog("t", 100, content)})
		requireCode(t, codes.DataLoss, err, "00000000000000000100.log", "position "+itoa(position))
	}
	assert.Empty(t, r.objects())
	assert.Empty(t, r.list(t, ""))
}

func TestTheSameIDWithOtherContentAlreadyExists(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	given := &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID("t")}
	other := hundred(0)
	other.Epoch = 1
	m, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: r.writeLog("t", 0, hundred(0).Bytes()), Metadata: given})
	require.NoError(t, err)
	for _, sidecar := range []*rig{r, r.neighbour("remote.refresh.pages.per.pass=0")} {
		_, err = sidecar.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: r.writeLog("t", 0, other.Bytes()), Metadata: given})
		requireCode(t, codes.AlreadyExists, err)
		sidecar.requireContent(m, hundred(0).Bytes())
	}
}

func TestUploadSegment(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	log, index := sized(0, 6).Bytes(), testlog.Value(0, 0, 3*mib/2, false)
	given := &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID("t"), SegmentSizeInBytes: int64(len(log)), BrokerId: 3, CustomMetadata: []byte{1}}
	for mention, sent := range map[string][]byte{"has more": append(bytes.Clone(log), 0), "has 1000 bytes": log[:1000]} {
		_, err := r.upload(given, sent)
		requireCode(t, codes.InvalidArgument, err, mention)
	}
	_, err := r.upload(nil, log)
	requireCode(t, codes.InvalidArgument, err)
	assert.Empty(t, r.objects())

	kind := pb.IndexType_INDEX_TYPE_TRANSACTION
	m, err := r.upload(given, log, &pb.IndexData{Type: kind, Data: index[:mib]}, &pb.IndexData{Type: kind, Data: index[mib:]})
	require.NoError(t, err)
	assert.Equal(t, []any{int64(95), int32(3), []byte{1}, false}, []any{m.EndOffset, m.BrokerId, m.CustomMetadata, m.TxnIdxEmpty})
	r.requireContent(m, log)
	got, err := r.readIndex(m, kind)
	require.NoError(t, err)
	assert.True(t, bytes.Equal(index, got))
}

func TestReadSegmentIsAByteRangeUnderTheCap(t *testing.T) {
	t.Parallel()
	r := newRig(t, "fetch.max.bytes=1500000")
	log := sized(0, 3).Bytes()
	m, size := r.copy(r.writeLog("t", 0, log)), int64(len(log))
	for _, c := range []struct {
		start, end int64
		length     *int64
	}{{0, 1500000, nil}, {mib - 1, mib + 1, new(int64(2))}, {size - 5, size, new(int64(1) << 62)}, {size, size, nil}, {7, 7, new(int64(0))}} {
		messages, err := drain(r.ReadSegment(r.ctx, &pb.ReadSegmentRequest{SegmentId: m.RemoteLogSegmentId, StartPosition: c.start, Length: c.length}))
		require.NoError(t, err)
		got := []byte{}
		for i, message := range messages {
			got = append(got, message.Data...)
			assert.Equal(t, i == len(messages)-1, message.NextPosition != nil)
		}
		assert.True(t, bytes.Equal(log[c.start:c.end], got))
		last := messages[len(messages)-1]
		assert.Equal(t, []int64{c.end, size}, []int64{*last.NextPosition, *last.SegmentSizeInBytes})
	}
	_, err := r.read(r.ctx, m, size+1, nil)
	requireCode(t, codes.OutOfRange, err, "0 to "+itoa(size))
	_, err = r.read(r.ctx, m, -1, nil)
	requireCode(t, codes.InvalidArgument, err, "start_position")
	_, err = r.read(r.ctx, &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID("t")}, 0, nil)
	requireCode(t, codes.NotFound, err)
}

func TestListFindAndDescribe(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	third := r.handIn("t", testlog.Log{Start: 20, Batches: 10, Epoch: 3})
	first := r.handIn("t", testlog.Log{Start: 0, Batches: 10, Epoch: 1})
	second := r.handIn("t", testlog.Log{Start: 10, Batches: 5, Epoch: 1}, testlog.Log{Start: 15, Batches: 5, Epoch: 3})
	r.handIn("t2", hundred(0))

	var starts []int64
	for request := (&pb.ListSegmentsRequest{Topic: "t", Partition: new(int32(0)), PageSize: 2}); ; {
		page, err := r.ListSegments(r.ctx, request)
		require.NoError(t, err)
		for _, m := range page.Segments {
			starts = append(starts, m.StartOffset)
		}
		if request.PageToken = page.NextPageToken; page.NextPageToken == "" {
			break
		}
	}
	assert.Equal(t, []int64{0, 10, 20}, starts)
	page, err := r.ListSegments(r.ctx, &pb.ListSegmentsRequest{LeaderEpoch: new(int32(3))})
	require.NoError(t, err)
	assert.Len(t, page.Segments, 2)
	_, err = r.ListSegments(r.ctx, &pb.ListSegmentsRequest{PageToken: "made-up"})
	requireCode(t, codes.InvalidArgument, err, "page_token")

	find := func(offset int64, epoch *int32) (string, error) {
		reply, err := r.FindSegment(r.ctx, &pb.FindSegmentRequest{Topic: "t", Offset: offset, LeaderEpoch: epoch})
		return reply.GetMetadata().GetRemoteLogSegmentId().GetId(), err
	}
	for offset, want := range map[int64]*pb.RemoteLogSegmentMetadata{0: first, 9: first, 14: second, 15: second, 29: third} {
		got, err := find(offset, nil)
		require.NoError(t, err)
		assert.Equal(t, want.RemoteLogSegmentId.Id, got)
	}
	_, err = find(14, new(int32(1)))
	require.NoError(t, err)
	_, err = find(15, new(int32(1)))
	requireCode(t, codes.NotFound, err)
	_, err = find(30, nil)
	requireCode(t, codes.NotFound, err)

	assert.Equal(t, metadata.DeleteFinished, r.delete(third.RemoteLogSegmentId))
	assert.Equal(t, metadata.DeleteFinished, r.delete(third.RemoteLogSegmentId))
	_, err = r.GetSegment(r.ctx, &pb.GetSegmentRequest{SegmentId: third.RemoteLogSegmentId})
	requireCode(t, codes.NotFound, err)
	d, err := r.DescribePartition(r.ctx, &pb.DescribePartitionRequest{Topic: "t"})
	require.NoError(t, err)
	assert.Equal(t, []int64{0, 19, 2, first.SegmentSizeInBytes + second.SegmentSizeInBytes}, []int64{*d.StartOffset, *d.EndOffset, d.SegmentCount, d.SizeInBytes})
	assert.Equal(t, map[int32]int64{1: 14, 3: 29}, d.HighestOffsetByEpoch)
}

func TestTopicsThatShareANameNeedTheirID(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.handIn("t", hundred(0))
	newer := newID("t")
	newer.TopicId = "00000000-0000-0000-0000-000000000009"
	m, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: r.writeLog("t", 100, hundred(1).Bytes()), Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newer}})
	require.NoError(t, err)
	assert.Equal(t, ids.ID{15: 9}.String(), m.RemoteLogSegmentId.TopicId)

	_, err = r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "t"})
	requireCode(t, codes.InvalidArgument, err, topicID, m.RemoteLogSegmentId.TopicId)
	_, err = r.DeletePartition(r.ctx, &pb.DeletePartitionRequest{Topic: "t"})
	requireCode(t, codes.InvalidArgument, err, "topic_id")
	_, err = r.neighbour().DeletePartition(r.ctx, &pb.DeletePartitionRequest{Topic: "t", TopicId: topicID})
	require.NoError(t, err)
	r.eventually(func(t *assert.CollectT) {
		assert.Len(t, r.objects(), 3)
		assert.Equal(t, [3]int64{100, 200, 200}, r.offsets(t, "t"))
	})
}

func TestACallerIsNeverShownASizeItCannotHold(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	path := r.writeLog("t", 0, hundred(0).Bytes())
	m := r.copy(path)
	id := m.RemoteLogSegmentId
	calls := func(most string) []error {
		ctx := grpcmetadata.AppendToOutgoingContext(r.ctx, maxSegmentHeader, most)
		return []error{
			errOf(r.GetSegment(ctx, &pb.GetSegmentRequest{SegmentId: id})), errOf(r.ListSegments(ctx, &pb.ListSegmentsRequest{})),
			errOf(r.FindSegment(ctx, &pb.FindSegmentRequest{Topic: "t"})), errOf(r.read(ctx, m, 0, nil)),
			errOf(r.tryCopy(ctx, &pb.CopySegmentRequest{LogPath: path})), errOf(r.DeleteSegment(ctx, &pb.DeleteSegmentRequest{SegmentId: id})),
		}
	}
	for _, err := range calls(itoa(hundredBytes - 1)) {
		requireCode(t, codes.FailedPrecondition, err, itoa(hundredBytes), maxSegmentHeader)
	}
	for _, err := range calls("2GiB") {
		requireCode(t, codes.InvalidArgument, err, maxSegmentHeader)
	}
	for _, err := range calls(itoa(hundredBytes)) {
		require.NoError(t, err)
	}
}

func TestAnEmptySegmentIsStoredWithItsOffsets(t *testing.T) {
	r := newRig(t)
	r.handIn("t", testlog.Log{Batches: 10, Epoch: 4})
	given := &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID("t"), StartOffset: 10}
	requireCode(t, codes.InvalidArgument, errOf(r.upload(given, nil)), "end_offset")
	given.EndOffset = 19
	requireCode(t, codes.InvalidArgument, errOf(r.upload(given, []byte("x"))), "has more")
	for range 2 {
		m, err := r.tryCopy(r.ctx, &pb.CopySegmentRequest{LogPath: r.writeLog("t", 10, nil), Metadata: given})
		require.NoError(t, err)
		assert.Equal(t, []int64{10, 19, 0}, []int64{m.StartOffset, m.EndOffset, m.SegmentSizeInBytes})
		assert.Equal(t, map[int32]int64{4: 10}, m.SegmentLeaderEpochs)
	}
	r.handIn("t", testlog.Log{Start: 20, Batches: 10, Epoch: 4})

	r.restartWithoutMetadata()
	require.Len(t, r.list(t, "t"), 3)
	data, err := r.read(r.ctx, given, 0, nil)
	require.NoError(t, err)
	assert.Empty(t, data)
	want := slices.Concat(testlog.Log{Batches: 10, Epoch: 4}.Bytes(), testlog.Log{Start: 20, Batches: 10, Epoch: 4}.Bytes())
	assert.Equal(t, want, r.fetchOne(t, "t", 0, 0).batches)
	r.delete(given.RemoteLogSegmentId)
	require.Len(t, r.list(t, "t"), 2)
}
