package repair

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"log/slog"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/partitiondir"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

var quiet = localog.Options{Logger: slog.New(slog.DiscardHandler)}

// TestMain doubles as a restore that stops part-way, says so on stdout, and waits to be killed.
func TestMain(m *testing.M) {
	if len(os.Args) != 4 || os.Args[1] != "restore" {
		os.Exit(m.Run())
	}
	static, _ := config.Load(config.Sources{Set: []string{"store.url=file://" + os.Args[2]}})
	s, err := Open(context.Background(), static.Config())
	if err == nil {
		stopPartWay := func(done, _ int64) {
			if done > 1500 {
				fmt.Println("stopped")
				_, _ = os.Stdin.Read(make([]byte, 1))
			}
		}
		_, err = s.Restore(context.Background(), RestoreOptions{Partition: events, To: os.Args[3], Progress: stopPartWay})
	}
	fmt.Println("the restore was not killed:", err)
}

func (r *rig) try(o RestoreOptions) (Restored, error) {
	if o.Partition.Topic == "" {
		o.Partition = events.Name()
	}
	if o.To == "" {
		o.To = r.t.TempDir()
	}
	return r.Restore(r.t.Context(), o)
}

// restore returns the files as they were written, and checks that localog reads
// want from them.
func (r *rig) restore(o RestoreOptions, want []byte) (Restored, map[string]string) {
	t := r.t
	t.Helper()
	restored, err := r.try(o)
	require.NoError(t, err)
	files := tree(t, restored.Dir)
	require.NoDirExists(t, workspaceOf(filepath.Dir(restored.Dir), events).dir)
	log, err := localog.Open(restored.Dir, quiet)
	require.NoError(t, err)
	defer log.Close()
	offsets := log.Offsets()
	require.Equal(t, []int64{restored.LogStartOffset, restored.LogEndOffset}, []int64{offsets.Start, offsets.End})
	require.Equal(t, restored.TopicID, ids.ID(log.TopicID()))
	var got bytes.Buffer
	for offset := offsets.Start; offset < offsets.End && got.Len() < len(want); {
		part, err := log.Read(offset, localog.ReadOptions{MaxBytes: 1 << 20})
		require.NoError(t, err)
		_, err = part.WriteTo(&got)
		require.NoError(t, err)
		offset = part.NextOffset()
		require.NoError(t, part.Close())
	}
	require.True(t, bytes.Equal(want, got.Bytes()), "the records differ")
	require.EqualValues(t, len(want), restored.Bytes)
	return restored, files
}

// segmentFiles returns the names of segments' files, without their leading zeros.
func segmentFiles(files map[string]string) (names []string) {
	for _, name := range slices.Sorted(maps.Keys(files)) {
		if name[0] == '0' {
			names = append(names, strings.TrimLeft(name[:19], "0")+name[19:])
		}
	}
	return names
}

func TestRestoreGivesBackTheFilesOfALog(t *testing.T) {
	t.Parallel()
	keys, setting := newKeyring(t)
	for name, edit := range map[string]func(*segment.Uploader){
		"plain":      func(*segment.Uploader) {},
		"compressed": func(u *segment.Uploader) { u.Compression = segment.CompressionZstd },
		"encrypted":  func(u *segment.Uploader) { u.Keyring = keys },
		"both":       func(u *segment.Uploader) { u.Compression, u.Keyring = segment.CompressionZstd, keys },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, setting)
			edit(&r.uploader)
			options := quiet
			options.Config = localog.DefaultConfig()
			options.Config.IndexIntervalBytes = 300
			log, err := localog.Create(filepath.Join(t.TempDir(), "events-0"), localog.Origin{TopicID: events.TopicID}, options)
			require.NoError(t, err)
			defer log.Close()
			var all []byte
			for epoch := range int32(3) {
				part := batches(epoch, int64(epoch)*40, int64(epoch+1)*40)
				_, err := log.AppendAsFollower(part, localog.AppendOptions{})
				require.NoError(t, err)
				_, err = log.Roll()
				require.NoError(t, err)
				all = append(all, part...)
				files, err := partitiondir.Open(partitiondir.Anywhere, log.Segments()[epoch].LogPath, nil, nil)
				require.NoError(t, err)
				require.NoError(t, r.copy(t.Context(), r.writable, files.Source()))
				files.Close()
			}
			want := tree(t, log.Dir())
			maps.DeleteFunc(want, func(name, _ string) bool { return strings.Contains(name, "120.") || name == "tiercel.checkpoint" })
			var done, total int64
			_, files := r.restore(RestoreOptions{To: filepath.Join(t.TempDir(), "new", "dir"), Progress: func(d, t int64) { done, total = d, t }}, all)
			require.Equal(t, want, files)
			require.Equal(t, []int64{int64(len(all)), int64(len(all))}, []int64{done, total})
		})
	}
}

