package tier_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/tier"
)

func TestAReturningLeaderDropsWhatAFollowerFromTheBucketNeverHad(t *testing.T) {
	eachWayToCopy(t, func(t *testing.T, options tier.Options) {
		p := newPartition(t)
		a, b, c := p.replica(options).lead(8), p.replica(options), p.replica(options)
		want := a.write("a", 39)
		b.catchUp(a)
		a.write("lost", 9)
		want = append(want, b.lead(9).seal("b", 6)...)
		b.maintain()

		c.catchUp(b).lead(10)
		require.Equal(t, []localog.EpochStart{{Epoch: 8}, {Epoch: 9, Offset: 39}, {Epoch: 10, Offset: 45}}, c.local.Epochs())
		want = append(want, c.seal("c", 5)...)
		a.catchUp(c).requireRecords(want)
	})
}

func TestALogThatLacksItsEpochsGetsThemFromTheBucket(t *testing.T) {
	r := newPartition(t).replica(tier.Options{})
	var want []record
	for _, epoch := range []int32{3, 8, 9} {
		want = append(want, r.lead(epoch).seal("a", 5)...)
	}
	r.maintain()
	want = append(want, r.write("a", 2)...)
	r.local.AdvanceHighWatermark(17)
	epochs := r.local.Epochs()

	r.close()
	require.NoError(t, os.Remove(filepath.Join(r.dir, "leader-epoch-checkpoint")))
	r.open()
	r.requireRecords(want)
	require.Equal(t, epochs, r.local.Epochs())

	require.NoError(t, r.local.RestartAt(15, 0))
	found, end, err := r.lead(10).EndOfEpoch(t.Context(), 8)
	require.NoError(t, err)
	require.Equal(t, [2]int64{8, 10}, [2]int64{int64(found), end})
}

func TestAFollowerStartsAtAStartOffsetInsideABatch(t *testing.T) {
	p := newPartition(t)
	leader := p.replica(tier.Options{}).lead(1)
	leader.append(record{"deleted", 1}, record{"kept", 2})
	leader.local.AdvanceHighWatermark(2)
	require.NoError(t, leader.local.AdvanceStartOffset(1))
	p.replica(tier.Options{}).catchUp(leader).requireRecords([]record{{"kept", 2}})
}

func TestAFollowerKeepsTheLastCopyOfRecordsThatTheBucketHasLost(t *testing.T) {
	p := newPartition(t)
	leader, follower := p.replica(tier.Options{}).lead(1), p.replica(tier.Options{})
	want := leader.seal("a", 5)
	follower.catchUp(leader)
	leader.seal("a", 5)
	leader.maintain()
	p.lose(leader.remote()[0])
	require.ErrorIs(t, follower.Follow(t.Context(), leader), tier.ErrMissing)
	follower.requireRecords(want)
}

func TestAFollowerTakesNothingFromAReplicaThatHasSinceFollowedAnother(t *testing.T) {
	p := newPartition(t)
	a := p.replica(tier.Options{}).lead(1)
	a.write("shared", 1)
	b := p.replica(tier.Options{}).catchUp(a)
	a.write("lost", 1)
	c := p.replica(tier.Options{}).catchUp(a)
	b.lead(2).write("good", 2)
	a.catchUp(b)
	_, err := c.fetch(a, 1<<20, true)
	require.ErrorIs(t, err, tier.ErrLeaderChanged)
	require.ErrorIs(t, c.Follow(t.Context(), a), tier.ErrLeaderChanged)
	require.ErrorIs(t, a.Lead(2), localog.ErrInvalidArgument)
}

func TestFollowRefusesAFormerLeader(t *testing.T) {
	p := newPartition(t)
	former, r := p.replica(tier.Options{}).lead(1), p.replica(tier.Options{}).lead(2)
	want := r.seal("a", 5)
	require.ErrorIs(t, r.Replicate(nil, tier.Position{}, localog.AppendOptions{}), localog.ErrInvalidArgument)
	require.ErrorIs(t, r.Follow(t.Context(), former), tier.ErrConflict)
	r.requireRecords(want)
}
