package localog

import (
	"context"
	"io"
	"math"
	"net"
	"path/filepath"
	"testing"
	"testing/iotest"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
)

func openRange(t *testing.T, l *Log, offset int64) *Range {
	r, err := l.Read(offset, ReadOptions{MaxBytes: math.MaxInt64})
	require.NoError(t, err)
	t.Cleanup(func() { r.Close() })
	return r
}

func TestARangeOutlivesTheReleaseOfItsSegment(t *testing.T) {
	opts := quiet(segmentsOf(1000))
	opts.MaxOpenFiles = 1
	l := open(t, partitionDir(t), opts)
	fill(t, l, synced, 7)
	_, err := l.Roll()
	require.NoError(t, err)
	r := openRange(t, l, 1)
	require.NoError(t, l.Release(6))
	require.Equal(t, Offsets{0, 5, 7, 7}, l.Offsets())
	_, err = l.Read(1, ReadOptions{})
	require.ErrorIs(t, err, ErrOutOfRange)
	require.Equal(t, filled(5, 7), readAll(t, l))

	require.NoError(t, iotest.TestReader(r, filled(1, 5)))
	require.Len(t, snapshot(t, l.Dir(), "00000000000000000000.*"), 1)
	require.NoError(t, r.Close())
	require.Empty(t, snapshot(t, l.Dir(), "00000000000000000000.*"))
	_, err = r.ReadAt(make([]byte, 1), 0)
	require.ErrorIs(t, err, ErrClosed)
}

func TestARangeNeverReturnsWhatReplacedItsBatches(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), Config{}))
	fill(t, l, synced, 3)
	r := openRange(t, l, 1)
	require.NoError(t, l.Truncate(1))
	appendAll(t, l, synced, sizedBatch(7, 200), sizedBatch(8, 200))
	content, err := io.ReadAll(r)
	require.ErrorIs(t, err, ErrOutOfRange)
	require.Empty(t, content)

	r = openRange(t, l, 1)
	require.NoError(t, l.Close())
	_, err = io.ReadAll(r)
	require.ErrorIs(t, err, ErrClosed)
}

func TestSendToWaitsForASocketWithoutHoldingADescriptor(t *testing.T) {
	opts := quiet(Config{})
	opts.MaxOpenFiles = 1
	l := open(t, partitionDir(t), opts)
	want := filled(0, 20000) // far more than a socket buffers
	appendAll(t, l, buffered, want)
	t.Chdir(t.TempDir()) // a socket's path must be short
	listener, err := net.Listen("unix", filepath.Join(".", "socket"))
	require.NoError(t, err)
	defer listener.Close()
	client, err := net.Dial("unix", listener.Addr().String())
	require.NoError(t, err)
	defer client.Close()
	server, err := listener.Accept()
	require.NoError(t, err)

	r, done := openRange(t, l, 1), make(chan error)
	go func() {
		_, err := r.SendTo(server.(*net.UnixConn))
		server.Close()
		done <- err
	}()
	first := make([]byte, 100)
	_, err = io.ReadFull(client, first)
	require.NoError(t, err)
	_, err = l.Roll()
	require.NoError(t, err)
	rest, err := io.ReadAll(client)
	require.NoError(t, err)
	require.NoError(t, <-done)
	require.True(t, string(want[200:]) == string(first)+string(rest))
}

func TestTheHighWatermarkBoundsConsumers(t *testing.T) {
	opts := inMemory(crashfs.New(), configWith(func(c *Config) { c.Replicated, c.IndexIntervalBytes = true, 0 }))
	l := open(t, memDir, opts)
	fill(t, l, buffered, 3)
	appendAll(t, l, buffered, makeBatch(3, 4, 1))
	for _, c := range []struct{ advance, watermark, next int64 }{{0, 0, 0}, {2, 2, 2}, {1, 2, 2}, {5, 5, 3}} {
		l.AdvanceHighWatermark(c.advance)
		require.Equal(t, c.watermark, l.Offsets().HighWatermark)
		content, next, err := readOnce(l, 0, ReadOptions{MaxBytes: 1 << 20, AtLeastOne: true})
		require.NoError(t, err)
		require.Equal(t, c.next, next)
		require.Equal(t, filled(0, c.next), content)
	}
	offset, _, err := l.OffsetForTimestamp(5)
	require.NoError(t, err)
	require.Equal(t, int64(-1), offset)
	require.ErrorIs(t, l.AdvanceStartOffset(6), ErrOutOfRange)
	_, err = l.Roll()
	require.NoError(t, err)
	require.NoError(t, l.Release(7))
	require.NoError(t, l.Close())

	l = open(t, memDir, opts)
	require.Equal(t, Offsets{0, 0, 5, 7}, l.Offsets())
	l.AdvanceHighWatermark(99)
	require.NoError(t, l.Truncate(2))
	fill(t, l, buffered, 3)
	require.Equal(t, Offsets{0, 0, 2, 5}, l.Offsets())
}

func TestTimestampZeroFindsAStartOffsetInsideABatch(t *testing.T) {
	l := open(t, memDir, inMemory(crashfs.New(), Config{}))
	appendAll(t, l, synced, makeBatch(1000, 100, 1), makeBatch(1100, 100, 1))
	require.NoError(t, l.AdvanceStartOffset(150))
	offset, timestamp, err := l.OffsetForTimestamp(0)
	require.NoError(t, err)
	require.Equal(t, [2]int64{150, 1150}, [2]int64{offset, timestamp})
}

func TestWaitEndsOnDataCancellationOrClose(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := open(t, memDir, inMemory(crashfs.New(), Config{}))
		waitUntil := func(ctx context.Context, event func()) error {
			done := make(chan error, 1)
			go func() { done <- l.Wait(ctx, l.Offsets().End, false) }()
			synctest.Wait()
			require.Empty(t, done)
			event()
			return <-done
		}
		require.NoError(t, waitUntil(t.Context(), func() { fill(t, l, buffered, 1) }))
		require.NoError(t, waitUntil(t.Context(), func() { fill(t, l, synced, 1) }))
		require.ErrorIs(t, waitUntil(t.Context(), func() { require.NoError(t, l.Truncate(1)) }), ErrOutOfRange)
		require.ErrorIs(t, waitUntil(context.WithCancel(t.Context())), context.Canceled)
		require.ErrorIs(t, waitUntil(t.Context(), func() { require.NoError(t, l.Close()) }), ErrClosed)
	})
}
