package soak

import (
	"bytes"
	"context"
	"errors"
	"math/rand/v2"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const kafkaTopic = "produced"

// kafkaClients are one idempotent producer, which outlives every kill and retries by itself, and a consumer group.
// A record's value is computed from the offset that it must get, so a loss, a repeat or a swap shows.
type kafkaClients struct {
	soak     *soak
	address  string
	producer *kgo.Client
	logs     []*hostedLog
	// The group has committed at least committed, and at most read, in each partition.
	committed, read []atomic.Int64
}

func newKafkaClients(s *soak) *kafkaClients {
	const partitions = 2
	k := &kafkaClients{soak: s, address: testenv.ReserveAddress(s.t)}
	k.committed, k.read = make([]atomic.Int64, partitions), make([]atomic.Int64, partitions)
	for partition := range int32(partitions) {
		k.logs = append(k.logs, &hostedLog{soak: s, topic: kafkaTopic, partition: partition, recordBytes: 1 << 10})
	}
	k.producer = k.client(kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.StopProducerOnDataLossDetected(),
		kgo.UnknownTopicRetries(-1), kgo.ProducerLinger(0), kgo.ProducerBatchMaxBytes(8<<10))
	s.t.Cleanup(k.producer.Close)
	return k
}

func (k *kafkaClients) client(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(k.address), kgo.MetadataMinAge(50*time.Millisecond),
		kgo.AlwaysRetryEOF(), // A kill just after a connection opens would otherwise be taken for missing SASL.
		kgo.RetryBackoffFn(func(int) time.Duration { return 50 * time.Millisecond }))...)
	require.NoError(k.soak.t, err)
	return client
}

func (k *kafkaClients) createTopic(proc *process) {
	// gRPC is answered only once the listener is up too.
	_, err := pb.NewAdminServiceClient(proc.conn).GetStatus(proc, &pb.GetStatusRequest{})
	require.NoError(k.soak.t, err)
	request := kmsg.CreateTopicsRequest{Topics: []kmsg.CreateTopicsRequestTopic{{
		Topic: kafkaTopic, NumPartitions: int32(len(k.logs)), ReplicationFactor: 1,
		Configs: []kmsg.CreateTopicsRequestTopicConfig{{Name: "segment.bytes", Value: new("128KiB")}},
	}}}
	reply, err := request.RequestWith(proc, k.producer)
	require.NoError(k.soak.t, err)
	require.NoError(k.soak.t, kerr.ErrorForCode(reply.Topics[0].ErrorCode))
}

// produce queues enough for several requests to be in flight, unless many records are waiting already.
func (k *kafkaClients) produce(_ *process, r *rand.Rand) {
	h := pick(r, k.logs...)
	for n := r.IntN(32); n > 0 && k.producer.BufferedProduceRecords() < 500; n-- {
		offset := h.tried.Add(1) - 1
		record := &kgo.Record{Topic: h.topic, Partition: h.partition, Value: k.soak.value(h.name(), offset, h.recordBytes)}
		k.producer.Produce(context.Background(), record, func(record *kgo.Record, err error) {
			if errors.Is(err, kgo.ErrClientClosed) {
				return // The test has failed, or else finish has left nothing to send.
			} else if err != nil || record.Offset != offset {
				k.soak.t.Errorf("%s: record %d was produced at offset %d: %v", h.name(), offset, record.Offset, err)
			}
			h.acked.Store(offset + 1)
			k.soak.count("records of the Kafka producer", 1)
		})
	}
}

// consume joins the group as a new member, and reads and commits until the sidecar is killed or done returns true.
func (k *kafkaClients) consume(proc *process, done func() bool) {
	member := k.client(kgo.WithContext(proc), kgo.ConsumerGroup("soak"), kgo.ConsumeTopics(kafkaTopic),
		kgo.DisableAutoCommit(), kgo.FetchMaxWait(100*time.Millisecond))
	defer member.Close()
	next := map[int32]int64{}
	for proc.Err() == nil && !k.soak.t.Failed() && !done() {
		fetches := member.PollRecords(proc, 200)
		fetches.EachError(func(_ string, partition int32, err error) {
			if _, lost := errors.AsType[*kgo.ErrDataLoss](err); lost || errors.Is(err, kerr.CorruptMessage) {
				k.soak.t.Errorf("the group's fetch of partition %d: %v", partition, err)
			}
		})
		for _, record := range fetches.Records() {
			p, h := record.Partition, k.logs[record.Partition]
			// The group goes back to its last commit whenever the member has had to join again.
			resumes := record.Offset >= k.committed[p].Load() && record.Offset <= k.read[p].Load()
			if !resumes || !bytes.Equal(record.Value, k.soak.value(h.name(), record.Offset, h.recordBytes)) {
				k.soak.t.Errorf("%s: the group got offset %d, wrong or out of turn: it had committed %d and read to %d",
					h.name(), record.Offset, k.committed[p].Load(), k.read[p].Load())
			}
			next[p] = record.Offset + 1
			k.read[p].Store(max(k.read[p].Load(), next[p]))
		}
		if fetches.NumRecords() > 0 && member.CommitRecords(proc, fetches.Records()...) == nil {
			for _, record := range fetches.Records() {
				k.committed[record.Partition].Store(next[record.Partition])
			}
			k.soak.count("commits of the Kafka group", 1)
		}
	}
}

// finish waits until every record has been acknowledged, and the group has read it.
func (k *kafkaClients) finish(proc *process) {
	limited := *proc
	var cancel context.CancelFunc
	limited.Context, cancel = context.WithTimeout(proc, 5*time.Minute)
	defer cancel()
	require.NoError(k.soak.t, k.producer.Flush(limited))
	k.consume(&limited, func() bool {
		for p, h := range k.logs {
			if k.committed[p].Load() < h.tried.Load() {
				return false
			}
		}
		return true
	})
	require.NoError(k.soak.t, limited.Err(), "the group has not read everything")
}
