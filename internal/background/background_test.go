package background

import (
	"context"
	"errors"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
)

func TestWorkOutlivesAWaiterThatGivesUp(t *testing.T) {
	group, release := NewGroup(), make(chan struct{})
	defer group.Stop()
	result := Start(group, func(ctx context.Context) (int, error) {
		<-release
		return 7, ctx.Err()
	})
	gaveUp, cancel := context.WithCancel(t.Context())
	cancel()
	_, err := result.Wait(gaveUp)
	close(release)
	require.ErrorIs(t, err, context.Canceled)
	value, err := result.Wait(t.Context())
	require.NoError(t, err)
	require.Equal(t, 7, value)
}

func TestWorkIsAnsweredAfterStopAndAfterAPanic(t *testing.T) {
	group := NewGroup()
	_, err := Start(group, func(context.Context) (int, error) { panic("bug") }).Wait(t.Context())
	require.Equal(t, errkind.Internal, errkind.KindOf(err))

	untilStopped := func(ctx context.Context) (int, error) {
		<-ctx.Done()
		return 0, ctx.Err()
	}
	running := Start(group, untilStopped)
	group.Stop()
	require.True(t, running.Done())
	for _, result := range []*Result[int]{running, Start(group, untilStopped)} {
		_, err := result.Wait(t.Context())
		require.Equal(t, errkind.Unavailable, errkind.KindOf(err))
	}
}

func TestALockHoldsUpOnlyItsOwnKey(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var locks Locks[string]
		release, err := locks.Lock(t.Context(), "a")
		require.NoError(t, err)
		outcomes := make(chan error, 3)
		lock := func(ctx context.Context, key string) {
			_, err := locks.Lock(ctx, key)
			outcomes <- err
		}
		impatient, giveUp := context.WithCancel(t.Context())
		go lock(impatient, "a")
		go lock(t.Context(), "a")
		go lock(t.Context(), "b")
		require.NoError(t, <-outcomes)
		giveUp()
		require.ErrorIs(t, <-outcomes, context.Canceled)
		synctest.Wait()
		require.Empty(t, outcomes)
		release()
		require.NoError(t, <-outcomes)
	})
}

func TestAPassMergesKicksAndRetriesAFailure(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		group, outcomes, reports := NewGroup(), make(chan error), make(chan error, 10)
		defer group.Stop()
		runs := 0
		pass := NewPass(group, func(ctx context.Context) error {
			runs++
			select {
			case err := <-outcomes:
				return err
			case <-ctx.Done():
				return ctx.Err()
			}
		}, func(err error) { reports <- err })
		finishRun := func(outcome error) {
			outcomes <- outcome
			require.Equal(t, outcome, <-reports)
			require.Equal(t, outcome, pass.Err())
			synctest.Wait()
		}
		for range 3 {
			pass.Kick()
			synctest.Wait()
		}
		require.Equal(t, 1, runs)
		finishRun(nil)
		finishRun(errors.New("outage"))
		require.Equal(t, 2, runs, "a retry waits for its delay")
		finishRun(nil)
		require.Equal(t, 3, runs)
	})
}
