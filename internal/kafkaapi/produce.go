package kafkaapi

import (
	"context"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/metrics"
	"github.com/tiercel/tiercel/internal/pack"
	"github.com/tiercel/tiercel/internal/producers"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

// Produce is served from version 3, and offered from 0: librdkafka decides by that which codecs it may use.
func init() {
	offer(api{key: kmsg.Produce, oldest: 0, newest: 9}, (*Server).produce)
	offer(api{key: kmsg.InitProducerID, oldest: 0, newest: 4}, (*Server).initProducerID)
}

const (
	noTransactions = "Tiercel does not support transactions: remove transactional.id"
	allAcks        = -1
)

// production is a Produce request whose batches have been written. It becomes the reply.
type production struct {
	kmsg.ProduceResponse
	call     *call
	acks     int16
	deadline time.Time
	// written has the batches that were not refused.
	written []writtenBatch
	// failure is one of the request's errors.
	failure error
}

type writtenBatch struct {
	hosted.Produced
	partition ids.Partition
	answer    *kmsg.ProduceResponseTopicPartition
	err       error
}

// produce writes the batches in the order of their arrival. The connection's pipeline then waits for them.
func (s *Server) produce(c *call, request *kmsg.ProduceRequest) (kmsg.Response, error) {
	now := time.Now()
	// A producer with acks=0 may close its connection as soon as it has sent its last request.
	ctx, cancel := context.WithDeadline(s.running, now.Add(storeTimeout))
	defer cancel()
	reply := &production{call: c, acks: request.Acks}
	reply.Version, reply.Topics = request.Version, make([]kmsg.ProduceResponseTopic, len(request.Topics))
	reply.deadline = now.Add(max(time.Duration(request.TimeoutMillis)*time.Millisecond, time.Second))
	for i, topic := range request.Topics {
		answers := make([]kmsg.ProduceResponseTopicPartition, len(topic.Partitions))
		reply.Topics[i].Topic, reply.Topics[i].Partitions = topic.Topic, answers
		for j, partition := range topic.Partitions {
			answers[j].Default()
			answers[j].Partition = partition.Partition
			w := writtenBatch{partition: ids.Partition{Topic: topic.Topic, Number: partition.Partition}, answer: &answers[j]}
			w.Produced, w.err = s.produceBatch(ctx, c, request, w.partition, partition.Records)
			if w.err == nil {
				reply.written = append(reply.written, w)
			} else {
				s.failBatch(reply, w)
			}
		}
	}
	return reply, nil
}

func (s *Server) failBatch(reply *production, w writtenBatch) {
	w.answer.BaseOffset, reply.failure = -1, fmt.Errorf("%.300s: %w", w.partition, w.err)
	w.answer.ErrorCode, w.answer.ErrorMessage = s.outcome(reply.call, w.partition, w.err, storageError(reply.Version, 4))
}

func (s *Server) produceBatch(
	ctx context.Context, c *call, request *kmsg.ProduceRequest, p ids.Partition, records []byte,
) (produced hosted.Produced, _ error) {
	if err := s.may(c, auth.Write, p.Topic); err != nil {
		return produced, err
	}
	h, err := checkProduce(request, records)
	if err != nil {
		return produced, err
	}
	if err := c.connection.retries.check(p, h); err != nil {
		return produced, err
	}
	if h.IsLogAppendTime() {
		pack.UseCreateTime(records)
	}
	if err = s.checkWritable(ctx, p); err == nil {
		produced, err = s.Logs.Produce(ctx, p, records, request.Acks != allAcks)
	}
	c.connection.retries.note(p, h, err)
	if err == nil {
		return produced, nil
	}
	// The log gives one error for several of Kafka's codes.
	switch _, damage := batch.Verify(records); {
	case damage != nil:
		err = refuse(kerr.CorruptMessage, "%v", damage)
	case errors.Is(err, localog.ErrTooLarge):
		if limits := s.Settings.Topic(p.Topic); h.Size <= limits.MaxMessageBytes && h.Size > limits.SegmentBytes {
			err = refuse(kerr.RecordListTooLarge, "%v", err)
		}
	}
	return produced, err
}

// checkProduce makes those of Kafka's checks that need only the batch's header.
func checkProduce(request *kmsg.ProduceRequest, records []byte) (batch.Header, error) {
	h, err := batch.ParseHeader(records)
	switch {
	case request.Acks < allAcks || request.Acks > 1:
		err = refuse(kerr.InvalidRequiredAcks, "acks is %d, and must be 0, 1 or all", request.Acks)
	case request.Version < 3:
		err = refuse(kerr.UnsupportedVersion, "producers older than Kafka 0.11 are not supported")
	case request.TransactionID != nil, err == nil && h.IsTransactional() && !h.IsControl():
		err = refuse(kerr.PolicyViolation, noTransactions)
	case errors.Is(err, batch.ErrCorrupt):
		err = refuse(kerr.CorruptMessage, "%v", err)
	case err != nil || h.Size != int64(len(records)) || h.Magic != 2:
		err = refuse(kerr.InvalidRecord, "a partition's records must be exactly one batch, of magic 2")
	case h.Codec() == batch.Zstd && request.Version < 7:
		err = refuse(kerr.UnsupportedCompressionType, "zstd needs version 7 of Produce")
	case h.BaseOffset != 0:
		err = refuse(kerr.InvalidRecord, "the batch's base offset is %d, and must be 0", h.BaseOffset)
	case h.IsControl():
		err = refuse(kerr.InvalidRecord, "a producer may not send a control batch")
	case h.ProducerID >= 0 && (h.BaseSequence < 0 || h.ProducerEpoch < 0):
		err = refuse(kerr.InvalidRecord, "a batch with a producer id needs an epoch and a sequence")
	}
	return h, err
}

// finish fills in the reply, once each batch has been waited for.
func (s *Server) finish(reply *production) error {
	for _, w := range reply.written {
		if w.err != nil {
			s.failBatch(reply, w)
		}
	}
	if reply.acks == 0 && reply.failure != nil {
		// As in Kafka, closing is the only way to tell a client that waits for no reply.
		return faultf(metrics.BadRequest, "a producer with acks=0 was refused: %w", reply.failure)
	}
	return nil
}

func (w *writtenBatch) wait(ctx context.Context) {
	w.err = errkind.Catch(func() (err error) {
		w.answer.BaseOffset = w.BaseOffset
		w.answer.LogStartOffset, err = w.Wait(ctx)
		return err
	})
}

// maxRetries bounds a connection's retries. Past it the connection is closed, and its client sends again in order.
const maxRetries = 256

// retries has the batches that failed on a connection, and that their producers have yet to send again. A
// log takes any sequence from a producer that it does not know, so the batches behind them could overtake them.
type retries map[retryKey]batchPlace

type retryKey struct {
	ids.Partition
	producerID int64
}

type batchPlace struct {
	epoch    int16
	sequence int32
}

func (r retries) check(p ids.Partition, h batch.Header) error {
	failed, waiting := r[retryKey{p, h.ProducerID}]
	ahead := (h.BaseSequence - failed.sequence) & math.MaxInt32
	if waiting && failed.epoch == h.ProducerEpoch && ahead > 0 && ahead < math.MaxInt32/2 {
		return fmt.Errorf("%w: the batch of sequence %d has failed, and must come first",
			producers.ErrOutOfOrder, failed.sequence)
	}
	return nil
}

func (r retries) note(p ids.Partition, h batch.Header, err error) {
	switch key := (retryKey{p, h.ProducerID}); {
	case err == nil:
		delete(r, key)
	case h.ProducerID >= 0 && !errors.Is(err, producers.ErrOutOfOrder) && !errors.Is(err, producers.ErrOldEpoch):
		r[key] = batchPlace{h.ProducerEpoch, h.BaseSequence}
	}
}

// initProducerID gives a random id, so that no sidecar hands out one that a log already knows.
func (s *Server) initProducerID(c *call, request *kmsg.InitProducerIDRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrInitProducerIDResponse()
	if request.TransactionalID == nil {
		reply.ProducerID = rand.Int64()
	} else {
		reply.ErrorCode, _ = s.outcome(c, "a transaction", errTransactional, nil)
		reply.ProducerEpoch = -1
	}
	return reply, nil
}

// errTransactional has the one code on which Java's producer and librdkafka both give up at once, and show the message.
var errTransactional = refuse(kerr.ClusterAuthorizationFailed, noTransactions)
