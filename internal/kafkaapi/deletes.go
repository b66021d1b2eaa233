package kafkaapi

import (
	"context"
	"errors"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
)

func init() {
	offer(api{key: kmsg.DeleteTopics, oldest: 0, newest: 6}, (*Server).deleteTopics)
	offer(api{key: kmsg.DeleteRecords, oldest: 0, newest: 2}, (*Server).deleteRecords)
}

func (s *Server) deleteTopics(c *call, request *kmsg.DeleteTopicsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrDeleteTopicsResponse()
	for _, name := range distinct(request.TopicNames) {
		reply.Topics = append(reply.Topics, kmsg.DeleteTopicsResponseTopic{Topic: &name})
	}
	var names map[ids.ID]*string
	for _, asked := range request.Topics {
		reply.Topics = append(reply.Topics, kmsg.DeleteTopicsResponseTopic{Topic: asked.Topic, TopicID: asked.TopicID})
		if asked.Topic == nil && names == nil {
			all, err := s.allTopics(c)
			if err != nil {
				return nil, err
			}
			names = map[ids.ID]*string{}
			for _, topic := range all {
				names[topic.TopicID] = topic.Topic
			}
		}
	}
	work := newChanges(c)
	for i := range reply.Topics {
		work.start(func(ctx context.Context) {
			answer := &reply.Topics[i]
			err := s.deleteTopic(ctx, c, answer, names)
			answer.ErrorCode, answer.ErrorMessage = s.outcome(c, subjectOf(answer), err, kerr.KafkaStorageError)
		})
	}
	return reply, work.wait()
}

func subjectOf(topic *kmsg.DeleteTopicsResponseTopic) any {
	if topic.Topic != nil {
		return *topic.Topic
	}
	return ids.ID(topic.TopicID)
}

// deleteTopic takes a topic's name or id, and fills in the other.
func (s *Server) deleteTopic(
	ctx context.Context, c *call, topic *kmsg.DeleteTopicsResponseTopic, names map[ids.ID]*string,
) (err error) {
	id := ids.ID(topic.TopicID)
	if id.IsZero() == (topic.Topic == nil) {
		return refuse(kerr.InvalidRequest, "a topic needs either a name or an id")
	} else if !id.IsZero() && names[id] == nil {
		return kerr.UnknownTopicID
	} else if !id.IsZero() {
		topic.Topic = names[id]
	}
	name := *topic.Topic
	if err := s.may(c, auth.Admin, name); err != nil {
		return err
	}
	if err := s.checkWritable(ctx, ids.Partition{Topic: name}); err != nil {
		return err
	}
	topic.TopicID, err = s.Logs.DeleteTopic(ctx, name, id)
	if !id.IsZero() && errors.Is(err, hosted.ErrNoTopic) {
		return kerr.UnknownTopicID
	}
	return err
}

func (s *Server) deleteRecords(c *call, request *kmsg.DeleteRecordsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrDeleteRecordsResponse()
	work := newChanges(c)
	for _, topic := range request.Topics {
		answers := make([]kmsg.DeleteRecordsResponseTopicPartition, len(topic.Partitions))
		reply.Topics = append(reply.Topics, kmsg.DeleteRecordsResponseTopic{Topic: topic.Topic, Partitions: answers})
		for i, asked := range topic.Partitions {
			work.start(func(ctx context.Context) {
				p := ids.Partition{Topic: topic.Topic, Number: asked.Partition}
				start, err := s.deleteBefore(ctx, c, p, asked.Offset)
				if err != nil {
					start = -1
				}
				answers[i].Partition, answers[i].LowWatermark = p.Number, start
				answers[i].ErrorCode, _ = s.outcome(c, p, err, kerr.KafkaStorageError)
			})
		}
	}
	return reply, work.wait()
}

// deleteBefore takes -1 for the log's end.
func (s *Server) deleteBefore(ctx context.Context, c *call, p ids.Partition, offset int64) (start int64, _ error) {
	if err := s.may(c, auth.Admin, p.Topic); err != nil {
		return 0, err
	}
	if err := s.checkWritable(ctx, p); err != nil {
		return 0, err
	}
	log, err := s.Logs.Claim(ctx, p)
	if err != nil {
		return 0, err
	}
	if offset == -1 {
		offset = log.Offsets().HighWatermark
	}
	return s.Logs.DeleteRecords(ctx, log.Partition, offset)
}
