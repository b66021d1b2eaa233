package localog

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/internal/vfs"
)

func openManager(t testing.TB, dirs []string, opts Options) *Manager {
	t.Helper()
	m, err := OpenManager(dirs, opts)
	require.NoError(t, err)
	t.Cleanup(func() { m.Close() })
	return m
}

func create(t testing.TB, m *Manager, topic string, batches int) *Log {
	t.Helper()
	l, err := m.Create(Partition{Topic: topic}, Origin{})
	require.NoError(t, err)
	fill(t, l, synced, batches)
	return l
}

func TestManagerKeepsLogsAcrossARestart(t *testing.T) {
	dir, p := t.TempDir(), Partition{"a.b-c", 12}
	opts := quiet(Config{})
	opts.ConfigFor = func(p Partition) Config { return segmentsOf(int64(p.Index) << 30) }
	m := openManager(t, []string{dir}, opts)
	l, err := m.Create(p, Origin{TopicID: [16]byte{0xfb, 0xff}, FirstOffset: 50, StartOffset: 20})
	require.NoError(t, err)
	fill(t, l, buffered, 3)
	_, err = m.Create(p, Origin{})
	require.ErrorIs(t, err, ErrExists)
	require.NoError(t, m.Close())
	_, err = m.Log(p)
	require.ErrorIs(t, err, ErrClosed)
	require.Equal(t, "version: 0\ntopic_id: -_8AAAAAAAAAAAAAAAAAAA", string(readFile(t, filepath.Join(dir, "a.b-c-12", metadataFile))))

	m = openManager(t, []string{dir}, opts)
	require.Equal(t, []Partition{p}, m.Partitions())
	l, err = m.Log(p)
	require.NoError(t, err)
	require.Equal(t, p, l.Partition())
	require.Equal(t, int64(12<<30), l.Config().SegmentBytes)
	require.Equal(t, Offsets{20, 50, 53, 53}, l.Offsets())
	described := m.Describe()
	require.Equal(t, []LogInfo{{Partition: p, Size: 600}}, described[0].Logs)
	require.Positive(t, described[0].FreeBytes)

	require.NoError(t, m.Delete(p))
	require.NoError(t, m.Delete(p))
	require.ErrorIs(t, l.Err(), ErrClosed)
	_, err = m.Log(p)
	require.ErrorIs(t, err, ErrNotFound)
	require.Equal(t, map[string]string{lockFile: ""}, snapshot(t, dir, "*"))
}

func TestManagerRefusesNamesThatKafkaWould(t *testing.T) {
	m := openManager(t, []string{t.TempDir()}, quiet(Config{}))
	for _, p := range []Partition{{"", 0}, {"..", 0}, {"../x", 0}, {"a\n", 0}, {"a", -1}, {strings.Repeat("x", 250), 0}, {strings.Repeat("x", 249), 100000}} {
		_, err := m.Create(p, Origin{})
		require.ErrorIs(t, err, ErrInvalidArgument, "%q", p)
	}
	longest := create(t, m, strings.Repeat("x", 249), 1)
	require.NoError(t, m.Delete(longest.Partition()))
}

func TestDirectoriesAreLocked(t *testing.T) {
	dir, opts := t.TempDir(), quiet(Config{})
	m := openManager(t, []string{dir}, opts)
	partition := create(t, m, "events", 1).Dir()
	_, err := OpenManager([]string{dir}, opts)
	require.ErrorIs(t, err, ErrLocked)
	_, err = Open(partition, opts)
	require.ErrorIs(t, err, ErrLocked)
	require.ErrorIs(t, Downgrade(t.Context(), partition, DowngradeOptions{}), ErrLocked)
	require.NoError(t, m.Close())

	l := open(t, partition, opts)
	open(t, filepath.Join(dir, "other-0"), opts)
	_, err = Open(partition, opts)
	require.ErrorIs(t, err, ErrLocked)
	_, err = OpenManager([]string{dir}, opts)
	require.ErrorIs(t, err, ErrLocked)
	require.NoError(t, l.Close())
	open(t, partition, opts)
}

func TestManagerRefusesABrokersDirectory(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, brokerFile), []byte("node.id=1\n"), 0o600))
	_, err := OpenManager([]string{t.TempDir(), dir}, quiet(Config{}))
	require.ErrorIs(t, err, ErrInvalidArgument)
	require.ErrorContains(t, err, "belongs to a Kafka broker")
	require.Len(t, snapshot(t, dir, "*"), 1)
}

type spaceFS struct {
	vfs.FS
	free map[string]int64
}

func (f spaceFS) Space(dir string) (total, free int64, err error) { return 1000, f.free[dir], nil }

func TestNewLogsArePlacedByFreeSpace(t *testing.T) {
	opts := quiet(Config{})
	opts.fs = spaceFS{crashfs.New(), map[string]int64{"/small": 100, "/large": 310, "/full": 0}}
	m := openManager(t, []string{"/small", "/large", "/full"}, opts)
	require.Equal(t, "/large/first-0", create(t, m, "first", 0).Dir())
	for i := range 7 {
		create(t, m, fmt.Sprint("t", i), 0)
	}
	d := m.Describe()
	require.Equal(t, []int{2, 6, 0}, []int{len(d[0].Logs), len(d[1].Logs), len(d[2].Logs)})
}

