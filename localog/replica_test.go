package localog

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
)

func replicated(fs *crashfs.FS) Options {
	return inMemory(fs, configWith(func(c *Config) { c.Replicated = true }))
}

func roll(t *testing.T, l *Log) {
	t.Helper()
	_, err := l.Roll()
	require.NoError(t, err)
}

func endOfEpoch(l *Log, epoch int32) EpochStart {
	found, end := l.EndOfEpoch(epoch)
	return EpochStart{found, end}
}

func TestEpochsOfTieredRecordsComeBack(t *testing.T) {
	history := []EpochStart{{3, 0}, {8, 100}, {9, 393}}
	l := open(t, memDir, replicated(crashfs.New()))
	require.NoError(t, l.RestartAt(452, 0))
	require.NoError(t, l.StartEpoch(10))
	require.Equal(t, EpochStart{-1, -1}, endOfEpoch(l, 8), "the log cannot know")
	require.ErrorIs(t, l.RestoreEpochs([]EpochStart{{11, 0}}), ErrInvalidArgument)
	require.ErrorIs(t, l.RestoreEpochs([]EpochStart{{8, 100}, {3, 0}}), ErrInvalidArgument)
	require.NoError(t, l.RestoreEpochs(history))
	require.Equal(t, EpochStart{8, 393}, endOfEpoch(l, 8))
	require.NoError(t, l.RestoreEpochs([]EpochStart{{1, 0}}))
	require.Equal(t, append(history, EpochStart{10, 452}), l.Epochs(), "what the log knows is never replaced")

	require.NoError(t, l.Truncate(200))
	require.Equal(t, history[:2], l.Epochs())

	require.NoError(t, l.RestartWithEpochs(393, 50, history))
	require.Equal(t, []EpochStart{{3, 50}, {8, 100}}, l.Epochs())
}

func TestACrashInARestartLeavesTheEpochsOfTheOldLogOrTheNew(t *testing.T) {
	fs, random := crashfs.New(), rand.New(rand.NewPCG(1, 1))
	l := open(t, memDir, replicated(fs))
	require.NoError(t, l.StartEpoch(1))
	fill(t, l, synced, 2)
	byEnd := map[int64][]EpochStart{2: {{1, 0}}, 452: {{3, 0}, {8, 100}}, 50: {{3, 0}}, 70: nil}
	images := record(fs, func(*atomic.Int64) {
		require.NoError(t, l.RestartWithEpochs(452, 0, byEnd[452]))
		require.NoError(t, l.Truncate(50))
		require.NoError(t, l.RestartAt(70, 0))
	})
	seen := map[int64]bool{}
	for _, at := range images {
		for _, fs := range at.outcomes(random) {
			l := open(t, memDir, replicated(fs))
			end := l.Offsets().End
			seen[end] = true
			require.True(t, slices.Equal(byEnd[end], l.Epochs()), "before %v: %v up to %d", at.op, l.Epochs(), end)
			checkFiles(t, l)
		}
	}
	require.Len(t, seen, len(byEnd))
}

func TestASegmentIsOfferedOnceItIsCommitted(t *testing.T) {
	opts, announced := replicated(crashfs.New()), make(chan struct{}, 10)
	opts.OnSealed = func(*Log) { announced <- struct{}{} }
	l := open(t, memDir, opts)
	fill(t, l, synced, 3)
	roll(t, l)
	<-announced
	next := l.NextCommit()
	l.AdvanceHighWatermark(2)
	require.True(t, l.Segments()[0].Synced)
	require.Empty(t, l.CommittedSegments())
	require.ErrorIs(t, l.ReleaseSegment(l.Segments()[0]), ErrInvalidArgument)
	select {
	case <-next:
		t.Fatal("signalled below the segment's end")
	default:
	}

	l.AdvanceHighWatermark(3)
	<-next
	<-announced
	require.Len(t, l.CommittedSegments(), 1)

	next = l.NextCommit()
	require.NoError(t, l.Close())
	<-next
	<-l.NextCommit()
}

func TestReleaseSegmentSparesRecordsWrittenAfterATruncation(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), Config{}))
	fill(t, l, synced, 3)
	roll(t, l)
	copied := l.CommittedSegments()[0]
	require.NoError(t, l.Truncate(1))
	fill(t, l, synced, 2)
	roll(t, l)
	require.NoError(t, l.ReleaseSegment(copied))
	require.Zero(t, l.Offsets().LocalStart)
	require.NoError(t, l.ReleaseSegment(l.CommittedSegments()[0]))
	require.Equal(t, int64(3), l.Offsets().LocalStart)
}

