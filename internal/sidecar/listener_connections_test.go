package sidecar

import (
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testcerts"
)

func TestTheListenerIsOffByDefault(t *testing.T) {
	t.Parallel()
	assert.Nil(t, newRig(t).listenerStatus(t))
}

func TestBadKafkaInputClosesOnlyItsConnection(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener)
	bystander := r.wire()
	good := frameOf(&kmsg.MetadataRequest{Version: 1, Topics: []kmsg.MetadataRequestTopic{}})
	withCount := binary.BigEndian.AppendUint32(slices.Clone(good[:len(good)-4]), 1<<31-1)
	tooMany := fetchOf(0, "t")
	tooMany.Topics[0].Partitions = make([]kmsg.FetchRequestTopicPartition, 20_000)
	unacknowledged, hollow := sequenced("absent", 0), frameOf(&kmsg.ProduceRequest{Version: 3})
	unacknowledged.Acks = 0
	binary.BigEndian.PutUint32(hollow[len(hollow)-4:], 1<<31-1)
	for cause, input := range map[string][]byte{
		`starts with "GET "`:                    []byte("GET / HTTP/1.1\r\n\r\n"),
		"the client uses TLS":                   {0x16, 3, 1, 2, 0, 1},
		`starts with "\x7f\xff\xff\xff"`:        {0x7f, 0xff, 0xff, 0xff},
		`starts with "\x00\x00\x00\x00"`:        {0, 0, 0, 0},
		"cut short":                             good[:len(good)-1],
		"cannot be decoded":                     withCount,
		"(Fetch) of version 3 is not":           frameOf(&kmsg.FetchRequest{Version: 3}),
		"(CreateACLs) of version 0 is not":      frameOf(&kmsg.CreateACLsRequest{}),
		"entries, and the limit is 20000":       frameOf(tooMany),
		"a producer with acks=0 was refused":    frameOf(unacknowledged),
		"(Metadata) has 2097152 bytes":          {0, 0x20, 0, 8, 0, 3, 0, 1, 0, 0, 0, 0},
		"Produce request has 2147483647 topics": hollow,
	} {
		w := r.wire()
		_, err := w.Write(input)
		require.NoError(t, err)
		if cause == "cut short" {
			require.NoError(t, w.Conn.(*net.TCPConn).CloseWrite())
		}
		answer, _ := io.ReadAll(w)
		assert.Empty(t, answer, cause)
		assert.Contains(t, r.listenerStatus(t).LastError, cause)
		assert.Empty(t, bystander.metadata())
	}
}

func TestAKafkaRequestThatStopsHalfwayIsGivenUp(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "client.stall.timeout.ms=200")
	w := r.wire()
	_, err := w.Write(frameOf(fetchOf(0, "t"))[:20])
	require.NoError(t, err)
	require.ErrorIs(t, w.receive(nil), io.EOF)
	assert.Contains(t, r.listenerStatus(t).LastError, "did not come within")
}

func TestKafkaConnectionsAreLimited(t *testing.T) {
	r := newRig(t, withListener)
	first := r.wire()
	for range 4095 {
		conn, err := net.Dial("tcp", first.RemoteAddr().String())
		require.NoError(t, err)
		defer conn.Close()
	}
	r.eventually(func(t *assert.CollectT) { assert.EqualValues(t, 4096, r.listenerStatus(t).Connections) })
	require.ErrorIs(t, r.wire().receive(nil), io.EOF)
	assert.Contains(t, r.listenerStatus(t).LastError, "at most 4096 connections")
	assert.Empty(t, first.metadata())
}

func TestALongPollGivesItsMemoryToAKafkaRequestThatWaits(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, "memory.budget.bytes=32MiB")
	const partitions = 4000 // Two such requests do not fit the budget.
	r.produce("local", hundred(0))
	poll := fetchOf(100, "local")
	poll.MaxWaitMillis, poll.ForgottenTopics = 300_000, []kmsg.FetchRequestForgottenTopic{
		{Topic: "t", Partitions: make([]int32, partitions)},
	}
	answered := make(chan error, 2)
	for range 2 {
		w := r.wire()
		w.send(poll)
		go func() { answered <- w.receive(poll.ResponseKind()) }()
	}
	require.NoError(t, <-answered)
	r.produce("local", hundred(1))
	require.NoError(t, <-answered)
}

func TestAnApiVersionsThatIsTooNewIsToldWhatToTry(t *testing.T) {
	t.Parallel()
	w := newRig(t, withListener).wire()
	w.send(&kmsg.ApiVersionsRequest{Version: 4, ClientSoftwareName: "test", ClientSoftwareVersion: "1"})
	w.send(&kmsg.ApiVersionsRequest{Version: 3, ClientSoftwareName: "test", ClientSoftwareVersion: "1"})
	refusal, answer := &kmsg.ApiVersionsResponse{}, &kmsg.ApiVersionsResponse{Version: 3}
	require.NoError(t, w.receive(refusal))
	require.NoError(t, w.receive(answer))
	w.requireCode(kerr.UnsupportedVersion, refusal.ErrorCode)
	assert.Equal(t, []kmsg.ApiVersionsResponseApiKey{{ApiKey: 18, MaxVersion: 3}}, refusal.ApiKeys)
	assert.Equal(t, kmsg.ApiVersionsResponseApiKey{ApiKey: 1, MinVersion: 4, MaxVersion: 12}, answer.ApiKeys[1])
}

