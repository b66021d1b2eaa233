package localog

import (
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/internal/testenv/testskip"
)

// stallLogSyncs makes each sync of a log file wait for its outcome from the channel.
func stallLogSyncs(fs *crashfs.FS) chan error {
	outcomes := make(chan error)
	fs.Before(func(op crashfs.Op) error {
		if op.Kind == "sync" && strings.Contains(op.Path, logSuffix) {
			return <-outcomes
		}
		return nil
	})
	return outcomes
}

func TestWritersShareASyncAndReadersWaitForIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := crashfs.New()
		l := open(t, memDir, inMemory(fs, Config{}))
		fill(t, l, synced, 1)
		outcomes, syncs := stallLogSyncs(fs), l.Stats().Syncs
		defer close(outcomes)
		var writers sync.WaitGroup
		for i := range int64(20) {
			writers.Go(func() {
				_, err := l.Append(sizedBatch(i+1, 200), AppendOptions{Buffered: i%2 == 1})
				assert.NoError(t, err)
			})
			synctest.Wait()
			require.Equal(t, i+2, l.Segments()[0].NextOffset)
		}
		require.Equal(t, filled(0, 1), readAll(t, l))
		outcomes <- nil
		outcomes <- nil
		writers.Wait()
		require.Equal(t, filled(0, 21), readAll(t, l))
		require.Equal(t, syncs+2, l.Stats().Syncs)
	})
}

func TestNoBufferedAppendWaitsForARollsSync(t *testing.T) {
	fs := crashfs.New()
	l := open(t, memDir, inMemory(fs, segmentsOf(400)))
	defer close(stallLogSyncs(fs))
	fill(t, l, buffered, 7)
	require.Equal(t, filled(0, 7), readAll(t, l))
	for _, s := range l.Segments() {
		require.False(t, s.Synced)
	}
	killed := open(t, memDir, inMemory(fs.Kill(), Config{}))
	require.Equal(t, filled(0, 7), readAll(t, killed))
	require.Equal(t, []int64{0, 2, 4, 6}, baseOffsets(killed))
}

func TestAFailedSyncIsNeverRetried(t *testing.T) {
	for _, cause := range []error{syscall.EIO, syscall.ENOSPC} {
		fs := crashfs.New()
		opts := inMemory(fs, Config{})
		l := open(t, memDir, opts)
		fill(t, l, synced, 2)
		outcomes := stallLogSyncs(fs)
		go func() { outcomes <- cause; close(outcomes) }()
		_, err := l.Append(sizedBatch(2, 200), synced)
		require.ErrorIs(t, err, ErrOffline)
		require.ErrorIs(t, err, cause)
		require.NotErrorIs(t, err, ErrDiskFull)

		require.Equal(t, int64(2), l.Offsets().End)
		require.ErrorIs(t, l.Sync(), ErrOffline)
		_, err = l.Append(sizedBatch(2, 200), buffered)
		require.ErrorIs(t, err, ErrOffline)
		require.ErrorIs(t, l.Close(), ErrOffline)
		require.Equal(t, filled(0, 2), readAll(t, open(t, memDir, opts)))
	}
}

func TestASyncThatFailsWhileADescriptorIsTakenAwayIsNotForgotten(t *testing.T) {
	fs := crashfs.New()
	opts := inMemory(fs, Config{})
	opts.MaxOpenFiles = 1
	m := openManager(t, []string{"/logs"}, opts)
	victim, other := create(t, m, "victim", 1), create(t, m, "other", 1)
	fill(t, victim, buffered, 1)
	outcomes := stallLogSyncs(fs)
	go func() { outcomes <- syscall.EIO; close(outcomes) }()
	require.Equal(t, filled(0, 1), readAll(t, other))
	require.ErrorIs(t, victim.Sync(), ErrOffline)
}

func TestEveryOperationFailsInTurn(t *testing.T) {
	for _, cause := range []error{syscall.ENOSPC, syscall.EIO} {
		for failing, reached := int64(1), true; reached; failing++ {
			fs := crashfs.New()
			opts := inMemory(fs, configWith(func(c *Config) { c.SegmentBytes, c.IndexIntervalBytes = 2000, 100 }))
			opts.limits = smallLimits
			l := open(t, memDir, opts)
			var count atomic.Int64
			var failed atomic.Pointer[crashfs.Op]
			fs.Before(func(op crashfs.Op) error {
				if count.Add(1) != failing {
					return nil
				}
				failed.Store(&op)
				return cause
			})
			var end, durable int64
			for i := 0; i < 24 && l.Err() == nil; i++ {
				_, err := l.Append(sizedBatch(end, 200), AppendOptions{Buffered: i%4 != 2})
				if err != nil {
					require.True(t, errors.Is(err, ErrDiskFull) || errors.Is(err, ErrOffline), err)
				} else if end++; i%4 == 2 {
					durable = end
				}
				require.LessOrEqual(t, l.Offsets().End, end, "a failed append is visible")
			}
			l.tasks.Wait()
			op := failed.Load()
			reached = op != nil
			if reached && errors.Is(cause, syscall.ENOSPC) && op.Kind != "sync" && op.Kind != "remove" {
				require.NoError(t, l.Err(), "no room to %v", op)
				require.Equal(t, filled(0, end), readAll(t, l))
			}
			opts.fs = fs.PowerLoss(0.5, rand.New(rand.NewPCG(uint64(failing), 0)))
			l.abandon()
			l = open(t, memDir, opts)
			require.GreaterOrEqual(t, l.Offsets().End, durable, op)
			require.Equal(t, filled(0, l.Offsets().End), readAll(t, l), op)
			checkFiles(t, l)
		}
	}
}

