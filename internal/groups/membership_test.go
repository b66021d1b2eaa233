package groups

import (
	"context"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"
)

func TestAGroupOfOneIsAssignedWithoutWaiting(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		start := time.Now()
		request := joinAs(Identity{})
		request.RequireMemberID = true
		first, err := r.Join(t.Context(), request)
		require.ErrorIs(t, err, ErrMemberIDRequired)
		require.Equal(t, Empty, r.state())

		request.MemberID = first.MemberID
		result, err := r.Join(t.Context(), request)
		require.NoError(t, err)
		require.Equal(t, JoinResult{
			MemberID: first.MemberID, LeaderID: first.MemberID, Generation: 1, ProtocolType: "consumer", Protocol: "range",
			Members: []Member{{Identity: request.Identity, ClientID: "client", ClientHost: "host", Metadata: []byte("t")}},
		}, result)

		synced, err := r.Sync(t.Context(), SyncRequest{
			Group: "g", Identity: request.Identity, Generation: 1, Assignments: map[string][]byte{first.MemberID: {7}},
		})
		require.NoError(t, err)
		require.Equal(t, SyncResult{"consumer", "range", []byte{7}}, synced)
		require.Equal(t, Stable, r.state())
		require.Zero(t, time.Since(start))
	})
}

func TestANewcomerWaitsForTheOthersAndFollowersForTheLeader(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.stabilize("")
		leader := members[0]
		newcomer := r.join(joinAs(Identity{}))
		require.ErrorIs(t, r.Heartbeat("g", leader, generation), ErrRebalancing)
		require.ErrorIs(t, answered(t, r.sync(leader, generation, nil)).err, ErrRebalancing)
		r.beatFor(3*session, generation, leader)
		require.Empty(t, newcomer)

		require.Len(t, r.joined(r.join(joinAs(leader))).Members, 2)
		result := r.joined(newcomer)
		require.Equal(t, leader.MemberID, result.LeaderID)
		require.Empty(t, result.Members)
		require.ErrorIs(t, r.Heartbeat("g", leader, generation), ErrIllegalGeneration)
		require.NoError(t, r.Heartbeat("g", leader, generation+1))

		waiting := r.sync(Identity{MemberID: result.MemberID}, generation+1, nil)
		r.beatFor(3*session, generation+1, leader)
		require.Empty(t, waiting, "a member that waits does not expire")
		require.Empty(t, answered(t, r.sync(leader, generation+1, map[string][]byte{result.MemberID: {1}})).Assignment)
		require.Equal(t, []byte{1}, answered(t, waiting).Assignment)
	})
}

func TestSilentMembersExpire(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.stabilize("", "static")
		r.beatFor(session-1, generation, members[0])
		require.Equal(t, Stable, r.state())
		pass(1)
		require.ErrorIs(t, r.Heartbeat("g", members[1], generation), ErrUnknownMember)
		require.ErrorIs(t, r.Heartbeat("g", members[0], generation), ErrRebalancing)
		pass(session)
		require.Equal(t, Empty, r.state())
		pass(expiryInterval)
		require.Equal(t, Dead, r.state())
	})
}

func TestTheRebalanceTimeoutRemovesOnlyDynamicMembers(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.stabilize("static", "")
		newcomer := r.join(joinAs(Identity{}))
		r.beatFor(rebalanceTimeout-1, generation, members...)
		require.Empty(t, newcomer)
		pass(1)
		result := r.joined(newcomer)
		require.Equal(t, result.MemberID, result.LeaderID, "an absent member cannot lead")
		require.Len(t, result.Members, 2)
		require.Equal(t, members[0], result.Members[0].Identity)
	})
}

func TestALeaderThatNeverSyncsIsRemoved(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.gather("", "")
		waiting := r.sync(members[1], generation, nil)
		r.beatFor(rebalanceTimeout, generation, members[0])
		require.ErrorIs(t, answered(t, waiting).err, ErrRebalancing)
		require.Len(t, r.joined(r.join(joinAs(members[1]))).Members, 1)
	})
}

func TestAPendingMemberHoldsUpARebalanceUntilItExpires(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		request := joinAs(Identity{})
		request.RequireMemberID = true
		pending := Identity{MemberID: answered(t, r.join(request)).MemberID}
		waiting := r.join(joinAs(Identity{}))
		require.Empty(t, waiting)
		pass(session)
		require.Len(t, r.joined(waiting).Members, 1)
		require.ErrorIs(t, answered(t, r.join(joinAs(pending))).err, ErrUnknownMember)
	})
}

func TestAFirstJoinThatIsNeverAnsweredExpires(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.stabilize("")
		request := joinAs(Identity{})
		request.RebalanceTimeout = time.Hour
		waiting := r.join(request)
		r.beatFor(newMemberTimeout, generation, members...)
		require.ErrorIs(t, answered(t, waiting).err, ErrUnknownMember)
	})
}

