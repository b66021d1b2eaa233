package integration

import (
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestAWronglySetUpStoreStopsTheStartAndADownOneDoesNot(t *testing.T) {
	t.Parallel()
	minio, dir := testenv.OwnMinIO(t), t.TempDir()
	noBucket, badKey := minio.S3, minio.S3
	noBucket.Bucket, badKey.SecretKey = "no-such-bucket", "not-the-secret"
	for mention, s3 := range map[string]testenv.S3{"store.url": noBucket, "AWS_SECRET_ACCESS_KEY": badKey} {
		output, err := serveCommand(t, s3, t.TempDir()).CombinedOutput()
		require.Error(t, err)
		assert.Regexp(t, "tiercel: .*"+mention, string(output))
		assert.NotContains(t, string(output), s3.SecretKey)
	}

	appendOne := func(s *sidecar) {
		_, err := s.Append(t.Context(), &pb.AppendRequest{Topic: "t", Records: []*pb.Record{{}}})
		require.NoError(t, err)
	}
	s := startSidecar(t, minio.S3, dir)
	appendOne(s)
	s.kill()
	minio.Stop()
	s = startSidecar(t, minio.S3, dir)
	appendOne(s)
	_, err := s.Roll(t.Context(), &pb.RollRequest{Topic: "t"})
	require.NoError(t, err)
	minio.Start()
	require.EventuallyWithT(t, func(c *assert.CollectT) {
		reply, err := s.GetStatus(t.Context(), &pb.GetStatusRequest{})
		require.NoError(c, err)
		assert.True(c, reply.Store.Available && reply.Partitions[0].GetRemoteEndOffset() == 1, reply)
	}, 2*time.Minute, 100*time.Millisecond)
}

func TestAKilledCopySendsOnlyThePartsInFlightAgain(t *testing.T) {
	t.Parallel()
	for _, driver := range []string{"aws", "minio"} {
		s3, dir, roots := testenv.MinIO(t), t.TempDir(), t.TempDir()
		proxy := testenv.NewProxy(t, s3.Endpoint)
		s3.Endpoint = proxy.URL
		path := filepath.Join(roots, "t-0", "00000000000000000000.log")
		require.NoError(t, os.Mkdir(filepath.Dir(path), 0o700))
		require.NoError(t, os.WriteFile(path, testlog.Log{Batches: 100, ValueSize: valueBytes}.Bytes(), 0o600))
		settings := []string{
			"segment.roots=" + roots,
			"store.driver=" + driver,
			"store.upload.part.bytes=5MiB",
			"store.stall.timeout.ms=600000",
		}
		proxy.SetHook(func(r testenv.Request) testenv.Fault {
			number, _ := strconv.Atoi(r.HTTP.URL.Query().Get("partNumber"))
			return testenv.Fault{Stall: number == 2 || number == 5, After: 1000}
		})
		s := startSidecar(t, s3, dir, settings...)
		stream, err := s.CopySegment(t.Context(), &pb.CopySegmentRequest{LogPath: path})
		var progress *pb.CopySegmentResponse
		for err == nil && progress.GetBytesDone() < 15<<20 {
			progress, err = stream.Recv()
		}
		require.NoError(t, err)
		s.kill()

		proxy.SetHook(nil)
		s = startSidecar(t, s3, dir, settings...)
		proxy.Reset()
		stream, err = s.CopySegment(t.Context(), &pb.CopySegmentRequest{LogPath: path})
		for err == nil && progress.GetMetadata() == nil {
			progress, err = stream.Recv()
		}
		require.NoError(t, err)
		assert.EqualValues(t, 2, proxy.Count("UploadPart").Requests, driver)
		s.requireRecords(t, "t", 0, 0, 100)
	}
}