func TestAFullDiskStillSealsReleasesAndReopens(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := crashfs.New()
		opts := inMemory(fs, configWith(func(c *Config) { c.IndexIntervalBytes = 0 }))
		l := open(t, memDir, opts)
		fill(t, l, buffered, 10)
		fs.SetFree(0)
		require.NoError(t, l.Close())
		l = open(t, memDir, opts)
		require.Equal(t, filled(0, 10), readAll(t, l))
		require.NoError(t, l.AdvanceStartOffset(2))

		_, err := l.Roll()
		require.ErrorIs(t, err, ErrDiskFull)
		sealed := l.Segments()[0]
		require.True(t, sealed.Synced)
		require.Empty(t, sealed.OffsetIndexPath)
		require.NoError(t, l.Release(10))
		require.Equal(t, Offsets{2, 10, 10, 10}, open(t, memDir, inMemory(fs.PowerLoss(0, nil), Config{})).Offsets())

		fill(t, l, synced, 2)
		time.Sleep(2 * retryDelay)
		require.Zero(t, open(t, memDir, inMemory(fs.PowerLoss(0, nil), Config{})).Stats().BytesScanned, "the checkpoint was retried")
		checkFiles(t, l)
	})
}

// smallFilesystem mounts a filesystem of 16 MiB.
func smallFilesystem(t *testing.T, kind string) string {
	dir, image := t.TempDir(), filepath.Join(t.TempDir(), "image")
	commands := [][]string{{"mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", dir}}
	if kind == "ext4" {
		commands = [][]string{{"truncate", "-s", "16M", image}, {"mkfs.ext4", "-q", image}, {"mount", "-o", "loop", image, dir}}
	}
	for _, command := range commands {
		if out, err := exec.Command(command[0], command[1:]...).CombinedOutput(); err != nil {
			testskip.Skip(t, fmt.Sprintf("the right to mount a small %s: %v: %v: %q", kind, command, err, out))
		}
	}
	t.Cleanup(func() { assert.NoError(t, exec.Command("umount", dir).Run()) })
	return dir
}

func TestARealFullFilesystem(t *testing.T) {
	for _, kind := range []string{"tmpfs", "ext4"} {
		t.Run(kind, func(t *testing.T) {
			root := smallFilesystem(t, kind)
			ballast := filepath.Join(root, "ballast")
			require.NoError(t, os.WriteFile(ballast, make([]byte, 8<<20), 0o600))
			dirs, opts := []string{filepath.Join(root, "logs")}, quiet(segmentsOf(1<<20))
			m := openManager(t, dirs, opts)
			l := create(t, m, "events", 0)
			var want []byte
			appendOne := func(i int) error {
				b := makeBatch(int64(i), 1, 30000)
				got, err := l.Append(b, AppendOptions{Buffered: i%3 != 0})
				if err == nil {
					want = append(want, stamped(b, got.BaseOffset, 0)...)
				}
				return err
			}
			for i, refused := 0, 0; refused < 10; i++ {
				if err := appendOne(i); err != nil {
					require.ErrorIs(t, err, ErrDiskFull)
					refused++
				}
			}
			require.True(t, string(want) == string(readAll(t, l)))

			require.NoError(t, os.Remove(ballast))
			for i := range 100 {
				require.NoError(t, appendOne(i))
			}
			require.NoError(t, m.Close())
			l, err := openManager(t, dirs, opts).Log(l.Partition())
			require.NoError(t, err)
			require.True(t, string(want) == string(readAll(t, l)))
		})
	}
}

func TestAppendsWaitRatherThanOutrunTheRecoveryPoint(t *testing.T) {
	fs := crashfs.New()
	opts := inMemory(fs, Config{})
	opts.limits = smallLimits
	opts.limits.narrowBytes, opts.limits.checkpointBytes = math.MaxInt32, math.MaxInt64
	l := open(t, memDir, opts)
	for range 50 {
		fill(t, l, buffered, 1)
		opts.fs = fs.Kill()
		require.LessOrEqual(t, open(t, memDir, opts).Stats().BytesScanned, opts.limits.recoveryBytes)
	}
}
