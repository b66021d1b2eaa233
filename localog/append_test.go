package localog

import (
	"bytes"
	"context"
	"encoding/binary"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/localog/batch"
)

const kafkaDir = "testdata/kafka"

func kafkaBatches(t testing.TB) (batches [][]byte) {
	for rest := readFile(t, segmentFile(kafkaDir, 100, logSuffix)); len(rest) > 0; {
		h, err := batch.Verify(rest)
		require.NoError(t, err)
		batches, rest = append(batches, rest[:h.Size]), rest[h.Size:]
	}
	return batches
}

func TestTheSameBatchesGiveKafkasBytes(t *testing.T) {
	dir, opts := partitionDir(t), quiet(configWith(func(c *Config) { c.IndexIntervalBytes = 200 }))
	l, err := Create(dir, Origin{FirstOffset: 100}, opts)
	require.NoError(t, err)
	for _, b := range kafkaBatches(t) {
		_, err := l.AppendAsFollower(b, buffered)
		require.NoError(t, err)
	}
	require.NoError(t, l.Close())
	want := snapshot(t, kafkaDir, "*100.[ilt][noi]*")
	require.Len(t, want, 3)
	require.Equal(t, want, snapshot(t, dir, "0*"))
	require.Equal(t, "0\n2\n4 139\n5 149\n", string(readFile(t, filepath.Join(dir, epochsFile))))

	require.NoError(t, os.Remove(segmentFile(dir, 100, ".index")))
	require.NoError(t, open(t, dir, opts).Close())
	require.Equal(t, want, snapshot(t, dir, "0*"), "rebuilt")
}

func TestOpensWhatAKilledKafkaLeft(t *testing.T) {
	dir := partitionDir(t)
	require.NoError(t, os.CopyFS(dir, os.DirFS(kafkaDir)))
	for _, preallocated := range []string{logSuffix, ".index", ".timeindex"} {
		require.NoError(t, os.Truncate(segmentFile(dir, 100, preallocated), 1<<20))
	}
	require.NoError(t, os.WriteFile(segmentFile(dir, 0, ".log.deleted"), nil, 0o600))
	l := open(t, dir, quiet(Config{}))
	require.Equal(t, Offsets{100, 100, 152, 152}, l.Offsets())
	require.Equal(t, slices.Concat(kafkaBatches(t)...), readAll(t, l))
	require.Equal(t, []EpochStart{{4, 139}, {5, 149}}, l.Epochs())
	require.NoFileExists(t, segmentFile(dir, 0, ".log.deleted"))
	offset, timestamp, err := l.OffsetForTimestamp(1700000000131)
	require.NoError(t, err)
	require.Equal(t, [2]int64{137, 1700000000135}, [2]int64{offset, timestamp}, "inside a zstd batch")

	require.NoError(t, l.Truncate(140))
	require.Empty(t, readFile(t, segmentFile(dir, 100, txnSuffix)))
	require.NoFileExists(t, segmentFile(dir, 142, snapshotSuffix))
}

func TestCompressedBatchesPassThroughUntouched(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), Config{}))
	var want []byte
	for i, b := range kafkaBatches(t)[12:17] {
		require.Equal(t, byte(i), b[22], "codec")
		given := bytes.Clone(b)
		appendAll(t, l, synced, given)
		require.Equal(t, b, given, "the caller's bytes")
		want = append(want, stamped(b, int64(3*i), 0)...)
	}
	require.Equal(t, want, readAll(t, l))
}

