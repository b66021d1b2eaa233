package main

import (
	"errors"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/kafkafile"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func writePartition(t *testing.T, files map[string]string) string {
	dir := filepath.Join(t.TempDir(), "t-0")
	require.NoError(t, os.Mkdir(dir, 0o700))
	for name, content := range files {
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), []byte(content), 0o400))
	}
	return dir
}

func TestUploadRetriesAndSendsEveryIndex(t *testing.T) {
	log := string(slices.Concat(fakeWith(valueBatch("a"), valueBatch("b", strings.Repeat("c", 3<<20))).batches...))
	for name, offsetIndex := range map[string]string{
		"empty":        "",
		"sound":        "\x00\x00\x00\x02\x00\x00\x00" + string(rune(len(valueBatch("a")))),
		"misaligned":   "\x00\x00\x00\x02\x00\x00\x00\x05",
		"past the end": "\x00\x00\x00\x02\x7f\x00\x00\x00",
	} {
		dir := writePartition(t, map[string]string{
			kafkafile.Name(0, kafkafile.Log): log, kafkafile.Name(0, kafkafile.OffsetIndex): offsetIndex,
			kafkafile.Name(3, kafkafile.Snapshot): "right", kafkafile.Name(9, kafkafile.Snapshot): "wrong",
			kafkafile.Name(3, kafkafile.Log): "", "leader-epoch-checkpoint": "0\n2\n0 0\n1 5\n",
		})
		attempts, got := 0, map[pb.IndexType]string{}
		f := startFake(t, &fakeSidecar{onUpload: func(stream pb.SegmentService_UploadSegmentServer) error {
			attempts++
			if attempts == 1 {
				return errLostReply
			}
			for {
				part, err := stream.Recv()
				if errors.Is(err, io.EOF) {
					return stream.SendAndClose(&pb.UploadSegmentResponse{Metadata: &pb.RemoteLogSegmentMetadata{}})
				}
				if err != nil {
					return err
				}
				got[part.GetIndex().GetType()] += string(part.GetIndex().GetData()) + string(part.GetData())
			}
		}})
		out, err := f.run(t, "", "upload --all "+dir)
		require.NoError(t, err, name)
		assert.Contains(t, out, "Uploaded 1 segment ", name)
		assert.True(t, got[pb.IndexType_INDEX_TYPE_UNSPECIFIED] == log, name)
		delete(got, pb.IndexType_INDEX_TYPE_UNSPECIFIED)
		assert.Equal(t, map[pb.IndexType]string{
			pb.IndexType_INDEX_TYPE_OFFSET: offsetIndex, pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT: "right", pb.IndexType_INDEX_TYPE_LEADER_EPOCH: "0\n1\n0 0\n",
		}, got, name)
	}
}

func TestUploadGivesUpOnASidecarThatStaysUnavailable(t *testing.T) {
	dir := writePartition(t, map[string]string{kafkafile.Name(0, kafkafile.Log): string(valueBatch("a"))})
	f := startFake(t, &fakeSidecar{onUpload: func(pb.SegmentService_UploadSegmentServer) error { return errLostReply }})
	_, err := f.run(t, "", "upload --all --retry-for 50ms "+dir)
	assert.EqualError(t, err, "00000000000000000000.log: the reply was lost")
}
