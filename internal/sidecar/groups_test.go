package sidecar

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/kversion"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/groups"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testcerts"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// groupClient sends requests to a rig's Kafka listener, as they are and without retries.
type groupClient struct {
	*rig
	listener string
	broker   *kgo.Broker
}

func newGroupClient(t *testing.T, settings ...string) *groupClient {
	c := &groupClient{listener: testenv.ReserveAddress(t)}
	c.rig = newRig(t, append(settings, "kafka.listen="+c.listener)...)
	c.connect()
	return c
}

func (c *groupClient) connect(options ...kgo.Opt) {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(c.listener), kgo.ClientID("me"))...)
	require.NoError(c.t, err)
	c.t.Cleanup(client.Close)
	c.broker = client.SeedBrokers()[0]
}

func askGroup[R kmsg.Response](c *groupClient, request kmsg.Request) R {
	c.t.Helper()
	reply, err := c.broker.Request(c.ctx, request)
	require.NoError(c.t, err)
	return reply.(R)
}

func commitOf(group, topic string, offset int64) *kmsg.OffsetCommitRequest {
	return &kmsg.OffsetCommitRequest{Group: group, Generation: -1, Topics: []kmsg.OffsetCommitRequestTopic{{
		Topic: topic, Partitions: []kmsg.OffsetCommitRequestTopicPartition{{Offset: offset}},
	}}}
}

func (c *groupClient) commit(request *kmsg.OffsetCommitRequest) error {
	return kerr.ErrorForCode(askGroup[*kmsg.OffsetCommitResponse](c, request).Topics[0].Partitions[0].ErrorCode)
}

// committed returns "topic=offset" or the error's name for partition 0 of each topic. With nil it asks for all.
func (c *groupClient) committed(group string, topics []string) (found []string) {
	request := &kmsg.OffsetFetchRequest{Group: group, Groups: []kmsg.OffsetFetchRequestGroup{{Group: group}}}
	if topics != nil {
		request.Topics, request.Groups[0].Topics = []kmsg.OffsetFetchRequestTopic{}, []kmsg.OffsetFetchRequestGroupTopic{}
	}
	for _, topic := range topics {
		request.Topics = append(request.Topics, kmsg.OffsetFetchRequestTopic{Topic: topic, Partitions: []int32{0}})
		request.Groups[0].Topics = append(request.Groups[0].Topics,
			kmsg.OffsetFetchRequestGroupTopic{Topic: topic, Partitions: []int32{0}})
	}
	add := func(code int16, topic string, offset int64) {
		if code != 0 {
			found = append(found, kerr.TypedErrorForCode(code).Message)
		} else if topic != "" {
			found = append(found, fmt.Sprint(topic, "=", offset))
		}
	}
	reply := askGroup[*kmsg.OffsetFetchResponse](c, request)
	add(reply.ErrorCode, "", 0)
	for _, topic := range reply.Topics {
		require.NotNil(c.t, topic.Partitions[0].Metadata)
		add(topic.Partitions[0].ErrorCode, topic.Topic, topic.Partitions[0].Offset)
	}
	for _, group := range reply.Groups {
		add(group.ErrorCode, "", 0)
		for _, topic := range group.Topics {
			add(topic.Partitions[0].ErrorCode, topic.Topic, topic.Partitions[0].Offset)
		}
	}
	return found
}

func (c *groupClient) deleteOffset(group, topic string) error {
	reply := askGroup[*kmsg.OffsetDeleteResponse](c, &kmsg.OffsetDeleteRequest{
		Group: group,
		Topics: []kmsg.OffsetDeleteRequestTopic{
			{Topic: topic, Partitions: make([]kmsg.OffsetDeleteRequestTopicPartition, 1)},
		},
	})
	if reply.ErrorCode != 0 {
		return kerr.ErrorForCode(reply.ErrorCode)
	}
	return kerr.ErrorForCode(reply.Topics[0].Partitions[0].ErrorCode)
}

func (c *groupClient) deleteGroup(group string) error {
	reply := askGroup[*kmsg.DeleteGroupsResponse](c, &kmsg.DeleteGroupsRequest{Groups: []string{group}})
	return kerr.ErrorForCode(reply.Groups[0].ErrorCode)
}

func (c *groupClient) groups(states ...string) (names []string) {
	for _, group := range askGroup[*kmsg.ListGroupsResponse](c, &kmsg.ListGroupsRequest{StatesFilter: states}).Groups {
		names = append(names, group.Group)
	}
	return names
}

