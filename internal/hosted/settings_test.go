package hosted

import (
	"testing"
	"testing/synctest"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
)

func TestAdoptionsAtTheSameTimeShortenNoRetention(t *testing.T) {
	t.Parallel()
	synctest.Test(t, func(t *testing.T) {
		keeper := (&rig{t: t, storeDir: t.TempDir()}).neighbour()
		keeper.append(t0, "kept for ever")
		trimmer := keeper.neighbour()
		require.NoError(t, errOf(trimmer.Settings.Alter("t", map[string]string{"retention.bytes": "1GiB"}, nil, false)))
		trimmer.append(partition(1), "kept up to a size")

		r := keeper.neighbour()
		_, release := r.bucket.hold("put", "/hosted/")
		var adoptions errgroup.Group
		for number := range int32(2) {
			adoptions.Go(func() error { return errOf(r.Adopt(r.ctx, partition(number), AdoptOptions{})) })
			synctest.Wait()
		}
		release()
		require.NoError(t, adoptions.Wait())
		assert.EqualValues(t, -1, r.Settings.Topic("t").RetentionBytes)
	})
}