func TestBadAppendsChangeNothing(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), configWith(func(c *Config) { c.SegmentBytes, c.MaxMessageBytes = 1000, 400 })))
	fill(t, l, synced, 1)
	good := makeBatch(0, 2, 10)
	for name, c := range map[string]struct {
		data []byte
		want error
	}{
		"nothing":         {nil, ErrInvalidBatch},
		"cut short":       {slices.Concat(good, good[:70]), ErrInvalidBatch},
		"wrong CRC":       {slices.Concat(good, flipByte(70)(bytes.Clone(good))), ErrInvalidBatch},
		"old magic":       {kafkaBatches(t)[0], ErrInvalidBatch},
		"control":         {resealed(good, func(b []byte) { b[22] |= 0x20 }), ErrInvalidBatch},
		"unknown codec":   {resealed(good, func(b []byte) { b[22] = 5 }), ErrInvalidBatch},
		"not gzip":        {resealed(good, func(b []byte) { b[22] = 1 }), ErrInvalidBatch},
		"wrong count":     {resealed(good, func(b []byte) { b[60] = 3 }), ErrInvalidBatch},
		"record length":   {resealed(good, func(b []byte) { b[61] += 2 }), ErrInvalidBatch},
		"repeated offset": {resealed(good, func(b []byte) { b[64] = 2 }), ErrInvalidBatch},
		"large batch":     {sizedBatch(0, 401), ErrTooLarge},
		"large append":    {bytes.Repeat(sizedBatch(0, 400), 3), ErrTooLarge},
	} {
		_, err := l.Append(c.data, synced)
		require.ErrorIs(t, err, c.want, name)
		require.NotErrorIs(t, err, batch.ErrCorrupt, "bad input is not damage")
	}
	_, err := l.Append(good, AppendOptions{ExpectedBaseOffset: new(int64(0))})
	require.ErrorIs(t, err, ErrOffsetMismatch)
	_, err = l.AppendAsFollower(good, synced)
	require.ErrorIs(t, err, ErrOffsetMismatch)
	_, err = l.AppendAsFollower(slices.Concat(stamped(good, 5, 0), stamped(good, 6, 0)), synced)
	require.ErrorIs(t, err, ErrInvalidBatch)
	require.Equal(t, filled(0, 1), readAll(t, l))

	appendAll(t, l, AppendOptions{ExpectedBaseOffset: new(int64(1))}, sizedBatch(0, 400))
}

func TestAMissingMaxTimestampIsCorrected(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), Config{}))
	right := makeBatch(500, 3, 10)
	unset := resealed(right, func(b []byte) { binary.BigEndian.PutUint64(b[35:], math.MaxUint64) })
	given := bytes.Clone(unset)
	appendAll(t, l, synced, given)
	require.Equal(t, stamped(right, 0, 0), readAll(t, l))
	require.Equal(t, unset, given)
}

func TestManyBatchesInOneAppend(t *testing.T) {
	l := open(t, partitionDir(t), quiet(Config{}))
	want := filled(0, 1500) // more buffers than one system call takes
	appendAll(t, l, synced, want)
	require.Equal(t, want, readAll(t, l))
}

func TestConfigIsRefusedWithKeyValueAndRange(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), Config{}))
	for _, size := range []int64{-1, 13, 1<<40 + 1} {
		require.ErrorIs(t, l.SetConfig(segmentsOf(size)), ErrInvalidArgument)
	}
	require.EqualError(t, l.SetConfig(segmentsOf(13)), "invalid argument: segment.bytes is 13, and must be from 14 to 1099511627776")
	require.Equal(t, DefaultConfig(), l.Config())
}

func TestEachRollHasItsReason(t *testing.T) {
	for name, c := range map[string]struct {
		change func(*Config)
		reason RollReason
		bases  []int64
	}{
		"a batch that ends on the limit stays": {func(c *Config) { c.SegmentBytes = 600 }, RollSize, []int64{0, 3, 6}},
		"one byte less":                        {func(c *Config) { c.SegmentBytes = 599 }, RollSize, []int64{0, 2, 4, 6}},
		"record time":                          {func(c *Config) { c.SegmentMs = 4 }, RollTime, []int64{0, 5}},
		"time index":                           {func(c *Config) { c.IndexIntervalBytes, c.SegmentIndexBytes = 0, 48 }, RollIndexFull, []int64{0, 4}},
	} {
		l := open(t, memDir, inMemory(crashfs.New(), configWith(c.change)))
		fill(t, l, buffered, 8)
		require.Equal(t, c.bases, baseOffsets(l), name)
		require.Equal(t, map[RollReason]int64{c.reason: int64(len(c.bases) - 1)}, l.Stats().Rolls, name)
	}
}

func TestAFullOffsetIndexRolls(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), configWith(func(c *Config) { c.IndexIntervalBytes, c.SegmentIndexBytes = 0, 48 })))
	appendAll(t, l, buffered, slices.Repeat([][]byte{sizedBatch(1, 200)}, 8)...)
	require.Equal(t, []int64{0, 7}, baseOffsets(l))
}