func TestAGroupLivesItsWholeLifeAtEveryVersion(t *testing.T) {
	c := newGroupClient(t)
	c.handIn("t", hundred(0))
	c.produce("other", hundred(0))
	subscription := (&kmsg.ConsumerMemberMetadata{Topics: []string{"t"}}).AppendTo(nil)
	for version := range int16(10) {
		versions := kversion.Stable()
		for key, oldest := range map[kmsg.Key]int16{
			kmsg.FindCoordinator: 0, kmsg.JoinGroup: 0, kmsg.SyncGroup: 0, kmsg.Heartbeat: 0, kmsg.LeaveGroup: 0,
			kmsg.OffsetCommit: 2, kmsg.OffsetFetch: 1, kmsg.DescribeGroups: 0, kmsg.ListGroups: 0, kmsg.DeleteGroups: 0,
		} {
			versions.SetMaxKeyVersion(key.Int16(), max(version, oldest))
		}
		c.connect(kgo.MaxVersions(versions))

		found := askGroup[*kmsg.FindCoordinatorResponse](c,
			&kmsg.FindCoordinatorRequest{CoordinatorKey: "g", CoordinatorKeys: []string{"g", "h"}})
		if version >= 4 {
			found.Host, found.Port = found.Coordinators[1].Host, found.Coordinators[1].Port
		}
		require.Equal(t, c.listener, fmt.Sprint(found.Host, ":", found.Port))

		join := &kmsg.JoinGroupRequest{
			Group: "g", SessionTimeoutMillis: 600_000, RebalanceTimeoutMillis: 600_000, ProtocolType: "consumer",
			Protocols: []kmsg.JoinGroupRequestProtocol{{Name: "range", Metadata: subscription}},
		}
		joined := askGroup[*kmsg.JoinGroupResponse](c, join)
		require.Equal(t, version, joined.Version)
		if version >= 4 {
			require.Equal(t, kerr.MemberIDRequired.Code, joined.ErrorCode)
			require.Equal(t, version >= 7, joined.Protocol == nil)
			join.MemberID = joined.MemberID
			joined = askGroup[*kmsg.JoinGroupResponse](c, join)
		}
		id := joined.MemberID
		require.Equal(t, []kmsg.JoinGroupResponseMember{{MemberID: id, ProtocolMetadata: subscription}}, joined.Members)
		require.Equal(t, []byte{7}, askGroup[*kmsg.SyncGroupResponse](c, &kmsg.SyncGroupRequest{
			Group: "g", MemberID: id, Generation: 1,
			GroupAssignment: []kmsg.SyncGroupRequestGroupAssignment{{MemberID: id, MemberAssignment: []byte{7}}},
		}).MemberAssignment)
		require.Equal(t, kerr.IllegalGeneration.Code,
			askGroup[*kmsg.HeartbeatResponse](c, &kmsg.HeartbeatRequest{Group: "g", MemberID: id, Generation: 2}).ErrorCode)

		described := askGroup[*kmsg.DescribeGroupsResponse](c, &kmsg.DescribeGroupsRequest{Groups: []string{"g", "h"}})
		require.Equal(t, []string{"Stable", "range", "Dead"},
			[]string{described.Groups[0].State, described.Groups[0].Protocol, described.Groups[1].State})
		require.Equal(t, []kmsg.DescribeGroupsResponseGroupMember{{
			MemberID: id, ClientID: "me", ClientHost: "/127.0.0.1", ProtocolMetadata: subscription, MemberAssignment: []byte{7},
		}}, described.Groups[0].Members)
		require.Equal(t, []string{"g"}, c.groups("stable"))
		require.Equal(t, version >= 4, c.groups("Empty") == nil)

		require.ErrorIs(t, c.commit(commitOf("g", "t", 5)), kerr.UnknownMemberID)
		for _, topic := range []string{"t", "other"} {
			commit := commitOf("g", topic, 5)
			commit.MemberID, commit.Generation = id, 1
			require.NoError(t, c.commit(commit))
		}
		require.ErrorIs(t, c.deleteOffset("g", "t"), kerr.GroupSubscribedToTopic)
		require.NoError(t, c.deleteOffset("g", "other"))
		require.Equal(t, []string{"t=5", "other=-1", "none=-1"}, c.committed("g", []string{"t", "other", "none", "t"}))
		require.Empty(t, c.committed("g", []string{}))
		if version >= 2 {
			require.Equal(t, []string{"t=5"}, c.committed("g", nil))
		}

		require.ErrorIs(t, c.deleteGroup("g"), kerr.NonEmptyGroup)
		leave := &kmsg.LeaveGroupRequest{Group: "g", MemberID: id, Members: []kmsg.LeaveGroupRequestMember{{MemberID: id}}}
		require.Zero(t, askGroup[*kmsg.LeaveGroupResponse](c, leave).ErrorCode)
		left := askGroup[*kmsg.LeaveGroupResponse](c, leave)
		if version >= 3 {
			left.ErrorCode = left.Members[0].ErrorCode
		}
		require.Equal(t, kerr.UnknownMemberID.Code, left.ErrorCode)
		require.NoError(t, c.deleteGroup("g"))
		require.ErrorIs(t, c.deleteGroup("g"), kerr.GroupIDNotFound)
	}
}

