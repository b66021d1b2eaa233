package release_test

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// The archives in this directory hold the formats that only large segments have.
const archivesDir = "testdata/archives"

// largeLog is the contents.json of large-log.tar.zst. That archive holds a data directory whose hosted log has
// two segments past 2 GiB, and so with 64-bit indexes. The first is also in the bucket, with a chunk table of
// three pages. The second is the active segment.
type largeLog struct {
	// Tiered and Active are samples of each segment's records.
	Tiered, Active []span
}

// unfinishedUpload is the contents.json of unfinished-upload.tar.zst. That archive holds the data directory of a
// sidecar that was killed during a copy: metadata.db has the journal of the parts, and the bucket has the parts.
type unfinishedUpload struct {
	// Source is the segment's file, and Log is that file's digest.
	Source, Log, SegmentID string
	Parts, PartsSent       int
}

// eachArchive unpacks every release's archive of this name, decodes its contents.json, and checks it in a subtest.
func eachArchive[Contents any](t *testing.T, name string, check func(t *testing.T, dir string, want Contents)) {
	archives, err := filepath.Glob(filepath.Join(archivesDir, "v*", name))
	require.NoError(t, err)
	require.NotEmpty(t, archives)
	for _, archive := range archives {
		t.Run(filepath.Base(filepath.Dir(archive)), func(t *testing.T) {
			var want Contents
			dir := unpack(t, archive)
			require.NoError(t, json.Unmarshal(readFile(t, dir, "contents.json"), &want))
			check(t, dir, want)
		})
	}
}

// writeArchive packs a directory and its contents.json as an archive of the release that -write-fixtures names.
func writeArchive(t *testing.T, name, dir string, contents any) {
	writeContents(t, dir, contents)
	to := filepath.Join(archivesDir, *writeFixtures)
	require.NoError(t, os.MkdirAll(to, 0o750))
	pack(t, dir, filepath.Join(to, name))
}

func TestLargeFixturesWith64BitIndexesAndSeveralTablePages(t *testing.T) {
	const name = "large-log.tar.zst"
	if testing.Short() {
		t.Skip("large test: run without -short")
	}
	if *writeFixtures != "" {
		dir := testenv.LargeDir(t, 5<<30)
		writeArchive(t, name, dir, writeLargeLog(t, dir))
	}
	eachArchive(t, name, func(t *testing.T, dir string, want largeLog) {
		require.NotEmpty(t, want.Tiered)
		samples, dataDir := append(want.Tiered, want.Active...), filepath.Join(dir, "data")
		checkIndexesAreUsedAsTheyAre(t, filepath.Join(dataDir, "logs", hostedTopic+"-0"), samples)

		s := start(t, noStore, dataDir)
		for _, sample := range samples {
			s.checkRecords(sample)
		}
		added := zeroRecord(samples[len(samples)-1].End)
		s.append(hostedTopic, encode(added))
		s.checkRecords(spanOf(hostedTopic, []batch.Record{added}))
		s.stop()

		// A sidecar with an empty disk has only the chunk table to seek by.
		store := "store.url=file://" + filepath.Join(dataDir, "remote")
		s = start(t, noStore, t.TempDir(), store)
		for _, sample := range want.Tiered {
			s.checkRecords(sample)
		}
		require.Contains(t, run(t, t.TempDir(), testenv.Binary(t), "verify", "--deep", "--set", store), "in 1 segment")
	})
}

// checkIndexesAreUsedAsTheyAre is needed because a log rebuilds an index that it cannot read, and so would
// return the right records even if the index format had changed.
func checkIndexesAreUsedAsTheyAre(t *testing.T, dir string, samples []span) {
	log, err := localog.Open(dir, localog.Options{Config: largeLogConfig()})
	require.NoError(t, err)
	require.Len(t, log.Segments(), 2)
	for _, segment := range log.Segments() {
		require.True(t, segment.WideIndexes)
	}
	for _, sample := range samples {
		found, err := log.Read(sample.Start, localog.ReadOptions{MaxBytes: 2*zeroValueBytes - 1})
		require.NoError(t, err)
		require.Equal(t, sample.Start+1, found.NextOffset())
		require.NoError(t, found.Close())
	}
	require.Zero(t, log.Stats().BytesScanned, "the log rebuilt an index, or did not trust its checkpoint")
	require.NoError(t, log.Close())
}

const (
	zeroValueBytes    = 4 << 20
	largeSegmentBytes = 2<<30 + 20<<20
)

