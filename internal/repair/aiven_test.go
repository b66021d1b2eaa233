package repair

import (
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/testenv/testaiven"
)

func TestAivensBucketIsVerifiedAndRestoredWithNoStoreOfOurs(t *testing.T) {
	dir, dataDir := t.TempDir()+"/", filepath.Join(t.TempDir(), "absent")
	formats := testaiven.Formats(1000)
	write := func(format string, log []byte) testaiven.Written {
		return testaiven.Segment{Format: formats[format], Partition: events, Log: log}.Write(t, dir)
	}
	first := write("plain", batches(0, 0, 100))
	write("compressed", batches(0, 100, 200))
	// A new leader had epoch 0 only up to offset 150.
	write("compressed and encrypted", slices.Concat(batches(0, 120, 150), batches(1, 150, 300)))
	testaiven.Segment{Format: formats["plain"], Partition: events, Log: batches(1, 300, 310)}.Write(t, dir)
	unfinished := write("plain", batches(1, 310, 320))
	require.NoError(t, os.Remove(unfinished.Path+".rsm-manifest"))
	settings := []string{"store.aiven.url=file://" + dir, "data.dir=" + dataDir}
	s, before := openStore(t, append(settings, testaiven.KeysSetting(t))...), testaiven.Files(t, dir)

	report, err := s.Verify(t.Context(), VerifyOptions{Deep: true})
	require.NoError(t, err)
	require.True(t, report.Sound(), report)
	require.Equal(t, int64(4), report.Segments)

	restored, err := s.Restore(t.Context(), RestoreOptions{Partition: events.Name(), To: t.TempDir(), FromOffset: new(int64(10))})
	require.NoError(t, err)
	names, err := filepath.Glob(filepath.Join(restored.Dir, "*"+kafkafile.Log))
	require.NoError(t, err)
	var log []byte
	for _, name := range names {
		content, err := os.ReadFile(name)
		require.NoError(t, err)
		log = append(log, content...)
	}
	require.Equal(t, slices.Concat(batches(0, 10, 150), batches(1, 150, 310)), log)

	collected, err := s.GC(t.Context(), GCOptions{Delete: true})
	require.NoError(t, err)
	require.Empty(t, collected.Leftovers)
	require.Equal(t, before, testaiven.Files(t, dir))
	require.NoDirExists(t, dataDir)

	// The batch at offset 4 now claims offset 68, which would cut a restore short.
	first.Edit(t, ".log", func(log []byte) []byte { log[len(batches(0, 0, 4))+7] |= 64; return log })
	_, err = s.Restore(t.Context(), RestoreOptions{Partition: events, To: t.TempDir(), ToOffset: new(int64(20))})
	require.ErrorContains(t, err, first.Path+".log is damaged")
	report, err = openStore(t, settings...).Verify(t.Context(), VerifyOptions{Deep: true})
	require.NoError(t, err)
	require.Len(t, report.Damaged, 1)
	require.Equal(t, "file://"+first.Path+".log", report.Damaged[0].Key)
	require.Len(t, report.Unchecked, 1)
	require.Contains(t, report.Unchecked[0].Message, "which store.aiven.keys lacks")
	_, err = s.Restore(t.Context(), RestoreOptions{Partition: events, To: t.TempDir()})
	require.ErrorContains(t, err, first.Path+".log is damaged")
}

func TestTopicsOfAivensBucketAreListedAndDeletedWithNoStoreOfOurs(t *testing.T) {
	dir, other := t.TempDir()+"/", events
	other.Number++
	format := testaiven.Format{ChunkBytes: 1000}
	testaiven.Segment{Format: format, Partition: events, Log: batches(0, 0, 100)}.Write(t, dir)
	newer := testaiven.Segment{Format: format, Partition: events, Log: batches(0, 100, 200)}.Write(t, dir)
	newer.Edit(t, ".rsm-manifest", func([]byte) []byte { return []byte(`{"version":"2"}`) })
	unfinished := testaiven.Segment{Format: format, Partition: other, Log: batches(0, 0, 10)}.Write(t, dir)
	require.NoError(t, os.Remove(unfinished.Path+".rsm-manifest"))

	s := openStore(t, "store.aiven.url=file://"+dir, "data.dir="+filepath.Join(t.TempDir(), "absent"))
	topics, err := s.Topics(t.Context(), "")
	require.NoError(t, err)
	require.Len(t, topics, 1)
	require.EqualValues(t, 2, topics[0].AllSegments())
	require.Contains(t, topics[0].Partitions[0].Error, `has version "2"`)
	require.NoError(t, s.DeleteTopic(t.Context(), &topics[0]))
	require.Empty(t, testaiven.Files(t, dir))
}