func TestTheIndexLimitScalesOnlyPastKafkasSegmentLimit(t *testing.T) {
	for size, rolls := range map[int64]bool{math.MaxInt32: true, math.MaxInt32 + 1: true, 64 << 30: false} {
		config := configWith(func(c *Config) { c.SegmentBytes, c.IndexIntervalBytes, c.SegmentIndexBytes = size, 0, 48 })
		l := open(t, memDir, inMemory(crashfs.New(), config))
		fill(t, l, buffered, 64)
		require.Equal(t, rolls, len(l.Segments()) > 1, size)
	}
}

func TestAKafkaFormatSegmentRollsForItsRelativeOffsets(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), segmentsOf(1<<40)))
	for _, offset := range []int64{0, math.MaxInt32, math.MaxInt32 + 1} {
		_, err := l.AppendAsFollower(stamped(sizedBatch(0, 200), offset, 0), synced)
		require.NoError(t, err)
	}
	require.Equal(t, []int64{0, math.MaxInt32 + 1}, baseOffsets(l))
	require.Equal(t, map[RollReason]int64{RollOffsets: 1}, l.Stats().Rolls)
}

func TestJitterSpreadsRollsAndNeverDelaysThem(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), configWith(func(c *Config) { c.SegmentMs, c.SegmentJitterMs = 10, 5 })))
	fill(t, l, buffered, 400)
	lengths := map[int64]bool{}
	for _, s := range l.Segments() {
		if s.Sealed {
			lengths[s.NextOffset-s.BaseOffset] = true
			require.InDelta(t, 9, s.NextOffset-s.BaseOffset, 2)
		}
	}
	require.Greater(t, len(lengths), 2)
}

func TestAnIdleLogRollsByTheWallClockAcrossRestarts(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		sealed := make(chan *Log, 1)
		opts := inMemory(crashfs.New(), configWith(func(c *Config) { c.SegmentMs = time.Hour.Milliseconds() }))
		opts.OnSealed = func(l *Log) { sealed <- l }
		l := open(t, memDir, opts)
		rollsAfter := func(d time.Duration) bool {
			time.Sleep(d)
			rolled, err := l.RollIfDue()
			require.NoError(t, err)
			return rolled
		}
		require.False(t, rollsAfter(2*time.Hour), "an empty segment has no age")
		appendAll(t, l, synced, sizedBatch(4102444800000, 200)) // dated 2100
		require.False(t, rollsAfter(40*time.Minute))
		appendAll(t, l, synced, sizedBatch(4102444800000, 200))
		require.NoError(t, l.Close())
		l = open(t, memDir, opts)
		require.False(t, rollsAfter(19*time.Minute))
		require.True(t, rollsAfter(2*time.Minute))
		require.Same(t, l, <-sealed)
		require.Equal(t, SegmentInfo{
			NextOffset: 2, Size: 400, MaxTimestamp: 4102444800000, LastWritten: time.UnixMilli(time.Now().Add(-21 * time.Minute).UnixMilli()),
			Epochs: []EpochStart{{0, 0}}, Sealed: true, Synced: true, LogPath: segmentFile(memDir, 0, ".log"),
			OffsetIndexPath: segmentFile(memDir, 0, ".index"), TimeIndexPath: segmentFile(memDir, 0, ".timeindex"),
		}, l.Segments()[0])

		readAll(t, l)
		require.Positive(t, l.Stats().OpenFiles)
		time.Sleep(3 * time.Minute)
		require.Zero(t, l.Stats().OpenFiles, "descriptors are held only after recent use")
	})
}

func TestFlushSettingsBoundWhatAPowerLossTakes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		fs := crashfs.New()
		l := open(t, memDir, inMemory(fs, configWith(func(c *Config) { c.FlushMessages, c.FlushMs = 3, 1000 })))
		durable := func() int64 { return open(t, memDir, inMemory(fs.PowerLoss(0, nil), Config{})).Offsets().End }
		fill(t, l, buffered, 2)
		require.Equal(t, int64(0), durable())
		fill(t, l, buffered, 2)
		require.Equal(t, int64(3), durable())
		time.Sleep(1001 * time.Millisecond)
		require.Equal(t, int64(4), durable())
	})
}