func TestRestoreTakesEachOffsetOnceFromTheSurvivingEpochs(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.put(batches(0, 0, 60))
	r.put(batches(0, 0, 20))
	r.put(batches(1, 50, 90))
	r.put(slices.Concat(batches(0, 30, 40), batches(2, 40, 80)))
	r.put(slices.Concat(batches(2, 70, 100), batches(5, 100, 120)))
	all := slices.Concat(batches(0, 0, 40), batches(2, 40, 100), batches(5, 100, 120))
	_, files := r.restore(RestoreOptions{AsTopicID: events.TopicID}, all)
	require.Equal(t, "0\n3\n0 0\n2 40\n5 100\n", files["leader-epoch-checkpoint"])

	anew, inEpochZero := ids.NewID(), bytes.Clone(all)
	for b := range slices.Chunk(inEpochZero, len(all)/60) {
		clear(b[12:16])
	}
	_, files = r.restore(RestoreOptions{AsTopicID: anew}, inEpochZero)
	require.Equal(t, "0\n1\n0 0\n", files["leader-epoch-checkpoint"])
	require.Equal(t, "version: 0\ntopic_id: "+anew.String(), files["partition.metadata"])

	_, files = r.restore(RestoreOptions{FromOffset: new(int64(45)), ToOffset: new(int64(99))}, batches(2, 44, 100))
	require.Equal(t, "0\n1\n2 44\n", files["leader-epoch-checkpoint"])
	random, size := rand.New(rand.NewPCG(1, 2)), int64(len(all)/60)
	for range 15 {
		from := random.Int64N(120)
		to := from + random.Int64N(120-from)
		restored, _ := r.restore(RestoreOptions{FromOffset: &from, ToOffset: &to}, all[from/2*size:(to/2+1)*size])
		require.Equal(t, from, restored.WantedStartOffset)
	}
}

func TestRestoreOfAHostedLog(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.putHosted(batches(0, 0, 20))
	r.putHosted(batches(0, 20, 40))
	r.putHosted(batches(0, 40, 80)) // late, from a former owner
	r.putHosted(batches(1, 40, 60))
	adoption := ids.EpochStart{Epoch: 1, Offset: 40}
	r.putHosted(batches(1, 60, 64)) // not yet confirmed by a state
	r.putState(1, 27, 59, adoption)
	restored, _ := r.restore(RestoreOptions{}, slices.Concat(batches(0, 26, 40), batches(1, 40, 60)))
	require.Equal(t, []int64{26, 27}, []int64{restored.LogStartOffset, restored.WantedStartOffset})
	_, err := r.try(RestoreOptions{FromOffset: new(int64(20))})
	require.ErrorContains(t, err, "within 27 to 59")

	r.putState(2, 70, 59, adoption)
	restored, files := r.restore(RestoreOptions{}, nil)
	require.EqualValues(t, 70, restored.LogEndOffset)
	require.Equal(t, "0\n1\n1 70\n", files["leader-epoch-checkpoint"])
}

