package kafkaapi

import (
	"math/rand/v2"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/metrics"
)

// The listener takes no writes, but it must offer Produce: librdkafka decides by its
// versions, from 0 on, which batch formats and codecs it can fetch.
func init() {
	offer(api{key: kmsg.Produce, oldest: 0, newest: 9}, (*Server).produce)
	offer(api{key: kmsg.InitProducerID, oldest: 0, newest: 4}, (*Server).initProducerID)
}

const onlyReads = "Tiercel's Kafka listener only reads: produce to a broker, or to a hosted log with tiercel produce"

func (s *Server) produce(c *call, request *kmsg.ProduceRequest) (kmsg.Response, error) {
	if request.Acks == 0 {
		// As in Kafka, closing is the only way to tell a client that waits for no reply.
		return nil, faultf(metrics.BadRequest, "a producer with acks=0 was refused: %s", onlyReads)
	}
	reply := kmsg.NewPtrProduceResponse()
	for _, topic := range request.Topics {
		answer := kmsg.ProduceResponseTopic{Topic: topic.Topic}
		for _, partition := range topic.Partitions {
			refusal := kmsg.NewProduceResponseTopicPartition()
			refusal.Partition, refusal.BaseOffset, refusal.ErrorMessage = partition.Partition, -1, new(onlyReads)
			refusal.ErrorCode = s.code(c, topic.Topic, kerr.PolicyViolation, nil)
			answer.Partitions = append(answer.Partitions, refusal)
		}
		reply.Topics = append(reply.Topics, answer)
	}
	return reply, nil
}

// initProducerID lets an idempotent producer get as far as Produce, whose refusal can say why.
func (s *Server) initProducerID(c *call, request *kmsg.InitProducerIDRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrInitProducerIDResponse()
	if request.TransactionalID == nil {
		reply.ProducerID = rand.Int64()
	} else {
		reply.ErrorCode = s.code(c, "a transaction", kerr.TransactionalIDAuthorizationFailed, nil)
		reply.ProducerEpoch = -1
	}
	return reply, nil
}