func TestLeaderEpochs(t *testing.T) {
	opts := inMemory(crashfs.New(), Config{})
	l := open(t, memDir, opts)
	for _, epoch := range []int32{2, 3, 5, 5, 8} {
		require.NoError(t, l.StartEpoch(epoch))
		if epoch != 3 {
			fill(t, l, buffered, 2)
		}
	}
	require.ErrorIs(t, l.StartEpoch(7), ErrInvalidArgument)
	want := []EpochStart{{2, 0}, {5, 2}, {8, 6}}
	require.Equal(t, want, l.Epochs())
	for asked, answer := range map[int32]EpochStart{-1: {-1, -1}, 1: {1, 0}, 2: {2, 2}, 4: {2, 2}, 5: {5, 6}, 8: {8, 8}, 9: {-1, -1}} {
		epoch, end := l.EndOfEpoch(asked)
		require.Equal(t, answer, EpochStart{epoch, end}, asked)
	}

	require.NoError(t, l.Close())
	require.NoError(t, l.pool.ReplaceFile(memDir+"/"+epochsFile, []byte("0\n3\n2 0\n")))
	l = open(t, memDir, opts)
	require.Equal(t, want, l.Epochs(), "rebuilt")
	require.NoError(t, l.AdvanceStartOffset(3))
	require.NoError(t, l.Truncate(6))
	require.Equal(t, []EpochStart{{5, 3}}, l.Epochs())
}

func TestConcurrentProducersAtTheSizeLimit(t *testing.T) {
	const producers, each = 8, 60
	opts := quiet(segmentsOf(4000))
	opts.limits = smallLimits
	l := open(t, partitionDir(t), opts)
	want := make([][]byte, producers*each)
	ctx, cancel := context.WithCancel(t.Context())
	var tailed []byte
	var writers, reader sync.WaitGroup
	reader.Go(func() {
		for offset := int64(0); l.Wait(ctx, offset, false) == nil; {
			content, next, err := readOnce(l, offset, ReadOptions{MaxBytes: 700})
			if !assert.NoError(t, err) {
				return
			}
			tailed, offset = append(tailed, content...), next
		}
	})
	for p := range producers {
		writers.Go(func() {
			for i := range each {
				b := sizedBatch(int64(p*each+i), 200)
				if got, err := l.Append(b, AppendOptions{Buffered: p%2 == 0}); assert.NoError(t, err) {
					assert.Greater(t, l.Offsets().End, got.LastOffset, "an append that has returned can be read")
					want[got.BaseOffset] = stamped(b, got.BaseOffset, 0)
				}
			}
		})
	}
	writers.Wait()
	cancel()
	reader.Wait()
	require.Equal(t, slices.Concat(want...), tailed)
	for _, s := range l.Segments() {
		require.Equal(t, int64(4000), s.Size)
	}
	checkFiles(t, l)
}

func TestRollingAndReleasingUnderSustainedLoad(t *testing.T) {
	const total = 1500
	sealed := make(chan struct{}, 1)
	opts := inMemory(crashfs.New(), segmentsOf(2000))
	opts.limits, opts.MaxOpenFiles = smallLimits, 5
	opts.OnSealed = func(*Log) {
		select {
		case sealed <- struct{}{}:
		default:
		}
	}
	l := open(t, memDir, opts)
	ctx, cancel := context.WithCancel(t.Context())
	var others sync.WaitGroup
	for range 3 {
		others.Go(func() {
			for seen := int64(0); l.Wait(ctx, seen, false) == nil; seen = l.Offsets().End {
				from := l.Offsets().LocalStart
				if content, next, err := readOnce(l, from, ReadOptions{MaxBytes: 900}); err != nil {
					assert.ErrorIs(t, err, ErrOutOfRange)
				} else {
					assert.Equal(t, filled(from, next), content)
				}
			}
		})
	}
	defer others.Wait()
	defer cancel()
	others.Go(func() {
		for offset := range int64(total + 1) {
			_, err := l.Append(sizedBatch(offset, 200), buffered)
			assert.NoError(t, err)
		}
	})
	var copied []byte
	for len(copied) < total*200 {
		<-sealed
		for _, s := range l.Segments() {
			if s.Synced {
				content, err := l.pool.ReadFile(s.LogPath, s.Size)
				require.NoError(t, err)
				copied = append(copied, content...)
				require.NoError(t, l.Release(s.NextOffset))
			}
		}
	}
	require.Equal(t, filled(0, total), copied)
	cancel()
	others.Wait()
	checkFiles(t, l)
}
