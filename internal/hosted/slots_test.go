package hosted

import (
	"context"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/segment"
)

// withManyLogs runs test with background passes, and more logs than there are slots.
// In it, synctest.Wait returns once every pass has ended or is held up.
func withManyLogs(t *testing.T, test func(r *rig, logs int)) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		const logs = 2 * (parallelChecks + parallelPasses)
		r := (&rig{t: t, storeDir: t.TempDir()}).neighbour(keepLocal)
		for number := range int32(logs) {
			r.append(partition(number), "a")
		}
		r.background = true
		r.restart()
		r.Kick()
		synctest.Wait()
		test(r, logs)
	})
}

// hold keeps the requests that match waiting, and counts them.
func (b *watchedBucket) hold(op, part string) (held *atomic.Int64, release func()) {
	held, released := new(atomic.Int64), make(chan struct{})
	b.hook(func(ctx context.Context, q request) error {
		if q.is(op, part) {
			held.Add(1)
			select {
			case <-released:
			case <-ctx.Done():
			}
		}
		return ctx.Err()
	})
	return held, func() { close(released) }
}

func (r *rig) alterRetention() {
	require.NoError(r.t, errOf(r.Settings.Alter("t", map[string]string{"retention.bytes": "1GiB"}, nil, false)))
	synctest.Wait()
}

func (r *rig) requireNewRetention() {
	for _, l := range r.All() {
		require.EqualValues(r.t, 1<<30, l.state().Retention.Bytes)
	}
}

func TestAChangeOfSettingsWritesAFewStatesAtATime(t *testing.T) {
	withManyLogs(t, func(r *rig, _ int) {
		held, release := r.bucket.hold("put", "/hosted/")
		r.alterRetention()
		assert.LessOrEqual(r.t, held.Load(), int64(parallelChecks+parallelPasses))
		release()
		synctest.Wait()
		r.requireNewRetention()
	})
}

func TestSlowCopiesHoldUpNoOtherWork(t *testing.T) {
	withManyLogs(t, func(r *rig, logs int) {
		_, release := r.bucket.hold("put", segment.DataName)
		defer release()
		for number := range int32(logs - 1) {
			require.NoError(r.t, errOf(r.Roll(r.ctx, partition(number))))
		}
		r.alterRetention()
		r.requireNewRetention()
		assert.Len(r.t, r.Tier.Copies(), r.Settings.Config().CopyThreads, "only these have opened their files")

		assert.NoError(r.t, r.pass(partition(int32(logs-1))), "a log with nothing to copy gets its pass")
	})
}