func TestRestoreOfACompactedPartition(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	first, second := slices.Concat(batches(0, 4, 6), batches(0, 10, 12)), slices.Concat(batches(0, 40, 42), batches(0, 50, 52))
	r.put(first)
	src, _ := sourceOf(events, second)
	src.Metadata.EndOffset = 59
	require.NoError(t, r.copy(t.Context(), r.writable, src))
	restored, _ := r.restore(RestoreOptions{}, slices.Concat(first, second))
	require.EqualValues(t, 60, restored.LogEndOffset)
	r.restore(RestoreOptions{FromOffset: new(int64(7)), ToOffset: new(int64(45))}, slices.Concat(batches(0, 10, 12), batches(0, 40, 42)))
	r.restore(RestoreOptions{FromOffset: new(int64(54))}, nil)
}

func TestRestoreKeepsOnlyIndexesThatAreRight(t *testing.T) {
	t.Parallel()
	be := binary.BigEndian
	abort := func(producer, first, marker uint64) []byte {
		return be.AppendUint64(be.AppendUint64(be.AppendUint64(be.AppendUint64([]byte{0, 0}, producer), first), marker), marker+1)
	}
	var log []byte
	for offset := range int64(20) {
		log = append(log, transactional(offset, 7, offset%2 == 1)...)
	}
	var aborts []byte
	for first := uint64(0); first < 20; first += 2 {
		aborts = append(aborts, abort(7, first, first+1)...)
	}
	offsets, times := index(pb.IndexType_INDEX_TYPE_OFFSET, nil), index(pb.IndexType_INDEX_TYPE_TIMESTAMP, be.AppendUint32(be.AppendUint64(nil, 1019), 19))
	txn, snapshot := index(pb.IndexType_INDEX_TYPE_TRANSACTION, aborts), index(pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, []byte("state"))
	all, size := []segment.Index{offsets, times, txn, snapshot}, int64(len(log)/20)
	for name, c := range map[string]struct {
		indexes  []segment.Index
		from, to int64
		want     string
		aborts   []byte
	}{
		"whole":                  {all, 0, 19, "0.index 0.log 0.timeindex 0.txnindex 20.snapshot", aborts},
		"cut at the start":       {all, 3, 19, "3.log 3.txnindex 20.snapshot", aborts[abortBytes:]},
		"cut at the end":         {all, 0, 16, "0.log 0.txnindex", aborts[:8*abortBytes]},
		"markers, no txnindex":   {[]segment.Index{offsets, times, snapshot}, 0, 19, "0.log 20.snapshot", nil},
		"no time index":          {[]segment.Index{offsets, txn}, 0, 19, "0.log 0.txnindex", aborts},
		"an unsealed time index": {[]segment.Index{offsets, index(times.Type, nil), txn}, 0, 19, "0.log 0.txnindex", aborts},
		"preallocated zeros":     {[]segment.Index{index(offsets.Type, make([]byte, 80)), times, txn}, 0, 19, "0.log 0.txnindex", aborts},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			r.put(log, c.indexes...)
			_, files := r.restore(RestoreOptions{FromOffset: &c.from, ToOffset: &c.to}, log[c.from*size:(c.to+1)*size])
			require.Equal(t, c.want, strings.Join(segmentFiles(files), " "))
			require.Equal(t, string(c.aborts), files[kafkafile.Name(c.from, kafkafile.TxnIndex)])
		})
	}
}

func TestRestoreReportsOpenTransactions(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	first := slices.Concat(transactional(0, 1, false), transactional(1, 2, false), transactional(2, 3, false))
	second := slices.Concat(transactional(3, 1, true), transactional(4, 2, false), transactional(5, 3, true), transactional(6, 3, false))
	r.put(first, index(pb.IndexType_INDEX_TYPE_OFFSET, nil), index(pb.IndexType_INDEX_TYPE_TIMESTAMP, []byte{0, 0, 0, 0, 0, 0, 3, 0xea, 0, 0, 0, 2}))
	r.put(second)
	restored, files := r.restore(RestoreOptions{}, slices.Concat(first, second))
	require.Equal(t, []Transaction{{2, 1}, {3, 6}}, restored.OpenTransactions)
	require.Equal(t, []string{"0.log", "3.log"}, segmentFiles(files), "with no snapshot, only a rebuild tells Kafka of them")
}

