package kafka_test

import (
	"encoding/json"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// groups plays the same script to both sides, with the given version of JoinGroup and random ones of the rest.
func (c *comparison) groups(joinVersion int16) {
	versions := map[kmsg.Key]int16{kmsg.JoinGroup: joinVersion}
	for key := range kmsg.Key(kmsg.MaxKey) {
		if offered := c.versions[key]; len(offered) > 0 && key != kmsg.JoinGroup {
			versions[key] = pick(c.random, offered...)
		}
	}
	prefix := fmt.Sprint("group-", c.random.Uint32())
	play := func(e endpoint) []groupStep {
		s := &groupScript{endpoint: e, versions: versions, topic: c.topic.name, prefix: prefix}
		s.awaitCoordinator()
		s.playAbsentGroup()
		s.playOffsets()
		s.playRebalances()
		if joinVersion >= 5 {
			s.playStaticMember()
		}
		return s.steps
	}
	want, got := play(c.kafka), play(c.listener)
	require.Len(c.t, got, len(want))
	for i, step := range want {
		c.same(step.name, step.request, step.reply, got[i].reply)
	}
}

type groupStep struct {
	name    string
	request kmsg.Request
	reply   kmsg.Response
}

// groupScript sends requests to one side, and keeps the replies in a form that can be compared.
type groupScript struct {
	endpoint
	versions             map[kmsg.Key]int16
	topic, prefix, group string
	// memberIDs is in order of appearance.
	memberIDs []string
	steps     []groupStep
}

// start sends a request. The function that it returns waits for the reply.
func (s *groupScript) start(name string, request kmsg.Request) func() kmsg.Response {
	request.SetVersion(s.versions[kmsg.Key(request.Key())])
	var reply kmsg.Response
	done := make(chan error, 1)
	go func() {
		var err error
		reply, err = s.exchange(request)
		done <- err
	}()
	return func() kmsg.Response {
		require.NoError(s.t, <-done, "%s, %s: %s", s.address, name, describeRequest(request))
		s.steps = append(s.steps, groupStep{name, request, s.comparable(reply)})
		return reply
	}
}

func (s *groupScript) send(name string, request kmsg.Request) kmsg.Response {
	return s.start(name, request)()
}

// memberID matches the ids that both sides make: a client's or an instance's id, and a random part.
var memberID = regexp.MustCompile(`(comparison|instance)-[\w-]{20,}`)

// comparable returns a copy without what is each server's own: member ids, its address, the wording of
// errors, the order of lists, and the groups of other scripts.
func (s *groupScript) comparable(original kmsg.Response) kmsg.Response {
	text := memberID.ReplaceAllStringFunc(asJSON(original), func(id string) string {
		if !slices.Contains(s.memberIDs, id) {
			s.memberIDs = append(s.memberIDs, id)
		}
		return fmt.Sprint(memberID.FindStringSubmatch(id)[1], "-", slices.Index(s.memberIDs, id))
	})
	reply := kmsg.ResponseForKey(original.Key())
	require.NoError(s.t, json.Unmarshal([]byte(text), reply))
	isSelf := func(host string, port int32) bool {
		return net.JoinHostPort(host, strconv.Itoa(int(port))) == s.address
	}
	switch r := reply.(type) {
	case *kmsg.FindCoordinatorResponse:
		r.ErrorMessage = nil
		if isSelf(r.Host, r.Port) {
			r.NodeID, r.Host, r.Port = 0, "itself", 0
		}
		for i := range r.Coordinators {
			found := &r.Coordinators[i]
			found.ErrorMessage = nil
			if isSelf(found.Host, found.Port) {
				found.NodeID, found.Host, found.Port = 0, "itself", 0
			}
		}
	case *kmsg.JoinGroupResponse:
		sortByJSON(r.Members)
	case *kmsg.DescribeGroupsResponse:
		for i, group := range r.Groups {
			sortByJSON(group.Members)
			// Newer brokers add the rights to a group's settings, of which the listener has none.
			r.Groups[i].AuthorizedOperations &^= 1<<kmsg.ACLOperationDescribeConfigs | 1<<kmsg.ACLOperationAlterConfigs
		}
	case *kmsg.ListGroupsResponse:
		r.Groups = append([]kmsg.ListGroupsResponseGroup{}, slices.DeleteFunc(r.Groups,
			func(g kmsg.ListGroupsResponseGroup) bool { return !strings.HasPrefix(g.Group, s.prefix) })...)
		sortByJSON(r.Groups)
	case *kmsg.OffsetCommitResponse:
		for _, topic := range r.Topics {
			sortByJSON(topic.Partitions)
		}
		sortByJSON(r.Topics)
	case *kmsg.OffsetDeleteResponse:
		for _, topic := range r.Topics {
			sortByJSON(topic.Partitions)
		}
		sortByJSON(r.Topics)
	case *kmsg.OffsetFetchResponse:
		for _, topic := range r.Topics {
			sortByJSON(topic.Partitions)
		}
		for _, group := range r.Groups {
			for _, topic := range group.Topics {
				sortByJSON(topic.Partitions)
			}
		}
	}
	return reply
}

// awaitCoordinator gives the broker time to create and load its topic of offsets.
func (s *groupScript) awaitCoordinator() {
	await(s.t, "the coordinator", func() error {
		found := ask[*kmsg.FindCoordinatorResponse](s.endpoint, &kmsg.FindCoordinatorRequest{CoordinatorKey: "any"})
		offsets := ask[*kmsg.OffsetFetchResponse](s.endpoint, &kmsg.OffsetFetchRequest{Version: 2, Group: "any"})
		return errUnless(found.ErrorCode == 0 && offsets.ErrorCode == 0, []int16{found.ErrorCode, offsets.ErrorCode})
	})
}

func (s *groupScript) awaitState(state string, members int) {
	await(s.t, s.group+" to be in "+state, func() error {
		request := &kmsg.DescribeGroupsRequest{Groups: []string{s.group}}
		group := ask[*kmsg.DescribeGroupsResponse](s.endpoint, request).Groups[0]
		return errUnless(group.State == state && len(group.Members) == members, group)
	})
}

// member is what a client knows of its place in a group.
type member struct {
	id         string
	instance   *string
	generation int32
}

var outsider, stranger = member{generation: -1}, member{id: "stranger", generation: 1}

func (m member) inGeneration(generation int32) member { return member{m.id, m.instance, generation} }

func (s *groupScript) joinRequest(m member, protocols ...string) *kmsg.JoinGroupRequest {
	request := &kmsg.JoinGroupRequest{
		Group: s.group, MemberID: m.id, InstanceID: m.instance, ProtocolType: "consumer",
		SessionTimeoutMillis: 600_000, RebalanceTimeoutMillis: 600_000,
	}
	subscription := kmsg.ConsumerMemberMetadata{Topics: []string{s.topic}}
	for _, name := range protocols {
		request.Protocols = append(request.Protocols,
			kmsg.JoinGroupRequestProtocol{Name: name, Metadata: subscription.AppendTo(nil)})
	}
	return request
}

// startJoin first gets a member id, if the version needs that.
func (s *groupScript) startJoin(name string, m member, protocols ...string) func() member {
	if m.id == "" && m.instance == nil && s.versions[kmsg.JoinGroup] >= 4 {
		reply := s.send(name+", without an id", s.joinRequest(m, protocols...)).(*kmsg.JoinGroupResponse)
		require.Equal(s.t, kerr.MemberIDRequired.Code, reply.ErrorCode, s.address)
		m.id = reply.MemberID
	}
	wait := s.start(name, s.joinRequest(m, protocols...))
	return func() member {
		reply := wait().(*kmsg.JoinGroupResponse)
		return member{reply.MemberID, m.instance, reply.Generation}
	}
}

func (s *groupScript) syncRequest(m member, assigned ...member) *kmsg.SyncGroupRequest {
	request := &kmsg.SyncGroupRequest{
		Group: s.group, MemberID: m.id, InstanceID: m.instance, Generation: m.generation,
		ProtocolType: new("consumer"), Protocol: new("range"),
	}
	for i, to := range assigned {
		request.GroupAssignment = append(request.GroupAssignment,
			kmsg.SyncGroupRequestGroupAssignment{MemberID: to.id, MemberAssignment: []byte{0, 0, byte(i)}})
	}
	return request
}

func (s *groupScript) commitRequest(m member, partitions ...int32) *kmsg.OffsetCommitRequest {
	request := kmsg.NewPtrOffsetCommitRequest()
	request.Group, request.MemberID, request.InstanceID, request.Generation = s.group, m.id, m.instance, m.generation
	request.Topics = []kmsg.OffsetCommitRequestTopic{{Topic: s.topic}}
	for _, number := range partitions {
		request.Topics[0].Partitions = append(request.Topics[0].Partitions, kmsg.OffsetCommitRequestTopicPartition{
			Partition: number, Offset: int64(len(s.steps)), LeaderEpoch: number - 1,
			Metadata: []*string{nil, new("nöte")}[number&1],
		})
	}
	return request
}

// act sends each request that a member can send without waiting.
func (s *groupScript) act(who string, m member) {
	s.send("heartbeat of "+who,
		&kmsg.HeartbeatRequest{Group: s.group, MemberID: m.id, InstanceID: m.instance, Generation: m.generation})
	s.send("commit of "+who, s.commitRequest(m, 0, 1))
}

func (s *groupScript) actAndSync(who string, m member) {
	s.act(who, m)
	s.send("sync of "+who, s.syncRequest(m))
}

func (s *groupScript) leave(who string, m member) {
	s.send("leave of "+who, &kmsg.LeaveGroupRequest{
		Group: s.group, MemberID: m.id,
		Members: []kmsg.LeaveGroupRequestMember{{MemberID: m.id, InstanceID: m.instance}},
	})
}

// inspect asks all that can be asked of a group.
func (s *groupScript) inspect(what string) {
	s.send("describe "+what, &kmsg.DescribeGroupsRequest{
		Groups: []string{s.group}, IncludeAuthorizedOperations: len(s.steps)%2 == 0,
	})
	s.send("list with "+what, &kmsg.ListGroupsRequest{})
	s.send("list by state with "+what, &kmsg.ListGroupsRequest{StatesFilter: []string{"stable", "Empty", "Unheard"}})
	partitions := []int32{0, 1, neverWritten, numPartitions}
	s.send("some offsets of "+what, &kmsg.OffsetFetchRequest{
		Group: s.group, RequireStable: true,
		Topics: []kmsg.OffsetFetchRequestTopic{
			{Topic: s.topic, Partitions: partitions}, {Topic: "absent", Partitions: partitions[:1]},
		},
		Groups: []kmsg.OffsetFetchRequestGroup{{Group: s.group, Topics: []kmsg.OffsetFetchRequestGroupTopic{
			{Topic: s.topic, Partitions: partitions}, {Topic: "absent", Partitions: partitions[:1]},
		}}},
	})
	s.send("all offsets of "+what,
		&kmsg.OffsetFetchRequest{Group: s.group, Groups: []kmsg.OffsetFetchRequestGroup{{Group: s.group}}})
}

// remove deletes some of a group's offsets, and then the group.
func (s *groupScript) remove(what string) {
	s.send("delete offsets of "+what, &kmsg.OffsetDeleteRequest{Group: s.group, Topics: []kmsg.OffsetDeleteRequestTopic{
		{Topic: s.topic, Partitions: []kmsg.OffsetDeleteRequestTopicPartition{
			{Partition: 0}, {Partition: numPartitions},
		}},
		{Topic: "absent", Partitions: []kmsg.OffsetDeleteRequestTopicPartition{{Partition: 0}}},
	}})
	s.inspect(what + " after deleting offsets")
	s.send("delete "+what, &kmsg.DeleteGroupsRequest{Groups: []string{s.group}})
	s.inspect(what + " after deleting it")
}

func (s *groupScript) playAbsentGroup() {
	for _, group := range [][2]string{{"an absent group", s.prefix + "-absent"}, {"a group with no name", ""}} {
		what := group[0]
		s.group = group[1]
		s.send("find "+what,
			&kmsg.FindCoordinatorRequest{CoordinatorKey: s.group, CoordinatorKeys: []string{s.group, "b"}})
		s.send("join of a stranger to "+what, s.joinRequest(stranger, "range"))
		s.actAndSync("a stranger to "+what, stranger)
		s.leave("a stranger to "+what, stranger)
		s.remove(what)
	}
	s.group = s.prefix + "-refused"
	for _, timeout := range []int32{5999, 1_800_001} {
		request := s.joinRequest(outsider, "range")
		request.SessionTimeoutMillis = timeout
		s.send("join with a bad session timeout", request)
	}
	s.inspect("a group that nobody could join")
}

func (s *groupScript) playOffsets() {
	s.group = s.prefix + "-offsets"
	s.send("commit without joining", s.commitRequest(outsider, 0, 1, neverWritten, numPartitions, -1))
	request := s.commitRequest(outsider, 0, 1)
	request.Topics[0].Partitions[0].Metadata = new(strings.Repeat("x", 4097))
	request.Topics = append(request.Topics,
		kmsg.OffsetCommitRequestTopic{Topic: "absent", Partitions: request.Topics[0].Partitions[1:]})
	s.send("commit with long metadata and an absent topic", request)
	s.actAndSync("a stranger to a group of offsets", stranger)
	s.inspect("a group of offsets")
	s.remove("a group of offsets")
}

func (s *groupScript) playRebalances() {
	s.group = s.prefix + "-dynamic"
	leader := s.startJoin("first join", outsider, "range", "sticky")()
	s.inspect("a group that awaits its assignment")
	s.act("a member that has not synced", leader)
	s.send("first sync", s.syncRequest(leader, leader))
	s.actAndSync("a member", leader)
	s.actAndSync("a member of another generation", leader.inGeneration(7))
	s.actAndSync("a stranger", stranger)
	s.actAndSync("an outsider", outsider)
	s.send("join of a stranger", s.joinRequest(stranger, "range"))
	s.send("join with another protocol", s.joinRequest(outsider, "other"))
	s.send("join with no protocol", s.joinRequest(outsider))
	otherType := s.joinRequest(outsider, "range")
	otherType.ProtocolType = "connect"
	s.send("join with another type", otherType)
	otherProtocol := s.syncRequest(leader)
	otherProtocol.Protocol = new("sticky")
	s.send("sync with another protocol", otherProtocol)
	s.remove("a stable group")

	joining := s.startJoin("second member's join", outsider, "range")
	s.awaitState("PreparingRebalance", 2)
	s.actAndSync("a member during a rebalance", leader)
	s.inspect("a group in a rebalance")
	leader = s.startJoin("leader's second join", leader, "range", "sticky")()
	follower := joining()
	s.inspect("a group that awaits its second assignment")
	syncing := s.start("follower's sync", s.syncRequest(follower))
	s.send("leader's sync", s.syncRequest(leader, leader, follower))
	syncing()
	s.startJoin("follower's repeated join", follower, "range")()
	s.actAndSync("a member of the last generation", leader.inGeneration(leader.generation-1))
	s.inspect("a group of two")

	s.leave("a stranger", stranger)
	s.leave("the leader", leader)
	s.act("a member whose leader has left", follower)
	follower = s.startJoin("join of the member that is left", follower, "range")()
	s.send("sync with no assignment", s.syncRequest(follower))
	s.leave("the last member", follower)
	s.actAndSync("a member that has left", follower)
	s.act("an outsider to an empty group", outsider)
	s.inspect("an empty group")
	s.remove("an empty group")
}

func (s *groupScript) playStaticMember() {
	s.group = s.prefix + "-static"
	unnamed := member{instance: new("instance")}
	first := s.startJoin("static join", unnamed, "range")()
	s.send("static sync", s.syncRequest(first, first))
	second := s.startJoin("static join after a restart", unnamed, "range")()
	s.actAndSync("a restarted static member", second)
	s.actAndSync("a fenced member", first)
	s.send("join of a fenced member", s.joinRequest(first, "range"))
	s.leave("a fenced member", first)
	s.inspect("a static group")
	s.leave("an unknown instance", member{instance: new("other")})
	s.leave("an instance", unnamed)
	s.remove("a group whose instance was removed")
}