func TestJoiningAgainRebalancesOnlyForTheLeaderOrForNewMetadata(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.stabilize("", "")
		require.Equal(t, generation, r.joined(r.join(joinAs(members[1]))).Generation)
		require.Equal(t, Stable, r.state())

		superseded := r.join(joinAs(members[0]))
		r.join(joinAs(members[0]))
		require.ErrorIs(t, answered(t, superseded).err, ErrRebalancing)
		r.joined(r.join(joinAs(members[1])))
		require.Equal(t, generation+1, r.joined(r.join(joinAs(members[0]))).Generation, "its reply was lost")

		changed := joinAs(members[1])
		changed.Protocols[0].Metadata = []byte("other")
		require.Empty(t, r.join(changed))
		require.Equal(t, PreparingRebalance, r.state())
	})
}

func TestMembersVoteAmongTheProtocolsThatAllSupport(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		leader := Identity{MemberID: r.joined(r.join(joinAs(Identity{}, "a", "b", "c"))).MemberID}
		r.join(joinAs(Identity{}, "x", "c", "c", "b"))
		r.join(joinAs(Identity{}, "c", "a", "b"))
		require.ErrorIs(t, answered(t, r.join(joinAs(Identity{}, "a", "x"))).err, ErrInconsistentProtocol)
		otherType := joinAs(Identity{}, "c")
		otherType.ProtocolType = "connect"
		require.ErrorIs(t, answered(t, r.join(otherType)).err, ErrInconsistentProtocol)

		result := r.joined(r.join(joinAs(leader, "a", "b", "c")))
		require.Equal(t, "c", result.Protocol)
		_, err := r.Sync(t.Context(), SyncRequest{
			Group: "g", Identity: leader, Generation: result.Generation, Protocol: new("a"),
		})
		require.ErrorIs(t, err, ErrInconsistentProtocol)
	})
}

func TestAStaticMemberReturnsWithoutARebalanceAndFencesItsFormerSelf(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.stabilize("one", "two")
		for _, former := range members {
			result := r.joined(r.join(joinAs(Identity{InstanceID: former.InstanceID})))
			require.Equal(t, generation, result.Generation)
			require.NotEqual(t, result.MemberID, result.LeaderID)
			require.Empty(t, result.Members)
			reply := answered(t, r.sync(Identity{result.MemberID, former.InstanceID}, generation, nil))
			require.Equal(t, former.MemberID, string(reply.Assignment))

			require.ErrorIs(t, r.Heartbeat("g", former, generation), ErrFencedInstance)
			require.ErrorIs(t, r.commit(former, generation, at(1, partition("t", 0))), ErrFencedInstance)
			require.ErrorIs(t, answered(t, r.join(joinAs(former))).err, ErrFencedInstance)
			require.ErrorIs(t, answered(t, r.sync(former, generation, nil)).err, ErrFencedInstance)
		}
		request := joinAs(Identity{InstanceID: "one"})
		request.CanSkipAssignment = true
		result := r.joined(r.join(request))
		require.True(t, result.SkipAssignment)
		require.Equal(t, result.MemberID, result.LeaderID)
		require.Len(t, result.Members, 2)
		require.Equal(t, Stable, r.state())
	})
}

func TestAStaticMemberThatReturnsBeforeTheAssignmentRestartsTheRebalance(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.gather("one", "two")
		waiting := r.sync(members[1], generation, nil)
		require.Empty(t, r.join(joinAs(Identity{InstanceID: "two"})))
		require.ErrorIs(t, answered(t, waiting).err, ErrFencedInstance)
		require.Equal(t, PreparingRebalance, r.state())
	})
}

func TestAStaticMemberThatChangesTheVoteCausesARebalance(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		first := r.joined(r.join(joinAs(Identity{InstanceID: "one"}, "a", "b")))
		r.sync(Identity{first.MemberID, "one"}, first.Generation, nil)
		second := r.joined(r.join(joinAs(Identity{InstanceID: "one"}, "b", "a")))
		require.Equal(t, first.Generation+1, second.Generation)
		require.Equal(t, "b", second.Protocol)
	})
}

func TestLeavingAnswersForEachMember(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, _ := r.stabilize("", "static", "")
		waiting := r.join(joinAs(members[0]))
		outcomes, err := r.Leave("g", []Identity{
			{"wrong", "static"}, {InstanceID: "static"}, {InstanceID: "none"}, members[0], members[0], {},
		})
		require.NoError(t, err)
		require.Equal(t, []error{ErrFencedInstance, nil, ErrUnknownMember, nil, ErrUnknownMember, ErrUnknownMember}, outcomes)
		require.ErrorIs(t, answered(t, waiting).err, ErrUnknownMember)
		require.Len(t, r.joined(r.join(joinAs(members[2]))).Members, 1)
	})
}