func TestRestoreRefusesWhatItCannotDoRight(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.put(batches(0, 10, 20))
	middle := r.put(batches(0, 20, 30))
	last := r.put(batches(0, 30, 40))
	requireRefused := func(o RestoreOptions, cause string) {
		t.Helper()
		o.To = t.TempDir()
		_, err := r.try(o)
		require.ErrorContains(t, err, cause)
		require.NoDirExists(t, filepath.Join(o.To, "events-0"))
	}
	requireRefused(RestoreOptions{Partition: ids.Partition{Topic: "other"}}, "does not exist")
	requireRefused(RestoreOptions{Partition: ids.Partition{Topic: "../events"}}, "characters")
	for _, ends := range [][2]int64{{9, 20}, {10, 40}, {20, 19}, {10, 1<<63 - 1}} {
		requireRefused(RestoreOptions{FromOffset: &ends[0], ToOffset: &ends[1]}, "within 10 to 39")
	}
	flip(t, r.path(middle.Dir()+"segment.log"), 300)
	requireRefused(RestoreOptions{}, middle.Dir()+"segment.log is damaged")
	r.delete(middle)
	requireRefused(RestoreOptions{}, "offsets 20 to 29")
	r.restore(RestoreOptions{FromOffset: new(int64(30))}, batches(0, 30, 40))
	otherBatches := r.put(batches(0, 19, 31))
	requireRefused(RestoreOptions{}, "not copies of one log")
	r.delete(otherBatches)
	flip(t, r.path(last.Dir()+"manifest.json"), 100)
	requireRefused(RestoreOptions{}, "manifest.json is damaged")
	r.restore(RestoreOptions{FromOffset: new(int64(10)), ToOffset: new(int64(19))}, batches(0, 10, 20))

	namesake := ids.Partition{Topic: "events", TopicID: ids.NewID()}
	src, _ := sourceOf(namesake, batches(3, 0, 2))
	require.NoError(t, r.copy(t.Context(), r.writable, src))
	requireRefused(RestoreOptions{}, namesake.TopicID.String())
	r.restore(RestoreOptions{Partition: namesake}, batches(3, 0, 2))
}

func TestRestoreOverwritesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.put(batches(0, 0, 10))
	elsewhere := t.TempDir()
	for name, occupy := range map[string]func(*workspace) error{
		"a directory":             func(w *workspace) error { return os.Mkdir(w.target, 0o700) },
		"a file":                  func(w *workspace) error { return os.WriteFile(w.target, nil, 0o600) },
		"a dangling link":         func(w *workspace) error { return os.Symlink(filepath.Join(elsewhere, "absent"), w.target) },
		"a link as the workspace": func(w *workspace) error { return os.Symlink(elsewhere, w.dir) },
		"another restore":         func(w *workspace) error { t.Cleanup(w.close); return w.open() },
	} {
		to := t.TempDir()
		require.NoError(t, occupy(workspaceOf(to, events)))
		_, err := r.try(RestoreOptions{To: to})
		require.Error(t, err, name)
		for path := range maps.Keys(tree(t, elsewhere)) {
			t.Errorf("%s: %s was written", name, path)
		}
	}
	to := t.TempDir()
	_, err := r.try(RestoreOptions{To: to, Progress: func(int64, int64) { _ = os.Mkdir(filepath.Join(to, "events-0"), 0o700) }})
	require.ErrorContains(t, err, "already exists")
}