func TestOneBadPartitionDoesNotFailACommit(t *testing.T) {
	c := newGroupClient(t)
	c.produce("t", hundred(0))
	request := commitOf("g", "t", 5)
	request.Topics[0].Partitions = append(request.Topics[0].Partitions, []kmsg.OffsetCommitRequestTopicPartition{
		{Partition: 1}, {Partition: -1}, {Metadata: new(strings.Repeat("x", groups.MaxCommitMetadataBytes+1))},
	}...)
	var codes []int16
	for _, p := range askGroup[*kmsg.OffsetCommitResponse](c, request).Topics[0].Partitions {
		codes = append(codes, p.ErrorCode)
	}
	unknown := kerr.UnknownTopicOrPartition
	require.Equal(t, []int16{0, unknown.Code, unknown.Code, kerr.OffsetMetadataTooLarge.Code}, codes)
	require.ErrorIs(t, c.commit(commitOf("g", "../none", 1)), unknown)
	require.Equal(t, []string{"t=5"}, c.committed("g", nil))
}

func TestATopicThatTakesOverANameDoesNotInheritItsOffsets(t *testing.T) {
	c := newGroupClient(t)
	c.produce("t", hundred(0))
	require.NoError(t, c.commit(commitOf("g", "t", 5)))
	require.NoError(t, errOf(c.DeleteLog(c.ctx, &pb.DeleteLogRequest{Topic: "t"})))
	c.produce("t", hundred(0))
	require.Equal(t, []string{"t=-1"}, c.committed("g", []string{"t"}))
	require.Empty(t, c.committed("g", nil))
	require.NoError(t, c.commit(commitOf("g", "t", 2)))
	require.Equal(t, []string{"t=2"}, c.committed("g", nil))
}

func TestAnOutageIsNeverAMissingOffset(t *testing.T) {
	c := newGroupClient(t)
	c.handIn("t", hundred(0))
	require.NoError(t, c.commit(commitOf("g", "t", 5)))
	c.steps.fail(errOutage, func(s step) bool { return s.op != "metadata" })
	c.restartWithoutMetadata()
	c.connect()
	retry := []string{kerr.CoordinatorLoadInProgress.Message}
	require.Equal(t, retry, c.committed("g", []string{"t"}))
	require.Equal(t, retry, c.committed("g", nil))
	require.ErrorIs(t, c.commit(commitOf("g", "t", 6)), kerr.CoordinatorLoadInProgress)
}

func TestAFailedCommitReachesTheClientTheLogStatusAndAMetric(t *testing.T) {
	metrics := testenv.ReserveAddress(t)
	c := newGroupClient(t, "metrics.listen="+metrics)
	c.produce("t", hundred(0))
	obstacle := filepath.Join(c.dataDir, offsetsFileName+".tmp")
	require.NoError(t, os.Mkdir(obstacle, 0o700))
	require.ErrorIs(t, c.commit(commitOf("g", "t", 5)), kerr.CoordinatorNotAvailable)
	status, err := c.GetStatus(c.ctx, &pb.GetStatusRequest{})
	require.NoError(t, err)
	require.Contains(t, status.KafkaListener.LastError, obstacle)
	c.log.Lock()
	logged := c.log.String()
	c.log.Unlock()
	require.Contains(t, logged, obstacle)

	require.NoError(t, os.Remove(obstacle))
	require.NoError(t, c.commit(commitOf("g", "t", 5)))
	require.NoError(t, c.commit(commitOf("g", "t", 6)))
	page, err := http.Get("http://" + metrics + "/metrics")
	require.NoError(t, err)
	defer page.Body.Close()
	text, err := io.ReadAll(page.Body)
	require.NoError(t, err)
	for _, line := range []string{"groups 1", "offset_commits_total 2", "offset_commit_errors_total 1"} {
		require.Contains(t, string(text), "\ntiercel_kafka_"+line+"\n")
	}
}

