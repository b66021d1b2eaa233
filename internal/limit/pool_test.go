package limit

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
)

const mib = 1 << 20

func TestARequestLargerThanItsLaneRunsAloneAndDelaysNoOtherLane(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := NewBudget(128 * mib)
		large := b.Requests(64 * mib)
		release, err := large.Received.Reserve(t.Context(), 64*mib)
		require.NoError(t, err)
		require.Equal(t, int64(64*mib), b.Used())
		admitted := make(chan func(), 1)
		go func() {
			release, _ := large.Received.Reserve(t.Context(), 5*mib)
			admitted <- release
		}()
		synctest.Wait()
		require.Empty(t, admitted)
		require.True(t, large.Contended())

		for _, pool := range []*Pool{b.Requests(100).Decoded, b.Requests(mib).Received, b.Reads.Decoded, b.Copies.Decoded} {
			release, ok := pool.TryReserve(mib)
			require.True(t, ok)
			release()
		}
		require.NoError(t, b.Acquire(t.Context(), b.TransferBytes()))
		b.Release(b.TransferBytes())

		release()
		release()
		(<-admitted)()
		require.Zero(t, b.Used())
		require.False(t, large.Contended())
	})
}

func TestAFullQueueRefusesAtOnce(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		pool := NewBudget(128 * mib).Requests(64 * mib).Received
		_, err := pool.Reserve(t.Context(), 64*mib)
		require.NoError(t, err)
		ctx, cancel := context.WithCancel(t.Context())
		for range 1024 {
			go func() { _, _ = pool.Reserve(ctx, 64*mib) }()
		}
		synctest.Wait()
		_, err = pool.Reserve(ctx, 64*mib)
		require.True(t, errkind.Exhausted.Has(err), err)
		cancel()
		synctest.Wait()
		require.False(t, pool.Contended())
	})
}
