package release_test

import (
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

var writeFixtures = flag.String("write-fixtures", "", "first write the fixtures of this `release`, such as v1.2.3")

const fixturesDir = "testdata/fixtures"

// contents is a fixture's contents.json, which says what the release stored. Its digests are SHA-256.
type contents struct {
	Segments []storedSegment
	// Untiered describes the hosted log's newest records, which are only on its disk.
	Untiered                   span
	LogStart, LocalStart       int64
	Settings                   map[string]map[string]string // by topic, or "" for the sidecar
	UnfinishedDelete           storedSegment
	UnfinishedCopy, CopySource string // a segment's id, and its file under broker/
}

type storedSegment struct {
	Coding   string
	Metadata json.RawMessage
	Log      string
	Indexes  map[string]string
	Records  span
}

// span describes the records from offset Start up to End, which is not included.
type span struct {
	Topic      string
	Start, End int64
	Digest     string
}

func digest(data []byte) string { return fmt.Sprintf("%x", sha256.Sum256(data)) }

func spanOf(topic string, records []batch.Record) span {
	var text []byte
	for _, r := range records {
		text = fmt.Appendf(text, "%d %d %x %x", r.Offset, r.Timestamp, r.Key, r.Value)
		for _, header := range r.Headers {
			text = fmt.Appendf(text, " %x=%x", header.Key, header.Value)
		}
		text = append(text, '\n')
	}
	return span{topic, records[0].Offset, records[len(records)-1].Offset + 1, digest(text)}
}

func (s storedSegment) metadata(t *testing.T) *pb.RemoteLogSegmentMetadata {
	m := new(pb.RemoteLogSegmentMetadata)
	require.NoError(t, protojson.Unmarshal(s.Metadata, m))
	return m
}

// TestFixtures opens what each release wrote. When it fails, fix the code and not the fixture.
func TestFixtures(t *testing.T) {
	t.Parallel()
	if *writeFixtures != "" {
		require.Regexp(t, `^v\d[\w.-]*$`, *writeFixtures)
		writeFixture(t, filepath.Join(fixturesDir, *writeFixtures))
	}
	releases, err := filepath.Glob(filepath.Join(fixturesDir, "v*"))
	require.NoError(t, err)
	require.NotEmpty(t, releases)
	for _, release := range releases {
		for name, check := range map[string]func(fixture){
			"whole": checkWhole, "without metadata.db": checkWithoutMetadata, "the bucket alone": checkBucketAlone,
		} {
			t.Run(filepath.Base(release)+"/"+name, func(t *testing.T) {
				t.Parallel()
				f := fixture{t: t, dir: t.TempDir()}
				require.NoError(t, os.CopyFS(f.dir, os.DirFS(release)))
				require.NoError(t, json.Unmarshal(readFile(t, f.dir, "contents.json"), &f.contents))
				require.NotEmpty(t, f.Segments)
				check(f)
			})
		}
	}
}

// fixture is a copy of one release's files.
type fixture struct {
	contents
	t   *testing.T
	dir string
}

func (f fixture) path(name string) string { return filepath.Join(f.dir, name) }

func (f fixture) start(dataDir string, settings ...string) *sidecar {
	return start(f.t, noStore, dataDir,
		append(settings, "store.encryption.keyring="+f.path("test-only.keyring"), "segment.roots="+f.path("broker"))...)
}

func checkWhole(f fixture) {
	t, deleting := f.t, f.UnfinishedDelete.metadata(f.t).RemoteLogSegmentId
	// Only metadata.db knows of the unfinished work, which a read-only sidecar leaves as it is.
	s := f.start(f.path("data"), "store.read.only=true")
	listed, err := s.ListSegments(t.Context(), &pb.ListSegmentsRequest{Topic: deleting.Topic})
	require.NoError(t, err)
	states := map[string]pb.RemoteLogSegmentState{}
	for _, m := range listed.Segments {
		states[m.RemoteLogSegmentId.Id] = m.State
	}
	require.Equal(t, pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_DELETE_SEGMENT_STARTED, states[deleting.Id])
	require.Equal(t, pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_STARTED, states[f.UnfinishedCopy])
	s.stop()

	s = f.start(f.path("data"))
	f.checkSegments(s, f.Segments...)
	f.checkHostedLog(s)
	await(t, func(c *assert.CollectT) {
		require.NoFileExists(c,
			filepath.Join(f.path("data/remote"), deleting.Topic, deleting.TopicId, "0", deleting.Id, "segment.log"))
	})
	// The same file must still get the same id.
	copied, err := s.copy(&pb.CopySegmentRequest{LogPath: f.path("broker/" + f.CopySource)})
	require.NoError(t, err)
	require.Equal(t, f.UnfinishedCopy, copied.RemoteLogSegmentId.Id)
}

func checkWithoutMetadata(f fixture) {
	require.NoError(f.t, os.Remove(f.path("data/metadata.db")))
	s := f.start(f.path("data"))
	f.checkSegments(s, append(f.Segments, f.UnfinishedDelete)...)
	f.checkHostedLog(s)
}

func checkBucketAlone(f fixture) {
	store := "store.url=file://" + f.path("data/remote")
	f.checkSegments(f.start(f.t.TempDir(), store), append(f.Segments, f.UnfinishedDelete)...)
	run(f.t, f.t.TempDir(), testenv.Binary(f.t), "verify", "--deep", "--set", store, "--set",
		"store.encryption.keyring="+f.path("test-only.keyring"))
}

func (f fixture) checkSegments(s *sidecar, segments ...storedSegment) {
	t := f.t
	for _, want := range segments {
		m := want.metadata(t)
		id := m.RemoteLogSegmentId
		about := fmt.Sprintf("the %s segment of %s at %d", want.Coding, id.Topic, m.StartOffset)
		found, err := s.FindSegment(t.Context(), &pb.FindSegmentRequest{Topic: id.Topic, Offset: m.EndOffset})
		require.NoError(t, err, about)
		require.True(t, proto.Equal(m, found.Metadata), "%s\nwant %v\ngot  %v", about, m, found.Metadata)
		log, err := s.read(id)
		require.NoError(t, err, about)
		require.Equal(t, want.Log, digest(log), about)
		require.Equal(t, want.Indexes, s.indexDigests(id), about)
		s.checkRecords(want.Records)
	}
}

func (f fixture) checkHostedLog(s *sidecar) {
	t, topic := f.t, f.Untiered.Topic
	s.checkRecords(f.Untiered)
	offsets, err := s.ListOffsets(t.Context(), &pb.ListOffsetsRequest{Topic: topic})
	require.NoError(t, err)
	require.Equal(t, []int64{f.LogStart, f.LocalStart, f.Untiered.End},
		[]int64{offsets.LogStartOffset, offsets.LocalLogStartOffset, offsets.LogEndOffset})
	for topic, want := range f.Settings {
		described, err := s.DescribeConfigs(t.Context(), &pb.DescribeConfigsRequest{Topic: topic})
		require.NoError(t, err)
		got := map[string]string{}
		for _, entry := range described.Configs {
			got[entry.Name] = entry.Value
		}
		require.Subset(t, got, want)
	}

	// The sidecar must still own the log, so that it can append to it and tier it.
	s.append(topic, noisyBatches(0, 1, 10))
	s.roll(topic)
	require.Equal(t, f.Untiered.Start, s.awaitSegment(topic, f.Untiered.End).StartOffset)
}

// checkRecords reads a span and compares it. It also seeks to the span's last record, by offset and by time.
func (s *sidecar) checkRecords(want span) {
	var records []batch.Record
	for next := want.Start; next < want.End; {
		batches := s.fetch(want.Topic, next)
		require.NotEmpty(s.t, batches, "%s at offset %d", want.Topic, next)
		for len(batches) > 0 && next < want.End {
			header, err := batch.Verify(batches[:batchSize(s.t, batches)])
			require.NoError(s.t, err)
			for record, err := range batch.Records(batches[:header.Size]) {
				require.NoError(s.t, err)
				records = append(records, record)
			}
			batches, next = batches[header.Size:], header.LastOffset()+1
		}
	}
	require.Equal(s.t, want, spanOf(want.Topic, records))

	last := records[len(records)-1]
	header, err := batch.ParseHeader(s.fetch(want.Topic, last.Offset))
	require.NoError(s.t, err)
	require.Equal(s.t, last.Offset, header.LastOffset())
	found, err := s.ListOffsets(s.t.Context(), &pb.ListOffsetsRequest{Topic: want.Topic, TimestampMs: &last.Timestamp})
	require.NoError(s.t, err)
	require.Equal(s.t, &last.Offset, found.Offset)
}

func batchSize(t *testing.T, batches []byte) int64 {
	header, err := batch.ParseHeader(batches)
	require.NoError(t, err)
	return header.Size
}

// indexDigests returns the digest of each index that the segment has, by the index's type.
func (s *sidecar) indexDigests(id *pb.RemoteLogSegmentId) map[string]string {
	digests := map[string]string{}
	for kind := pb.IndexType(1); pb.IndexType_name[int32(kind)] != ""; kind++ {
		replies, err := receiveAll(s.ReadIndex(s.t.Context(), &pb.ReadIndexRequest{SegmentId: id, Type: kind}))
		if status.Code(err) != codes.NotFound {
			require.NoError(s.t, err)
			digests[kind.String()] = digest(joinData(replies))
		}
	}
	return digests
}
