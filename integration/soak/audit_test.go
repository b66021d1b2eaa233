package soak

import (
	"cmp"
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/repair"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/tail"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func (s *soak) gc(args ...string) (report repair.GCReport) {
	assert.NoError(s.t,
		json.Unmarshal(s.output(s.repair(append([]string{"gc", "--json", "--grace", "0"}, args...)...)), &report))
	return report
}

// audit starts a last sidecar with no faults, lets it finish all work, and then checks every record and object.
func (s *soak) audit() {
	proc := s.start("the last run", plan{compression: "none", driver: "aws", encrypted: true})
	defer proc.end()
	r := s.random("the last run")
	var dirs []string
	for _, b := range s.brokers {
		s.await(proc, "the calls for "+b.partition.String(), func() string {
			if !b.idle() {
				b.retry(proc, r)
				return "one is unanswered"
			}
			return ""
		})
		for _, h := range b.stored {
			require.True(s.t, b.read(proc, h, 0, int64(len(h.content))))
			dirs = append(dirs, h.id.Dir())
		}
	}
	// From here on the Kafka producer's logs are treated as the others are, so gRPC appends to them too.
	s.kafka.finish(proc)
	s.logs = append(s.logs, s.kafka.logs...)
	for _, h := range s.logs {
		h.produce(proc, r)
		require.Equal(s.t, h.tried.Load(), h.acked.Load())
		_, err := proc.log.Roll(proc, &pb.RollRequest{Topic: h.topic, Partition: h.partition})
		require.NoError(s.t, err)
	}
	for _, h := range s.logs {
		var own []string
		var start int64
		s.await(proc, "the tiering of "+h.name(),
			func() (missing string) { own, start, missing = h.tiered(proc); return missing })
		dirs = append(dirs, own...)
		for offset, next := start, int64(0); offset < h.acked.Load(); offset = next {
			next = h.fetch(proc, offset, 8<<20)
			require.Greater(s.t, next, offset, h.name())
		}
		s.count("records read back at the end", h.acked.Load()-start)
	}
	s.await(proc, "the trimming of the journal", s.recordsInTails)
	proc.end()

	var verified repair.VerifyReport
	require.NoError(s.t, json.Unmarshal(s.output(s.repair("verify", "--deep", "--json")), &verified))
	assert.EqualValues(s.t, len(dirs), verified.Segments)
	s.count("segments verified at the end", verified.Segments)
	s.count("leftovers removed by gc at the end", int64(len(s.gc("--delete").Leftovers)))
	s.requireOnly(dirs)
	s.logs[0].requireRestores()
	for _, what := range []string{"store faults", "segments handed in", "records read and compared"} {
		assert.Positive(s.t, s.counts[what], what)
	}
}

// recordsInTails names a piece, or an entry that is large enough for a record.
func (s *soak) recordsInTails() (key string) {
	options := minio.ListObjectsOptions{Prefix: prefix + "/" + tail.Prefix, Recursive: true}
	for object := range s.store.Client(s.t).ListObjects(s.t.Context(), s.store.Bucket, options) {
		require.NoError(s.t, object.Err)
		if object.Size >= 1<<10 {
			key = object.Key
		}
	}
	return key
}

// await polls until check returns "". Any other result says what is still missing.
func (s *soak) await(proc *process, what string, check func() string) {
	for deadline := time.Now().Add(time.Minute); ; {
		missing := check()
		if missing == "" {
			return
		}
		if s.t.Failed() || time.Now().After(deadline) || !pause(proc, 100*time.Millisecond) {
			s.t.Fatalf("%s: %s; gc sees %+v", what, missing, s.gc())
		}
	}
}

// tiered returns the bucket directories of the log's segments, and the log's start offset. It says what is missing
// until those segments hold each offset exactly once, nothing is left on the disk, and retention has finished.
func (h *hostedLog) tiered(proc *process) (dirs []string, start int64, missing string) {
	o, ok := h.bounds(proc)
	if !ok || o.LocalLogStartOffset < o.LogEndOffset {
		return nil, 0, fmt.Sprintf("it has %v", o)
	}
	var segments []*pb.RemoteLogSegmentMetadata
	for request := (&pb.ListSegmentsRequest{Topic: h.topic, Partition: &h.partition}); ; {
		page, err := proc.segments.ListSegments(proc, request)
		require.NoError(h.soak.t, err)
		segments = append(segments, page.Segments...)
		request.PageToken = page.NextPageToken
		if request.PageToken == "" {
			break
		}
	}
	next, afterFirst := o.LogStartOffset, int64(0)
	for i, m := range segments {
		finished := m.State == pb.RemoteLogSegmentState_REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED
		if !finished || m.EndOffset < next || m.StartOffset > next || i > 0 && m.StartOffset < next {
			return nil, 0, fmt.Sprintf("offset %d should come next, in %v", next, segments[max(i-1, 0):i+1])
		}
		next = m.EndOffset + 1
		if i > 0 {
			afterFirst += m.SegmentSizeInBytes
		}
		id := m.RemoteLogSegmentId
		dirs = append(dirs, fmt.Sprintf("%s/%s/%d/%s/", id.Topic, id.TopicId, id.Partition, id.Id))
	}
	if next != o.LogEndOffset || h.topic == expiringTopic && afterFirst >= retainedBytes {
		return nil, 0, fmt.Sprintf("it has %v, and segments up to %d, with %d bytes after the first", o, next,
			afterFirst)
	}
	return dirs, o.LogStartOffset, ""
}

// requireOnly requires that the bucket has these segments, their summaries, the logs' states and no leftovers.
// It uses a plain S3 client, so that a bug in Tiercel's listing cannot hide anything.
func (s *soak) requireOnly(dirs []string) {
	missing, states, summaries := map[string]bool{}, map[string]int{}, map[string]bool{}
	for _, dir := range dirs {
		summaries[catalog.SummaryPrefix+filepath.Dir(filepath.Clean(dir))+"/summary.json.zst"] = true
		for _, name := range []string{segment.DataName, segment.IndexesName, segment.ManifestName} {
			missing[dir+name] = true
		}
	}
	client := s.store.Client(s.t)
	for object := range client.ListObjects(s.t.Context(), s.store.Bucket, minio.ListObjectsOptions{Recursive: true}) {
		require.NoError(s.t, object.Err)
		key := strings.TrimPrefix(object.Key, prefix+"/")
		switch dir, name := filepath.Split(key); {
		case missing[key]:
			delete(missing, key)
		case summaries[key]:
			s.count("summaries of partitions with many segments", 1)
		case strings.Contains(dir, "/hosted/") && states[dir] < 2:
			states[dir]++
		case strings.HasPrefix(key, tail.Prefix) && object.Size < 1<<10:
			s.count("entries that stay in the journal, with no records", 1)
		case strings.HasPrefix(name, "collecting-") && time.Since(object.LastModified) < time.Hour:
			s.count("markers of killed collectors, which gc keeps for an hour", 1)
		default:
			s.t.Errorf("%s is left over", key)
		}
	}
	assert.Empty(s.t, missing)
	// Each log has a series of states, and so has each topic.
	series := map[string]bool{}
	for _, h := range s.logs {
		series[fmt.Sprintf("%s/hosted/%d/", h.topic, h.partition)], series[h.topic+"/hosted/topic/"] = true, true
	}
	assert.Equal(s.t, slices.Sorted(maps.Keys(series)), slices.Sorted(maps.Keys(states)))
	for upload := range client.ListIncompleteUploads(s.t.Context(), s.store.Bucket, "", true) {
		s.t.Errorf("an upload is left over: %s", cmp.Or(upload.Key, fmt.Sprint(upload.Err)))
	}
}

func (h *hostedLog) requireRestores() {
	s := h.soak
	s.output(s.repair("restore", "--topic", h.topic, "--partition", fmt.Sprint(h.partition), "--to", "restored"))
	paths, err := filepath.Glob(filepath.Join(s.dir, "restored", h.name(), "*.log"))
	require.NoError(s.t, err)
	var next int64
	for _, path := range slices.Sorted(slices.Values(paths)) {
		batches, err := os.ReadFile(path)
		require.NoError(s.t, err)
		next, err = h.compare(batches, next)
		require.NoError(s.t, err, path)
	}
	require.Equal(s.t, h.acked.Load(), next)
}