func TestWaitingEndsWithTheCallerOrTheCoordinator(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		r.stabilize("")
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		_, err := r.Join(ctx, joinAs(Identity{}))
		require.ErrorIs(t, err, context.DeadlineExceeded)

		waiting := r.join(joinAs(Identity{}))
		require.NoError(t, r.Close())
		synctest.Wait()
		require.ErrorIs(t, answered(t, waiting).err, ErrClosed)
		require.ErrorIs(t, r.Commit(fromOutside("other", at(1, partition("t", 0)))), ErrClosed)
	})
}

func TestARefusedJoinLeavesNoGroup(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		long := strings.Repeat("x", maxNameBytes+1)
		for _, c := range []struct {
			spoil func(*JoinRequest)
			want  error
		}{
			{func(j *JoinRequest) { j.Group = "" }, ErrInvalidGroupID},
			{func(j *JoinRequest) { j.Group = long }, ErrInvalidGroupID},
			{func(j *JoinRequest) { j.MemberID = "stranger" }, ErrUnknownMember},
			{func(j *JoinRequest) { j.SessionTimeout = minSessionTimeout - 1 }, ErrInvalidSessionTimeout},
			{func(j *JoinRequest) { j.SessionTimeout = maxSessionTimeout + 1 }, ErrInvalidSessionTimeout},
			{func(j *JoinRequest) { j.ProtocolType = "" }, ErrInconsistentProtocol},
			{func(j *JoinRequest) { j.Protocols = nil }, ErrInconsistentProtocol},
			{func(j *JoinRequest) { j.InstanceID = long }, ErrTooLarge},
			{func(j *JoinRequest) { j.Protocols = make([]Protocol, maxProtocols+1) }, ErrTooLarge},
			{func(j *JoinRequest) { j.Protocols[0].Metadata = make([]byte, maxMetadataBytes+1) }, ErrTooLarge},
		} {
			request := joinAs(Identity{})
			c.spoil(&request)
			require.ErrorIs(t, answered(t, r.join(request)).err, c.want)
			require.Empty(t, r.List())
		}
	})
}

func TestMembersAreRefusedAtEachLimitUntilThereIsRoom(t *testing.T) {
	for name, lower := range map[string]func(*limits){
		"per group": func(l *limits) { l.membersPerGroup = 2 },
		"overall":   func(l *limits) { l.members = 2 },
		"bytes":     func(l *limits) { l.memberBytes = 3 * memberOverhead },
	} {
		t.Run(name, func(t *testing.T) {
			inFakeTime(t, func(t *testing.T, r *rig) {
				lower(&r.limits)
				r.stabilize("static")
				request := joinAs(Identity{})
				request.RequireMemberID = true
				require.ErrorIs(t, answered(t, r.join(request)).err, ErrMemberIDRequired)
				require.ErrorIs(t, answered(t, r.join(request)).err, ErrTooManyMembers)
				r.joined(r.join(joinAs(Identity{InstanceID: "static"})))
				pass(session)
				require.ErrorIs(t, answered(t, r.join(request)).err, ErrMemberIDRequired)
			})
		})
	}
}

func TestUnusedGroupsMakeRoomForNewOnes(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		r.limits.groups = 1
		r.stabilize("")
		other := joinAs(Identity{})
		other.Group = "other"
		require.ErrorIs(t, answered(t, r.join(other)).err, ErrTooManyMembers)
		require.ErrorIs(t, r.Commit(fromOutside("other", at(1, partition("t", 0)))), ErrTooManyOffsets)
		pass(session)
		r.joined(r.join(other))
	})
}

func TestAnAssignmentOverALimitFailsTheRebalance(t *testing.T) {
	for _, c := range []struct{ size, room int64 }{{maxAssignmentBytes + 1, 64 << 20}, {5000, 5000}} {
		inFakeTime(t, func(t *testing.T, r *rig) {
			r.limits.memberBytes = c.room
			members, generation := r.gather("", "")
			follower := r.sync(members[1], generation, nil)
			leader := r.sync(members[0], generation, map[string][]byte{members[1].MemberID: make([]byte, c.size)})
			require.ErrorIs(t, answered(t, leader).err, ErrTooLarge)
			require.ErrorIs(t, answered(t, follower).err, ErrRebalancing)
		})
	}
}

func TestMembersShowTheirLastAssignmentDuringARebalance(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		members, generation := r.stabilize("")
		leader := members[0]
		requireShown := func(state State, assignment string) {
			require.Equal(t, state, r.state())
			require.Equal(t, assignment, string(r.Describe("g").Members[0].Assignment))
		}
		r.join(joinAs(Identity{}))
		requireShown(PreparingRebalance, leader.MemberID)
		r.joined(r.join(joinAs(leader)))
		requireShown(CompletingRebalance, leader.MemberID)
		require.Empty(t, answered(t, r.sync(leader, generation+1, nil)).Assignment)
		requireShown(Stable, "")
	})
}