func TestReleasedRecordsStayCommittedThroughACrash(t *testing.T) {
	fs := crashfs.New()
	l := open(t, memDir, replicated(fs))
	fill(t, l, synced, 3)
	roll(t, l)
	l.AdvanceHighWatermark(3)
	require.NoError(t, l.Release(3))
	require.Equal(t, Offsets{0, 3, 3, 3}, open(t, memDir, replicated(fs.Kill())).Offsets())
}

func TestOpenWithIDKeepsTopicsApart(t *testing.T) {
	opts, id := inMemory(crashfs.New(), Config{}), NewTopicID()
	require.NoError(t, open(t, memDir, opts).Close())
	for _, dir := range []string{memDir, memDir, "/logs/events-1"} {
		l, err := OpenWithID(dir, id, opts)
		require.NoError(t, err)
		require.Equal(t, id, TopicID(l.TopicID()))
		require.NoError(t, l.Close())
	}
	_, err := OpenWithID(memDir, NewTopicID(), opts)
	require.ErrorIs(t, err, ErrExists)
	require.ErrorContains(t, err, id.String())
	_, err = OpenWithID(memDir, TopicID{}, opts)
	require.ErrorIs(t, err, ErrInvalidArgument)

	parsed, err := ParseTopicID(id.String())
	require.NoError(t, err)
	require.Equal(t, id, parsed)
	_, err = ParseTopicID("orders")
	require.ErrorIs(t, err, ErrInvalidArgument)
}

func TestAToolThatOpensAReplicaCommitsNothing(t *testing.T) {
	for name, c := range map[string]struct {
		use  func(*Log)
		want int64
	}{
		"it reads":            {func(l *Log) { readAll(t, l) }, 2},
		"it rolls":            {func(l *Log) { roll(t, l) }, 2},
		"it sets a config":    {func(l *Log) { require.NoError(t, l.SetConfig(segmentsOf(5000))) }, 2},
		"it sets Replicated":  {func(l *Log) { require.NoError(t, l.SetConfig(replicated(nil).Config)) }, 2},
		"it appends, so owns": {func(l *Log) { fill(t, l, synced, 1) }, 6},
	} {
		fs := crashfs.New()
		l := open(t, memDir, replicated(fs))
		fill(t, l, synced, 5)
		l.AdvanceHighWatermark(2)
		require.NoError(t, l.Close())
		l = open(t, memDir, inMemory(fs, Config{}))
		c.use(l)
		require.NoError(t, l.Close())
		require.Equal(t, c.want, open(t, memDir, replicated(fs)).Offsets().HighWatermark, name)
	}
}

func TestAFollowerRefusesAnOlderEpochAfterNewerRecords(t *testing.T) {
	l := open(t, memDir, replicated(crashfs.New()))
	follow := func(epochs ...int32) error {
		var batches []byte
		for i, epoch := range epochs {
			batches = append(batches, stamped(sizedBatch(0, 200), l.Offsets().End+int64(i), epoch)...)
		}
		_, err := l.AppendAsFollower(batches, synced)
		return err
	}
	require.NoError(t, follow(2, 5))
	require.ErrorIs(t, follow(4), ErrInvalidArgument)
	require.ErrorIs(t, follow(7, 6), ErrInvalidArgument)
	require.Equal(t, []EpochStart{{2, 0}, {5, 1}}, l.Epochs())
	require.NoError(t, l.StartEpoch(9))
	require.NoError(t, follow(6), "an epoch with no records is no history")
	require.Equal(t, []EpochStart{{2, 0}, {5, 1}, {6, 2}}, l.Epochs())
}

func TestReadSaysWhyAnOffsetIsOutOfRange(t *testing.T) {
	l := open(t, memDir, replicated(crashfs.New()))
	require.NoError(t, l.RestartAt(20, 10))
	for offset, want := range map[int64]error{-1: ErrDeleted, 9: ErrDeleted, 10: ErrTiered, 19: ErrTiered, 21: ErrPastEnd} {
		_, err := l.Read(offset, ReadOptions{})
		require.ErrorIs(t, err, ErrOutOfRange)
		require.ErrorIs(t, err, want, offset)
	}
}
