package groups

import (
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
)

var t0, t1, u0 = partition("t", 0), partition("t", 1), partition("u", 0)

func TestWhoMayCommitInEachState(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		require.ErrorIs(t, r.commit(Identity{MemberID: "m"}, 1, at(1, t0)), ErrIllegalGeneration)
		require.NoError(t, r.Commit(fromOutside("g", at(2, t0))))
		require.ErrorIs(t, r.commit(Identity{MemberID: "m"}, 1, at(3, t0)), ErrUnknownMember)

		members, generation := r.gather("")
		require.ErrorIs(t, r.commit(members[0], generation, at(4, t0)), ErrRebalancing)
		r.sync(members[0], generation, nil)
		require.ErrorIs(t, r.Commit(fromOutside("g", at(5, t0))), ErrUnknownMember)
		require.ErrorIs(t, r.commit(members[0], generation+1, at(6, t0)), ErrIllegalGeneration)
		require.Equal(t, at(2, t0), r.offsets("g"))

		for range 3 {
			pass(session - 1)
			require.NoError(t, r.commit(members[0], generation, at(7, t0)), "a commit counts as a heartbeat")
		}
		r.join(joinAs(Identity{}))
		require.NoError(t, r.commit(members[0], generation, at(8, t0)))
		require.Equal(t, at(8, t0), r.offsets("g"))
		require.Equal(t, Stats{Groups: 1, Members: 2, Commits: 5, Rebalances: 1}, r.Stats())
	})
}

func TestAnyTextSurvivesARestart(t *testing.T) {
	r := newRig(t)
	names := []string{"", "a", "a\x00", "../../b\n\x1b[2J", "\xff\xfe", strings.Repeat("é", maxNameBytes/2)}
	for i, name := range names {
		require.NoError(t, r.Commit(fromOutside(name, map[ids.Partition]Offset{t0: {1 << 40, int32(i) - 1, name}})))
	}
	require.Equal(t, []error{nil}, r.Delete(names[:1]))
	r.restart()
	require.Len(t, r.List(), len(names)-1)
	for i, name := range names[1:] {
		require.Equal(t, map[ids.Partition]Offset{t0: {1 << 40, int32(i), name}}, r.offsets(name))
	}
}

func TestOnlyWhatNobodyUsesCanBeDeleted(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.stabilize("")
		require.NoError(t, r.commit(members[0], generation, at(1, t0, t1, u0)))
		require.Equal(t, []error{ErrNotEmpty, ErrGroupNotFound}, r.Delete([]string{"g", "none"}))
		outcomes, err := r.DeleteOffsets("g", []ids.Partition{t0, u0})
		require.NoError(t, err)
		require.Equal(t, []error{ErrSubscribed, nil}, outcomes)

		r.restart()
		require.Equal(t, []Summary{{"g", Empty, "consumer"}}, r.List())
		_, err = r.DeleteOffsets("g", []ids.Partition{t0})
		require.NoError(t, err)
		require.Equal(t, at(1, t1), r.offsets("g"))
		require.Equal(t, []error{nil}, r.Delete([]string{"g"}))
		require.Empty(t, r.List())
		r.restart()
		require.Empty(t, r.List())
	})
}

func TestEachOffsetOfAGroupWithoutMembersExpiresByItself(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.Commit(fromOutside("g", at(1, t0, t1))))
		brief := fromOutside("g", at(1, u0))
		brief.Retention = time.Hour
		require.NoError(t, r.Commit(brief))
		r.restart()
		pass(retention - expiryInterval)
		require.Equal(t, at(1, t0, t1), r.offsets("g"))
		require.NoError(t, r.Commit(fromOutside("g", at(2, t1))))
		pass(expiryInterval)
		require.Equal(t, at(2, t1), r.offsets("g"))
		pass(retention)
		require.Empty(t, r.List())
		r.restart()
		require.Empty(t, r.List())
	})
}

func TestSubscribedOffsetsExpireOnlyAfterTheLastMemberHasGone(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		replaced := ids.Partition{Topic: "t", TopicID: ids.NewID()}
		members, generation := r.stabilize("")
		require.NoError(t, r.commit(members[0], generation, at(1, replaced, u0)))
		pass(time.Second)
		require.NoError(t, r.commit(members[0], generation, at(1, t0)))
		r.beatFor(2*retention, generation, members...)
		require.Equal(t, at(1, t0), r.offsets("g"))

		pass(retention - time.Hour)
		r.restart()
		pass(time.Hour - expiryInterval)
		require.Equal(t, at(1, t0), r.offsets("g"))
		pass(2 * expiryInterval)
		require.Empty(t, r.List())
	})
}

func TestRetentionStartsAgainForAGroupThatHadMembersAtARestart(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.Commit(fromOutside("g", at(1, t0))))
		members, generation := r.stabilize("")
		r.beatFor(2*retention, generation, members...)
		r.restart()
		pass(retention - expiryInterval)
		require.Equal(t, at(1, t0), r.offsets("g"))
		r.restart()
		pass(expiryInterval)
		require.Empty(t, r.List())
	})
}

func TestAtALimitOnlyNewOffsetsAreRefused(t *testing.T) {
	for _, lower := range []func(*limits){
		func(l *limits) { l.offsetsPerGroup = 2 },
		func(l *limits) { l.offsetBytes = 3 * offsetOverhead },
	} {
		r := newRig(t)
		lower(&r.limits)
		require.NoError(t, r.Commit(fromOutside("g", at(1, t0, t1))))
		require.NoError(t, r.Commit(fromOutside("g", at(2, t0, t1))))
		require.ErrorIs(t, r.Commit(fromOutside("g", at(3, t0, u0))), ErrTooManyOffsets)
		long := map[ids.Partition]Offset{t0: {Metadata: strings.Repeat("x", MaxCommitMetadataBytes+1)}}
		require.ErrorIs(t, r.Commit(fromOutside("g", long)), ErrMetadataTooLarge)
		require.Equal(t, at(2, t0, t1), r.offsets("g"))
		require.EqualValues(t, 1, r.Stats().FailedCommits)
	}
}

func TestAJoinJustBeforeARestartKeepsOldOffsets(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.Commit(fromOutside("g", at(1, t0))))
		pass(retention - time.Minute)
		r.stabilize("")
		pass(0)
		r.restart()
		pass(expiryInterval)
		require.Equal(t, at(1, t0), r.offsets("g"))
	})
}