func TestALongPollEndsWithItsClientAndWithShutdown(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, quiet, "shutdown.timeout.ms=3600000")
	r.handInAs("t", topicID, 1, 0, hundred(0).Bytes())
	poll := fetchOf(0, "t")
	poll.MaxWaitMillis = 300_000
	leaving, staying := r.wire(), r.wire()
	// The partition is empty, so only a poll that is waiting checks it a second time.
	r.awaitRebuilt()
	leaving.send(poll)
	staying.send(poll)
	r.eventually(func(t *assert.CollectT) { assert.Greater(t, r.steps.count("list", "/0/"), 1) })
	require.NoError(t, leaving.Close())
	r.eventually(func(t *assert.CollectT) { assert.EqualValues(t, 1, r.listenerStatus(t).Connections) })

	r.stop()
	reply := &kmsg.FetchResponse{Version: poll.Version}
	require.NoError(t, staying.receive(reply))
	staying.requireCode(nil, reply.Topics[0].Partitions[0].ErrorCode)
	r.start()
}

func TestAConnectionGoesOnAfterALongPoll(t *testing.T) {
	t.Parallel()
	r := newRig(t, withListener, quiet)
	r.produce("t", hundred(0))
	poll := fetchOf(100, "t")
	poll.MaxWaitMillis = 300
	w := r.wire()
	assert.Empty(t, w.fetch(poll)[0].RecordBatches)
	// The second request arrives while the first one waits.
	w.send(poll)
	w.send(fetchOf(0, "t"))
	for _, wantBatches := range []bool{false, true} {
		reply := &kmsg.FetchResponse{Version: poll.Version}
		require.NoError(t, w.receive(reply))
		assert.Equal(t, wantBatches, len(reply.Topics[0].Partitions[0].RecordBatches) > 0)
	}
}

func TestAKafkaClientSeesOnlyTheTopicsThatItMayRead(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.handIn("mine.a", hundred(0))
	r.handIn("other", hundred(0))
	r.damaged = true // The final check has no certificate.
	ca, address := testcerts.NewAuthority(t), testenv.ReserveAddress(t)
	cert, key := ca.IssueServer(t)
	r.restart("kafka.listen="+address, "tls.cert.file="+cert, "tls.key.file="+key, "tls.client.ca.file="+ca.File,
		"auth.read.identities=alice", "auth.write.identities=carol", "auth.topic.prefixes=alice=mine.,carol=mine.")
	connect := func(name string) *wire {
		files := auth.ClientFiles{CAFile: ca.File}
		if name != "" {
			files.CertFile, files.KeyFile = ca.Issue(t, testcerts.Named(name))
		}
		settings, err := auth.ClientTLS(files)
		require.NoError(t, err)
		conn, err := tls.Dial("tcp", address, settings)
		require.NoError(t, err)
		t.Cleanup(func() { _ = conn.Close() })
		return &wire{conn, r}
	}

	alice, poll := connect("alice"), fetchOf(100, "mine.a")
	poll.MaxWaitMillis = 300
	assert.Empty(t, alice.fetch(poll)[0].RecordBatches, "TLS outlives the read that watches a long poll")
	topics := alice.metadata()
	require.Len(t, topics, 1)
	assert.Equal(t, hundred(0).Bytes(), alice.fetch(fetchOf(0, "mine.a"))[0].RecordBatches)
	for _, topic := range []string{"other", "absent"} {
		alice.requireCode(kerr.TopicAuthorizationFailed, alice.metadata(topic)[topic].ErrorCode)
		alice.requireCode(kerr.TopicAuthorizationFailed, alice.fetch(fetchOf(0, topic))[0].ErrorCode)
		alice.requireCode(kerr.TopicAuthorizationFailed, alice.listOffset(topic, 0, -1).ErrorCode)
	}
	settings := alice.call(&kmsg.DescribeConfigsRequest{Version: 4, Resources: []kmsg.DescribeConfigsRequestResource{
		{ResourceType: kmsg.ConfigResourceTypeBroker, ResourceName: "0"},
	}}).(*kmsg.DescribeConfigsResponse)
	alice.requireCode(kerr.ClusterAuthorizationFailed, settings.Resources[0].ErrorCode)
	assert.Empty(t, connect("bob").metadata())

	// Reading gives no right to change anything, and writing none to delete or to set.
	alice.requireCode(kerr.UnknownTopicOrPartition, alice.metadataOrCreate("mine.new").ErrorCode)
	alice.requireCode(kerr.TopicAuthorizationFailed, alice.create("mine.new", 1).ErrorCode)
	carol := connect("carol")
	carol.requireCode(nil, carol.create("mine.new", 1).ErrorCode)
	carol.requireCode(nil, carol.produce(sequenced("mine.new", 0)).ErrorCode)
	for _, code := range []int16{
		alice.produce(sequenced("mine.new", 1)).ErrorCode, alice.grow("mine.new", 2).ErrorCode,
		carol.create("theirs", 1).ErrorCode, carol.create("mine.set", 1, "retention.ms", "1").ErrorCode,
		carol.deleteTopic("mine.new").ErrorCode, carol.deleteRecords("mine.new", 1).ErrorCode,
		carol.set(ofTopic, "mine.new", "retention.ms", "1").ErrorCode,
	} {
		carol.requireCode(kerr.TopicAuthorizationFailed, code)
	}
	carol.requireCode(kerr.ClusterAuthorizationFailed, carol.set(ofBroker, "", "log.retention.ms", "1").ErrorCode)

	anonymous := connect("")
	require.ErrorIs(t, anonymous.receive(nil), io.EOF)
}