func TestAFailedDirectoryTakesOnlyItsOwnPartitionsOffline(t *testing.T) {
	root, opts := t.TempDir(), quiet(Config{})
	dirs := []string{filepath.Join(root, "a"), filepath.Join(root, "b")}
	m := openManager(t, dirs, opts)
	lost, kept := create(t, m, "lost", 2), create(t, m, "kept", 2)
	require.NoError(t, m.Close())
	failed := filepath.Dir(lost.Dir())
	require.NotEqual(t, failed, filepath.Dir(kept.Dir()))
	require.NoError(t, os.Rename(failed, failed+".away"))
	require.NoError(t, os.WriteFile(failed, nil, 0o600))

	for range 2 {
		m = openManager(t, dirs, opts)
		_, err := m.Log(lost.Partition())
		require.ErrorIs(t, err, ErrOffline)
		_, err = m.Create(lost.Partition(), Origin{})
		require.ErrorIs(t, err, ErrExists, "creating it anew would fork it")
		require.ErrorIs(t, m.Delete(lost.Partition()), ErrOffline)
		l, err := m.Log(kept.Partition())
		require.NoError(t, err)
		require.Equal(t, filled(0, 2), readAll(t, l))
		require.NoError(t, m.Delete(create(t, m, "new", 1).Partition()))
		for _, d := range m.Describe() {
			require.Equal(t, d.Path == failed, d.Err != nil)
		}
		require.NoError(t, m.Close())
	}
	_, err := OpenManager([]string{failed}, opts)
	require.ErrorIs(t, err, ErrOffline)
}

func TestADamagedPartitionStopsNoOther(t *testing.T) {
	dirs, opts := []string{t.TempDir()}, quiet(Config{})
	m := openManager(t, dirs, opts)
	bad, good := create(t, m, "bad", 3), create(t, m, "good", 3)
	require.NoError(t, m.Close())
	require.NoError(t, os.Truncate(segmentFile(bad.Dir(), 0, logSuffix), 500))

	m = openManager(t, dirs, opts)
	_, err := m.Log(bad.Partition())
	require.ErrorIs(t, err, ErrOffline)
	require.ErrorIs(t, err, ErrCorrupt)
	l, err := m.Log(good.Partition())
	require.NoError(t, err)
	fill(t, l, synced, 1)
	require.NoError(t, m.Delete(bad.Partition()))
}

func TestAPartitionInTwoDirectoriesIsOffline(t *testing.T) {
	dirs, opts := []string{t.TempDir(), t.TempDir()}, quiet(Config{})
	for _, dir := range dirs {
		require.NoError(t, open(t, filepath.Join(dir, "events-0"), opts).Close())
	}
	_, err := openManager(t, dirs, opts).Log(Partition{Topic: "events"})
	require.ErrorIs(t, err, ErrOffline)
	require.ErrorContains(t, err, "also in")
}

func TestDescriptorsStayWithinTheSettingUnderLoad(t *testing.T) {
	fs := crashfs.New()
	opts := inMemory(fs, segmentsOf(1000))
	opts.MaxOpenFiles, opts.limits = 4, smallLimits
	m := openManager(t, []string{"/logs"}, opts)
	var workers sync.WaitGroup
	for i := range 12 {
		l := create(t, m, fmt.Sprint("t", i), 0)
		workers.Go(func() {
			for offset := range int64(30) {
				_, err := l.Append(sizedBatch(offset, 200), AppendOptions{Buffered: offset%2 == 0})
				assert.NoError(t, err)
				content, err := readFrom(l, offset/2)
				assert.NoError(t, err)
				assert.Equal(t, filled(offset/2, offset+1), content)
				_, err = l.Read(0, ReadOptions{AtLeastOne: true}) // an open range holds no descriptor
				assert.NoError(t, err)
			}
		})
	}
	workers.Wait()
	require.NoError(t, m.Close())
	now, most := fs.OpenFiles()
	require.Equal(t, [2]int{0, 4}, [2]int{now, most})
}

func TestConcurrentCreatesMakeOneLogEachAndSpreadThem(t *testing.T) {
	m := openManager(t, []string{"/a", "/b"}, inMemory(crashfs.New(), Config{}))
	var created atomic.Int64
	var workers sync.WaitGroup
	for i := range int32(60) {
		workers.Go(func() {
			if _, err := m.Create(Partition{"events", i % 20}, Origin{}); err == nil {
				created.Add(1)
			} else {
				assert.ErrorIs(t, err, ErrExists)
			}
		})
	}
	workers.Wait()
	require.Equal(t, int64(20), created.Load())
	require.InDelta(t, 10, len(m.Describe()[0].Logs), 1)
}
