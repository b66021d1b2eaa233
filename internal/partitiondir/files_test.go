package partitiondir

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/kafkafile"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func openLog(t *testing.T, dir string, base int64, indexes ...*pb.SegmentIndex) *Files {
	f, err := Open(Anywhere, filepath.Join(dir, kafkafile.Name(base, kafkafile.Log)), nil, indexes)
	require.NoError(t, err)
	t.Cleanup(f.Close)
	return f
}

func TestASegmentsIDFollowsFromItsDirectoryAndContent(t *testing.T) {
	content := files{
		"partition.metadata": []byte("version: 0\ntopic_id: AAAAAAAAAAAAAAAAAAAABQ"),
		"0.log":              offsets(0, 4), "5.log": nil, "7.log": nil, "9.log": offsets(9, 9),
	}
	dir, copied := writeDir(t, content), writeDir(t, content)
	distinct := map[string]bool{}
	for _, base := range []int64{0, 5, 7, 9} {
		id := openLog(t, dir, base).Metadata.RemoteLogSegmentId
		assert.Equal(t, []any{"events", int32(3), "AAAAAAAAAAAAAAAAAAAABQ"}, []any{id.Topic, id.Partition, id.TopicId})
		assert.Equal(t, id.Id, openLog(t, copied, base).Metadata.RemoteLogSegmentId.Id)
		distinct[id.Id] = true
	}
	assert.Len(t, distinct, 4)
	assert.False(t, openLog(t, dir, 0).LacksTopicID)
	assert.True(t, openLog(t, writeDir(t, files{"0.log": offsets(0, 0)}), 0).LacksTopicID)
}

func TestTheNextFileGivesTheEndUnlessTheCallerNamesTheFiles(t *testing.T) {
	dir := writeDir(t, files{"0.log": offsets(0, 4), "5.log": offsets(5, 6), "10.log": offsets(10, 10)})
	assert.EqualValues(t, 5, openLog(t, dir, 0).Source().NextOffset(4))
	assert.EqualValues(t, 10, openLog(t, dir, 5).Source().NextOffset(6))
	assert.Zero(t, openLog(t, dir, 10).Source().NextOffset(10))
	named := &pb.SegmentIndex{Type: pb.IndexType_INDEX_TYPE_OFFSET, Source: &pb.SegmentIndex_Data{}}
	assert.Zero(t, openLog(t, dir, 5, named).Source().NextOffset(6))

	// Retention may have taken the next file too, so the one after it says nothing.
	first := openLog(t, dir, 0)
	for _, base := range []int64{0, 5} {
		require.NoError(t, os.Remove(filepath.Join(dir, kafkafile.Name(base, kafkafile.Log))))
	}
	assert.Zero(t, first.Source().NextOffset(4))
}

func TestAFileThatGrowsIsNoticed(t *testing.T) {
	dir := writeDir(t, files{"0.log": offsets(0, 4)})
	f := openLog(t, dir, 0)
	require.NoError(t, f.Unchanged())
	require.NoError(t, os.WriteFile(f.path, offsets(0, 5), 0o600))
	assert.True(t, errkind.Precondition.Has(f.Unchanged()))
}

func TestOnlyFilesUnderTheRootsAreOpened(t *testing.T) {
	inside, outside := writeDir(t, files{"0.log": offsets(0, 0)}), writeDir(t, files{"0.log": offsets(0, 0)})
	require.NoError(t, os.Symlink(outside, filepath.Join(inside, "link")))
	name := kafkafile.Name(0, kafkafile.Log)
	for path, want := range map[string]errkind.Kind{
		inside + "/" + name: "", outside + "/" + name: errkind.Denied, inside + "/link/" + name: errkind.Denied,
		inside + "/absent.log": errkind.NotFound, inside: errkind.Invalid,
	} {
		f, err := Open(Under([]string{inside}), path, nil, nil)
		if err == nil {
			f.Close()
		}
		assert.Equal(t, want, errkind.KindOf(err), "%s: %v", path, err)
	}
}
