package sidecar

import (
	"encoding/binary"
	"io"
	"net"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	withListener = "kafka.listen=127.0.0.1:0"
	// quiet leaves the store to the requests of the test.
	quiet = "remote.log.manager.task.interval.ms=3600000"
)

func (r *rig) listenerStatus(t require.TestingT) *pb.KafkaListenerStatus {
	reply, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
	require.NoError(t, err)
	return reply.KafkaListener
}

// wire is one connection, for requests that a client library would not send as they are.
type wire struct {
	net.Conn
	r *rig
}

func (r *rig) wire() *wire {
	conn, err := net.Dial("tcp", r.listenerStatus(r.t).Address)
	require.NoError(r.t, err)
	require.NoError(r.t, conn.SetDeadline(time.Now().Add(4*time.Minute)))
	r.t.Cleanup(func() { _ = conn.Close() })
	return &wire{conn, r}
}

func frameOf(request kmsg.Request) []byte {
	return kmsg.NewRequestFormatter(kmsg.FormatterClientID("test")).AppendRequest(nil, request, 7)
}

func (w *wire) send(request kmsg.Request) {
	_, err := w.Write(frameOf(request))
	require.NoError(w.r.t, err)
}

func (w *wire) receive(reply kmsg.Response) error {
	var size uint32
	if err := binary.Read(w, binary.BigEndian, &size); err != nil {
		return err
	}
	frame := make([]byte, size)
	if _, err := io.ReadFull(w, frame); err != nil {
		return err
	}
	body := frame[4:]
	if reply.IsFlexible() && kmsg.Key(reply.Key()) != kmsg.ApiVersions {
		body = body[1:]
	}
	return reply.ReadFrom(body)
}

func (w *wire) call(request kmsg.Request) kmsg.Response {
	w.r.t.Helper()
	w.send(request)
	reply := request.ResponseKind()
	require.NoError(w.r.t, w.receive(reply))
	return reply
}

// metadata asks about all topics if none is named.
func (w *wire) metadata(topics ...string) map[string]kmsg.MetadataResponseTopic {
	w.r.t.Helper()
	request := &kmsg.MetadataRequest{Version: 12}
	for _, topic := range topics {
		request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{Topic: &topic})
	}
	found := map[string]kmsg.MetadataResponseTopic{}
	for _, topic := range w.call(request).(*kmsg.MetadataResponse).Topics {
		found[*topic.Topic] = topic
	}
	return found
}

// fetchOf asks for partition 0 of each topic, from one offset.
func fetchOf(offset int64, topics ...string) *kmsg.FetchRequest {
	request := kmsg.NewPtrFetchRequest()
	request.Version, request.MinBytes, request.MaxBytes = 12, 1, 1<<30
	for _, topic := range topics {
		p := kmsg.NewFetchRequestTopicPartition()
		p.FetchOffset, p.PartitionMaxBytes = offset, 1<<30
		request.Topics = append(request.Topics,
			kmsg.FetchRequestTopic{Topic: topic, Partitions: []kmsg.FetchRequestTopicPartition{p}})
	}
	return request
}

// fetch returns the first partition of each topic.
func (w *wire) fetch(request *kmsg.FetchRequest) (partitions []kmsg.FetchResponseTopicPartition) {
	w.r.t.Helper()
	for _, topic := range w.call(request).(*kmsg.FetchResponse).Topics {
		partitions = append(partitions, topic.Partitions[0])
	}
	return partitions
}

func (w *wire) listOffset(topic string, partition int32, timestamp int64) kmsg.ListOffsetsResponseTopicPartition {
	w.r.t.Helper()
	request := &kmsg.ListOffsetsRequest{Version: 9, ReplicaID: -1, Topics: []kmsg.ListOffsetsRequestTopic{{
		Topic: topic,
		Partitions: []kmsg.ListOffsetsRequestTopicPartition{
			{Partition: partition, CurrentLeaderEpoch: -1, Timestamp: timestamp},
		},
	}}}
	return w.call(request).(*kmsg.ListOffsetsResponse).Topics[0].Partitions[0]
}

func (w *wire) requireCode(want error, code int16) {
	w.r.t.Helper()
	require.Equal(w.r.t, want, kerr.ErrorForCode(code))
}

func (r *rig) franz(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(r.listenerStatus(r.t).Address))...)
	require.NoError(r.t, err)
	r.t.Cleanup(client.Close)
	return client
}

func (r *rig) poll(client *kgo.Client, count int) (records []testlog.Record) {
	r.t.Helper()
	for len(records) < count {
		fetches := client.PollRecords(r.ctx, count-len(records))
		require.NoError(r.t, fetches.Err())
		for _, record := range fetches.Records() {
			records = append(records, testlog.Record{Offset: record.Offset, Value: record.Value})
		}
	}
	return records
}

func (r *rig) recordsOf(logs ...testlog.Log) (records []testlog.Record) {
	for _, log := range logs {
		decoded, err := testlog.Decode(log.Bytes())
		require.NoError(r.t, err)
		records = append(records, decoded...)
	}
	return records
}

// handInAs copies a segment of any partition and topic id. With no content it stands for ten offsets.
func (r *rig) handInAs(topic, id string, partition int32, start int64, content []byte) *pb.RemoteLogSegmentMetadata {
	r.t.Helper()
	m := &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID(topic), StartOffset: start}
	m.RemoteLogSegmentId.TopicId, m.RemoteLogSegmentId.Partition = id, partition
	if content == nil {
		m.EndOffset = start + 9
	}
	m, err := r.tryCopy(r.ctx,
		&pb.CopySegmentRequest{LogPath: r.write(m.RemoteLogSegmentId.Id+".log", content), Metadata: m})
	require.NoError(r.t, err)
	return m
}

// awaitRebuilt waits for the first listing of the whole bucket, and starts a new count of requests.
func (r *rig) awaitRebuilt() {
	require.Eventually(r.t, func() bool {
		reply, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
		return err == nil && !reply.Store.Rebuilding
	}, time.Minute, 10*time.Millisecond)
	r.steps.set(nil)
}

func readsStore(s step) bool { return !s.writes() }
