package localog

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
)

// image is the filesystem just before an operation, during a numbered step of a test.
type image struct {
	fs   *crashfs.FS
	op   crashfs.Op
	step int64
}

// record takes an image before every operation of work, and one after it.
func record(fs *crashfs.FS, work func(step *atomic.Int64)) (images []image) {
	var mu sync.Mutex
	var step atomic.Int64
	take := func(op crashfs.Op) error {
		mu.Lock()
		defer mu.Unlock()
		// Background work may overlap the end of a step. The image must belong to one.
		for {
			at := step.Load()
			if taken := fs.Kill(); at == step.Load() {
				images = append(images, image{taken, op, at})
				return nil
			}
		}
	}
	fs.Before(take)
	work(&step)
	fs.Before(nil)
	_ = take(crashfs.Op{Kind: "the end"})
	mu.Lock()
	defer mu.Unlock()
	return images
}

// outcomes returns what may be found after a crash: everything, only what was synced, and mixtures.
func (i image) outcomes(random *rand.Rand) []*crashfs.FS {
	return []*crashfs.FS{i.fs.PowerLoss(0, random), i.fs.PowerLoss(0.5, random), i.fs.PowerLoss(0.9, random), i.fs.Kill()}
}

func seeds(short, long uint64) uint64 {
	if testing.Short() {
		return short
	}
	return long
}

func TestPowerLossAtEveryWriteSyncAndRename(t *testing.T) {
	seen := map[string]bool{}
	for seed := range seeds(2, 20) {
		random := rand.New(rand.NewPCG(seed, 1))
		d := newDriver(t, random.IntN)
		states := []model{{}}
		images := record(d.fs, func(step *atomic.Int64) {
			d.open()
			for range 50 {
				d.step()
				states = append(states, d.model)
				step.Add(1)
			}
			require.NoError(t, d.log.Close())
			states = append(states, d.model)
		})

		check := func(fs *crashfs.FS, at image) *Log {
			opts := d.opts
			opts.fs = fs
			l, err := Open(memDir, opts)
			require.NoError(t, err, "seed %d, crash before %v", seed, at.op)
			require.NoError(t, survives(l, states[at.step], states[at.step+1]), "seed %d, crash before %v", seed, at.op)
			return l
		}
		for n, at := range images {
			seen[at.op.Kind] = true
			seen["conversion"] = seen["conversion"] || strings.Contains(at.op.Path, ".index64")
			for _, fs := range at.outcomes(random) {
				l := check(fs, at)
				appendAll(t, l, buffered, makeBatch(0, 1, 10))
				checkFiles(t, l)
			}
			if n%10 != 0 {
				continue
			}
			// The recovery after a kill is itself cut short by a power loss.
			for _, again := range record(at.fs, func(*atomic.Int64) { check(at.fs, at).abandon() }) {
				checkFiles(t, check(again.fs.PowerLoss(0.5, random), at))
			}
		}
	}
	for _, kind := range []string{"write", "sync", "rename", "truncate", "remove", "conversion"} {
		require.True(t, seen[kind], "no crash came before a %s", kind)
	}
}

func TestPowerLossDuringTheSwitchToWideIndexesRescansLittle(t *testing.T) {
	fs, random := crashfs.New(), rand.New(rand.NewPCG(1, 1))
	opts := inMemory(fs, configWith(func(c *Config) { c.IndexIntervalBytes = 0 }))
	opts.limits = defaultLimits
	opts.limits.narrowBytes = 4000
	l := open(t, memDir, opts)
	fill(t, l, synced, 20)
	require.NoError(t, l.maintaining(l.checkpoint))

	images := record(fs, func(*atomic.Int64) { fill(t, l, synced, 1) })
	require.True(t, l.Segments()[0].WideIndexes)
	for _, at := range images {
		for _, opts.fs = range at.outcomes(random) {
			l := open(t, memDir, opts)
			end := l.Offsets().End
			require.Contains(t, []int64{20, 21}, end)
			require.Equal(t, filled(0, end), readAll(t, l))
			require.LessOrEqual(t, l.Stats().BytesScanned, int64(200), "crash before %v", at.op)
			checkFiles(t, l)
		}
	}
}

func TestDowngradeSurvivesACrashAtEveryStep(t *testing.T) {
	fs, random := crashfs.New(), rand.New(rand.NewPCG(2, 2))
	opts := inMemory(fs, segmentsOf(5000))
	opts.limits = smallLimits
	l := open(t, memDir, opts)
	fill(t, l, buffered, 45)
	require.NoError(t, l.AdvanceStartOffset(3))
	require.NoError(t, l.Close())
	fs.SetFree(smallLimits.narrowBytes + checkpointBytes)

	downgrade := func(fs *crashfs.FS) error {
		opts.fs = fs
		return Downgrade(context.Background(), memDir, DowngradeOptions{Options: opts})
	}
	finish := func(fs *crashfs.FS, when string) {
		opts.fs = fs
		if l, err := Open(memDir, opts); err != nil {
			require.ErrorContains(t, err, "downgrade", when)
		} else {
			require.Equal(t, filled(3, 45), readAll(t, l), when)
			require.NoError(t, l.Close())
		}
		require.NoError(t, downgrade(fs), when)
		l := open(t, memDir, opts)
		require.Equal(t, []int64{0, 7, 14, 21, 25, 32, 39}, baseOffsets(l), when)
		require.Equal(t, filled(3, 45), readAll(t, l), when)
		checkFiles(t, l)
	}
	for n, at := range record(fs, func(*atomic.Int64) { require.NoError(t, downgrade(fs)) }) {
		for _, outcome := range at.outcomes(random) {
			finish(outcome, fmt.Sprint("crash before ", at.op))
		}
		if n%5 == 0 || !testing.Short() {
			for _, again := range record(at.fs, func(*atomic.Int64) { require.NoError(t, downgrade(at.fs)) }) {
				finish(again.fs.PowerLoss(0.5, random), fmt.Sprint("kill before ", at.op, ", power loss before ", again.op))
			}
		}
	}
}

func TestCreateAndDeleteAreAtomicUnderPowerLoss(t *testing.T) {
	fs, random := crashfs.New(), rand.New(rand.NewPCG(3, 3))
	opts, dirs, p := inMemory(fs, Config{}), []string{"/a", "/b"}, Partition{"events", 0}
	origin := Origin{TopicID: [16]byte{7}, FirstOffset: 100, StartOffset: 40}
	const creating, created, deleting, deleted = 0, 1, 2, 3
	images := record(fs, func(step *atomic.Int64) {
		m := openManager(t, dirs, opts)
		l, err := m.Create(p, origin)
		require.NoError(t, err)
		step.Store(created)
		fill(t, l, synced, 2)
		step.Store(deleting)
		require.NoError(t, m.Delete(p))
		step.Store(deleted)
	})
	for _, at := range images {
		for _, opts.fs = range at.outcomes(random) {
			m := openManager(t, dirs, opts)
			if l, err := m.Log(p); err != nil {
				require.ErrorIs(t, err, ErrNotFound, at.op)
				require.NotEqual(t, int64(created), at.step)
			} else {
				require.NotEqual(t, int64(deleted), at.step)
				require.Equal(t, origin, Origin{l.TopicID(), l.Offsets().LocalStart, l.Offsets().Start})
				require.True(t, at.step != deleting || l.Offsets().End == 102)
			}
			names, err := opts.fs.List("/a")
			require.NoError(t, err)
			require.NotContains(t, strings.Join(names, " "), "-delete")
		}
	}
}