func TestCommitsToAKnownTopicAskNothingOfTheStore(t *testing.T) {
	c := newGroupClient(t)
	c.handIn("t", hundred(0))
	c.restart("remote.log.manager.task.interval.ms=3600000")
	c.connect()
	require.NoError(t, c.commit(commitOf("g", "t", 0)))
	var requests atomic.Int64
	c.steps.set(func(s step) error {
		// The first background pass may still be listing the bucket, but it does not ask for a topic's layout.
		if s.key == "t/" {
			requests.Add(1)
		}
		return s.do()
	})
	for offset := range int64(100) {
		require.NoError(t, c.commit(commitOf("g", "t", offset)))
		require.Len(t, c.committed("g", nil), 1)
	}
	require.Zero(t, requests.Load())
}

func TestDamagedOffsetsStopOnlyASidecarThatHasAListener(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, offsetsFileName), nil, 0o600))
	err := Run(t.Context(), Options{Log: &lockedBuffer{}, Settings: config.Sources{Set: []string{
		"listen=127.0.0.1:0", "kafka.listen=127.0.0.1:0", "data.dir=" + dir,
	}}})
	require.ErrorIs(t, err, groups.ErrDamaged)

	r := newRig(t)
	require.NoError(t, os.WriteFile(filepath.Join(r.dataDir, offsetsFileName), nil, 0o600))
	r.restart()
}

func TestAClientSeesOnlyTheGroupsAndOffsetsThatItMayRead(t *testing.T) {
	c := newGroupClient(t)
	for _, topic := range []string{"my.t", "secret"} {
		c.produce(topic, hundred(0))
		require.NoError(t, c.commit(commitOf("my.g", topic, 5)))
		require.NoError(t, c.commit(commitOf("secret", topic, 5)))
	}
	ca := testcerts.NewAuthority(t)
	cert, key := ca.IssueServer(t)
	c.restart("tls.cert.file="+cert, "tls.key.file="+key, "tls.client.ca.file="+ca.File,
		"auth.read.identities=alice", "auth.topic.prefixes=alice=my.", "auth.group.prefixes=alice=my.")
	c.damaged = true // The final check has no certificate.
	files := auth.ClientFiles{CAFile: ca.File}
	files.CertFile, files.KeyFile = ca.Issue(t, x509.Certificate{Subject: pkix.Name{CommonName: "alice"}})
	settings, err := auth.ClientTLS(files)
	require.NoError(t, err)
	c.connect(kgo.DialTLSConfig(settings))

	require.Equal(t, []string{"my.g"}, c.groups())
	require.Equal(t, []string{"my.t=5"}, c.committed("my.g", nil))
	require.NoError(t, c.commit(commitOf("my.g", "my.t", 6)))
	for _, name := range []string{"secret", "absent"} {
		require.Equal(t, []string{kerr.TopicAuthorizationFailed.Message}, c.committed("my.g", []string{name}))
		require.ErrorIs(t, c.commit(commitOf("my.g", name, 6)), kerr.TopicAuthorizationFailed)
		require.ErrorIs(t, c.deleteOffset("my.g", name), kerr.TopicAuthorizationFailed)

		denied := kerr.GroupAuthorizationFailed
		require.Equal(t, []string{denied.Message}, c.committed(name, nil))
		require.ErrorIs(t, c.commit(commitOf(name, "my.t", 6)), denied)
		require.ErrorIs(t, c.deleteOffset(name, "my.t"), denied)
		require.ErrorIs(t, c.deleteGroup(name), denied)
		for i, code := range []int16{
			askGroup[*kmsg.FindCoordinatorResponse](c,
				&kmsg.FindCoordinatorRequest{CoordinatorKeys: []string{name}}).Coordinators[0].ErrorCode,
			askGroup[*kmsg.DescribeGroupsResponse](c, &kmsg.DescribeGroupsRequest{Groups: []string{name}}).Groups[0].ErrorCode,
			askGroup[*kmsg.JoinGroupResponse](c, &kmsg.JoinGroupRequest{Group: name}).ErrorCode,
			askGroup[*kmsg.SyncGroupResponse](c, &kmsg.SyncGroupRequest{Group: name}).ErrorCode,
			askGroup[*kmsg.HeartbeatResponse](c, &kmsg.HeartbeatRequest{Group: name}).ErrorCode,
			askGroup[*kmsg.LeaveGroupResponse](c, &kmsg.LeaveGroupRequest{Group: name}).ErrorCode,
		} {
			require.Equal(t, denied.Code, code, "request %d", i)
		}
	}
}