func TestRestoreGoesOnAfterAFailureAtEachRequest(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.put(batches(0, 0, 30))
	r.put(batches(0, 20, 50), index(pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, []byte("state")))
	_, want := r.restore(RestoreOptions{}, batches(0, 0, 50))
	sound := r.bucket
	for n := 0; ; n++ {
		to, failed := t.TempDir(), false
		r.bucket = failFrom(sound, n, store.ErrUnavailable, &failed)
		// The first run asks for other offsets, none of whose files may stay.
		restored, err := r.try(RestoreOptions{To: to, FromOffset: new(int64(n % 2 * 10))})
		if !failed {
			break
		} else if err == nil {
			// The last request is for the cluster's snapshot, which only adds a warning.
			require.Contains(t, restored.DeletedNote, "is not known")
			continue
		}
		require.ErrorIs(t, err, store.ErrUnavailable)
		r.bucket = sound
		_, files := r.restore(RestoreOptions{To: to}, batches(0, 0, 50))
		require.Equal(t, want, files)
	}
}

func TestRestoreSaysWhenASegmentIsDeletedUnderIt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	oldest := r.put(batches(0, 0, 10))
	r.put(batches(0, 10, 20))
	r.bucket = hooked{r.bucket, func(_, key string) error {
		if key == oldest.Dir()+"segment.log" {
			return segment.Delete(t.Context(), r.writable, oldest)
		}
		return nil
	}}
	to := t.TempDir()
	_, err := r.try(RestoreOptions{To: to})
	require.ErrorContains(t, err, "was deleted during the restore")
	r.restore(RestoreOptions{To: to}, batches(0, 10, 20))
}

func TestRestoreResumesAfterKillAndChecksWhatItKeeps(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	all, to := batches(0, 0, 2000), t.TempDir()
	r.put(all)
	child := exec.Command(os.Args[0], "restore", r.dir, to)
	_, err := child.StdinPipe()
	require.NoError(t, err)
	output, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	work := workspaceOf(to, events)
	partial := work.path(kafkafile.Name(0, kafkafile.Log))
	line, _ := bufio.NewReader(output).ReadString('\n')
	assert.Equal(t, "stopped\n", line)
	require.NoError(t, child.Process.Kill())
	require.Error(t, child.Wait())

	manager, err := localog.OpenManager([]string{to}, quiet)
	require.NoError(t, err)
	require.Empty(t, manager.Partitions())
	require.NoError(t, manager.Close())
	require.Regexp(t, `/events-0\.[0-9a-f]{32}-stray$`, work.dir)

	// A batch's own checksum does not cover its leader epoch.
	flip(t, partial, 7*len(all)/1000+15)
	restored, _ := r.restore(RestoreOptions{To: to}, all)
	require.EqualValues(t, 1024, restored.KeptBytes)
}

func TestLargeRestorePast2GiB(t *testing.T) {
	to := testenv.LargeDir(t, 3<<30)
	r := newRig(t)
	r.uploader.ChunkBytes, r.uploader.PageChunks, r.uploader.Compression = 0, 0, segment.CompressionZstd
	one := encode(0, 0, make([]byte, 1_000_000))
	const count = 2200
	var stream []io.Reader
	for offset := range uint64(count) {
		stream = append(stream, bytes.NewReader(binary.BigEndian.AppendUint64(nil, offset)), bytes.NewReader(one[8:]))
	}
	src, _ := sourceOf(events, one)
	src.File, src.Stream, src.Metadata.SegmentSizeInBytes = nil, io.MultiReader(stream...), count*int64(len(one))
	require.NoError(t, r.copy(t.Context(), r.writable, src))

	restored, err := r.try(RestoreOptions{To: to})
	require.NoError(t, err)
	require.True(t, restored.NeedsDowngrade)
	log, err := localog.Open(restored.Dir, quiet)
	require.NoError(t, err)
	defer log.Close()
	require.EqualValues(t, count, log.Offsets().End)
	require.Equal(t, src.Metadata.SegmentSizeInBytes, log.Segments()[0].Size)

	binary.BigEndian.PutUint64(one, count-2)
	restored, _ = r.restore(RestoreOptions{FromOffset: new(int64(count - 2)), ToOffset: new(int64(count - 2))}, one)
	require.False(t, restored.NeedsDowngrade)
}