func largeLogConfig() localog.Config {
	config := localog.DefaultConfig()
	config.SegmentBytes, config.SegmentMs = largeSegmentBytes, math.MaxInt64
	return config
}

func zeroRecord(offset int64) batch.Record {
	return batch.Record{
		Offset: offset, Timestamp: 1_700_000_000_000 + offset*1000,
		Key: fmt.Append(nil, offset), Value: make([]byte, zeroValueBytes),
	}
}

func writeLargeLog(t *testing.T, dir string) (contents largeLog) {
	const perGiB, perSegment = 1 << 30 / zeroValueBytes, largeSegmentBytes/zeroValueBytes - 1
	s := start(t, noStore, filepath.Join(dir, "data"), "store.compression=zstd")
	// Nothing may depend on the day on which the fixture is opened.
	s.alter(hostedTopic, map[string]string{
		"segment.bytes": fmt.Sprint(largeSegmentBytes), "max.message.bytes": "5MiB",
		"segment.ms": "3153600000000", "local.retention.ms": "-1",
	})
	for offset := range int64(2 * perSegment) {
		s.append(hostedTopic, encode(zeroRecord(offset)))
	}
	require.EqualValues(t, perSegment-1, s.awaitSegment(hostedTopic, 0).EndOffset)
	s.stop()

	// A page of the chunk table covers 1 GiB, so these samples cross each page's end and the 32-bit limit.
	sample := func(first int64) span {
		return spanOf(hostedTopic, []batch.Record{zeroRecord(first), zeroRecord(first + 1)})
	}
	for _, first := range []int64{0, perGiB - 1, 2*perGiB - 1, perSegment - 2} {
		contents.Tiered = append(contents.Tiered, sample(first))
		contents.Active = append(contents.Active, sample(perSegment+first))
	}
	return contents
}

func TestFixturesWithAnUnfinishedUpload(t *testing.T) {
	const name = "unfinished-upload.tar.zst"
	t.Parallel()
	if *writeFixtures != "" {
		dir := t.TempDir()
		writeArchive(t, name, dir, writeUnfinishedUpload(t, dir))
	}
	eachArchive(t, name, func(t *testing.T, dir string, want unfinishedUpload) {
		const partRequests = `tiercel_store_requests_total{operation="upload_part",result="ok"}`
		require.Positive(t, want.PartsSent)
		// The part size is now the default, so only the journal knows the size of the earlier parts.
		s := start(t, noStore, filepath.Join(dir, "data"), "segment.roots="+dir, "metrics.listen=127.0.0.1:0")
		sentByStartUpCheck := s.scrape(t).values[partRequests]
		copied, err := s.copy(&pb.CopySegmentRequest{LogPath: filepath.Join(dir, want.Source)})
		require.NoError(t, err)
		require.Equal(t, want.SegmentID, copied.RemoteLogSegmentId.Id)
		require.EqualValues(t, want.Parts-want.PartsSent, s.scrape(t).values[partRequests]-sentByStartUpCheck)
		stored, err := s.read(copied.RemoteLogSegmentId)
		require.NoError(t, err)
		require.Equal(t, want.Log, digest(stored))
	})
}

func writeUnfinishedUpload(t *testing.T, dir string) unfinishedUpload {
	const partBytes, parts, partsSent = 5 << 20, 4, 2
	log := encode(zeroRecord(0), zeroRecord(1), zeroRecord(2), zeroRecord(3))
	request := brokerSegment(t, dir, brokerTopic, 0, log)
	// The quota makes each part take seconds, so that the kill comes before the next part is complete.
	s := start(t, noStore, filepath.Join(dir, "data"), "segment.roots="+dir,
		fmt.Sprint("store.upload.part.bytes=", partBytes), "store.upload.concurrency=1",
		"remote.log.manager.copy.max.bytes.per.second=1MiB")
	stream, err := s.CopySegment(t.Context(), request)
	var progress *pb.CopySegmentResponse
	for err == nil && progress.GetBytesDone() < partsSent*partBytes {
		progress, err = stream.Recv()
	}
	require.NoError(t, err)
	listed, err := s.ListSegments(t.Context(), &pb.ListSegmentsRequest{})
	require.NoError(t, err)
	s.kill()
	return unfinishedUpload{
		Source: filepath.Join(brokerTopic+"-0", filepath.Base(request.LogPath)), Log: digest(log),
		SegmentID: listed.Segments[0].RemoteLogSegmentId.Id, Parts: parts, PartsSent: partsSent,
	}
}
