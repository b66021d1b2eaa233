package kafkaapi_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"reflect"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/sidecar"
	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// FuzzGroupRequests sends each request to a group of one, and requires a reply that decodes.
// A handler that panics closes the connection instead.
func FuzzGroupRequests(f *testing.F) {
	join := kmsg.JoinGroupRequest{
		Group: "g", SessionTimeoutMillis: 600_000, ProtocolType: "consumer", RebalanceTimeoutMillis: 600_000,
		Protocols: []kmsg.JoinGroupRequestProtocol{{
			Name: "range", Metadata: (&kmsg.ConsumerMemberMetadata{Topics: []string{"t"}}).AppendTo(nil),
		}},
	}
	seeds := []struct {
		request        kmsg.Request
		oldest, newest int16
	}{
		{new(join), 0, 9},
		{&kmsg.FindCoordinatorRequest{CoordinatorKeys: []string{"g"}}, 0, 4},
		{&kmsg.SyncGroupRequest{Group: "g", MemberID: "m", Generation: 1, Protocol: new("range")}, 0, 5},
		{&kmsg.HeartbeatRequest{Group: "g", MemberID: "m", Generation: 1}, 0, 4},
		{&kmsg.LeaveGroupRequest{Group: "g", MemberID: "m", Members: make([]kmsg.LeaveGroupRequestMember, 1)}, 0, 5},
		{&kmsg.OffsetCommitRequest{Group: "g", MemberID: "m", Generation: 1, Topics: []kmsg.OffsetCommitRequestTopic{
			{Topic: "t", Partitions: make([]kmsg.OffsetCommitRequestTopicPartition, 2)},
		}}, 2, 8},
		{&kmsg.OffsetFetchRequest{Group: "g", Groups: []kmsg.OffsetFetchRequestGroup{{Group: "g"}}}, 1, 8},
		{&kmsg.OffsetDeleteRequest{Group: "g", Topics: []kmsg.OffsetDeleteRequestTopic{
			{Topic: "t", Partitions: make([]kmsg.OffsetDeleteRequestTopicPartition, 1)},
		}}, 0, 0},
		{&kmsg.DescribeGroupsRequest{Groups: []string{"g"}}, 0, 5},
		{&kmsg.ListGroupsRequest{StatesFilter: []string{"Stable"}}, 0, 4},
		{&kmsg.DeleteGroupsRequest{Groups: []string{"g"}}, 0, 2},
	}
	for kind, seed := range seeds {
		for version := seed.oldest; version <= seed.newest; version++ {
			seed.request.SetVersion(version)
			f.Add(uint8(kind), uint8(version-seed.oldest), seed.request.AppendTo(nil))
		}
	}
	address := serveOneTopic(f)
	f.Fuzz(func(t *testing.T, kind, version uint8, body []byte) {
		seed := seeds[int(kind)%len(seeds)]
		request := kmsg.RequestForKey(seed.request.Key())
		request.SetVersion(seed.oldest + int16(version)%(seed.newest-seed.oldest+1))
		if len(body) > 4096 || request.ReadFrom(body) != nil {
			return
		}
		conn := dialGroups(t, address)
		joined := conn.ask(new(join)).(*kmsg.JoinGroupResponse)
		require.Zero(t, joined.ErrorCode)
		conn.ask(&kmsg.SyncGroupRequest{Group: "g", MemberID: joined.MemberID, Generation: joined.Generation})

		// Names that the fuzzer could not guess are filled in.
		for name, value := range map[string]string{"Group": "g", "MemberID": joined.MemberID} {
			if field := reflect.ValueOf(request).Elem().FieldByName(name); field.IsValid() && field.Len() > 0 {
				field.SetString(value)
			}
		}
		if request.Key() == kmsg.JoinGroup.Int16() {
			// A newcomer would wait for the member. The end of its connection ends the wait.
			newcomer := dialGroups(t, address)
			newcomer.send(request)
			require.NoError(t, newcomer.CloseWrite())
			id := newcomer.receive(request).(*kmsg.JoinGroupResponse).MemberID
			conn.ask(&kmsg.LeaveGroupRequest{Group: "g", MemberID: id})
		} else {
			conn.ask(request)
		}

		described := conn.ask(&kmsg.DescribeGroupsRequest{Groups: []string{"g"}}).(*kmsg.DescribeGroupsResponse)
		for _, member := range described.Groups[0].Members {
			conn.ask(&kmsg.LeaveGroupRequest{Group: "g", MemberID: member.MemberID})
		}
		conn.ask(&kmsg.DeleteGroupsRequest{Groups: []string{"g"}})
	})
}

// serveOneTopic starts a sidecar that hosts the topic "t", and returns its listener's address.
func serveOneTopic(f *testing.F) string {
	address := testenv.ReserveAddress(f)
	settings := []string{"listen=127.0.0.1:0", "kafka.listen=" + address, "data.dir=" + f.TempDir()}
	ctx, cancel := context.WithCancel(context.Background())
	ready, ended := make(chan net.Addr, 1), make(chan error, 1)
	go func() {
		ended <- sidecar.Run(ctx, sidecar.Options{
			Settings: config.Sources{Set: settings}, Log: io.Discard, OnReady: func(a net.Addr) { ready <- a },
		})
		close(ready)
	}()
	f.Cleanup(func() { cancel(); require.NoError(f, <-ended) })
	api, ok := <-ready
	require.True(f, ok, "the sidecar did not start")
	conn, err := grpc.NewClient(api.String(), grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(f, err)
	defer conn.Close()
	_, err = pb.NewLogServiceClient(conn).Append(ctx, &pb.AppendRequest{Topic: "t", Records: []*pb.Record{{}}})
	require.NoError(f, err)
	return address
}

type groupConn struct {
	*net.TCPConn
	t *testing.T
}

func dialGroups(t *testing.T, address string) groupConn {
	conn, err := net.Dial("tcp", address)
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	require.NoError(t, conn.SetDeadline(time.Now().Add(time.Minute)))
	return groupConn{conn.(*net.TCPConn), t}
}

func (c groupConn) ask(request kmsg.Request) kmsg.Response {
	c.send(request)
	return c.receive(request)
}

func (c groupConn) send(request kmsg.Request) {
	_, err := c.Write(kmsg.NewRequestFormatter().AppendRequest(nil, request, 1))
	require.NoError(c.t, err)
}

func (c groupConn) receive(request kmsg.Request) kmsg.Response {
	var size int32
	require.NoError(c.t, binary.Read(c, binary.BigEndian, &size))
	frame := make([]byte, size)
	_, err := io.ReadFull(c, frame)
	require.NoError(c.t, err)
	body, reply := frame[4:], request.ResponseKind()
	if reply.IsFlexible() {
		body = body[1:]
	}
	require.NoError(c.t, reply.ReadFrom(body))
	return reply
}
