package kafkaapi

import (
	"context"
	"errors"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

func init() {
	offer(api{key: kmsg.CreateTopics, oldest: 0, newest: 7}, (*Server).createTopics)
	offer(api{key: kmsg.CreatePartitions, oldest: 0, newest: 3}, (*Server).createPartitions)
}

func isInternal(topic string) bool {
	return topic == "__consumer_offsets" || topic == "__transaction_state" || topic == "__remote_log_metadata"
}

// repeats returns the keys that more than one item has. Kafka changes none of those.
func repeats[T any, K comparable](items []T, keyOf func(T) K) map[K]bool {
	repeated := map[K]bool{}
	for _, item := range items {
		_, seen := repeated[keyOf(item)]
		repeated[keyOf(item)] = seen
	}
	return repeated
}

var errRepeated = refuse(kerr.InvalidRequest, "the request names it more than once")

func (s *Server) createTopics(c *call, request *kmsg.CreateTopicsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrCreateTopicsResponse()
	reply.Topics = make([]kmsg.CreateTopicsResponseTopic, len(request.Topics))
	repeated := repeats(request.Topics, func(t kmsg.CreateTopicsRequestTopic) string { return t.Topic })
	work := newChanges(c)
	for i, asked := range request.Topics {
		work.start(func(ctx context.Context) {
			answer := &reply.Topics[i]
			answer.Default()
			answer.Topic, answer.Configs = asked.Topic, []kmsg.CreateTopicsResponseTopicConfig{}
			topic, err := s.newTopic(c, asked)
			topic.ValidateOnly = request.ValidateOnly
			if repeated[asked.Topic] {
				err = errRepeated
			}
			var id ids.ID
			if err == nil {
				id, err = s.createTopic(ctx, topic)
			}
			answer.ErrorCode, answer.ErrorMessage = s.outcome(c, asked.Topic, err, kerr.KafkaStorageError)
			if err == nil {
				answer.TopicID, answer.NumPartitions, answer.ReplicationFactor = id, topic.Partitions, 1
				answer.Configs = s.createdSettings(topic)
			}
		})
	}
	return reply, work.wait()
}

// newTopic checks what a client asks for. -1 stands for the default.
func (s *Server) newTopic(c *call, asked kmsg.CreateTopicsRequestTopic) (topic hosted.NewTopic, _ error) {
	topic = hosted.NewTopic{Name: asked.Topic, Partitions: asked.NumPartitions, Settings: map[string]string{}}
	needed := auth.Write
	if len(asked.Configs) > 0 {
		needed = auth.Admin
	}
	if err := s.may(c, needed, asked.Topic); err != nil {
		return topic, err
	}
	if err := ids.CheckTopic(asked.Topic); err != nil {
		return topic, refuse(kerr.InvalidTopicException, "%v", err)
	} else if isInternal(asked.Topic) {
		return topic, refuse(kerr.InvalidRequest, "%s is the name of one of Kafka's internal topics", asked.Topic)
	}
	for _, setting := range asked.Configs {
		if setting.Value == nil {
			return topic, refuse(kerr.InvalidConfig, "%.100q has no value", setting.Name)
		}
		topic.Settings[setting.Name] = *setting.Value
	}
	switch {
	case len(asked.ReplicaAssignment) > 0:
		topic.Partitions = int32(len(asked.ReplicaAssignment))
		if err := checkAssignment(asked); err != nil {
			return topic, err
		}
	case asked.ReplicationFactor != -1 && asked.ReplicationFactor != 1:
		return topic, refuse(kerr.InvalidReplicationFactor,
			"the replication factor is %d, and must be 1: %s", asked.ReplicationFactor, oneReplica)
	case asked.NumPartitions == -1:
		topic.Partitions = s.Settings.Config().Kafka.NumPartitions
	}
	return topic, checkPartitionCount(topic.Partitions)
}

const oneReplica = "a Tiercel sidecar is a cluster of one broker, with the id 0, whose second copy is the bucket"

func checkAssignment(asked kmsg.CreateTopicsRequestTopic) error {
	if asked.NumPartitions != -1 || asked.ReplicationFactor != -1 {
		return refuse(kerr.InvalidRequest, "an assignment of replicas takes the place of both counts, which must be -1")
	}
	seen := make([]bool, len(asked.ReplicaAssignment))
	for _, a := range asked.ReplicaAssignment {
		if a.Partition < 0 || int(a.Partition) >= len(seen) || seen[a.Partition] {
			return refuse(kerr.InvalidReplicaAssignment, "partitions must be numbered from 0, with no gap")
		}
		if err := checkReplicas(a.Replicas); err != nil {
			return err
		}
		seen[a.Partition] = true
	}
	return nil
}

func checkReplicas(replicas []int32) error {
	if !slices.Equal(replicas, onlyThisNode) {
		return refuse(kerr.InvalidReplicaAssignment, "a partition's only replica must be 0: %s", oneReplica)
	}
	return nil
}

func checkPartitionCount(count int32) error {
	if count < 1 || count > config.MaxPartitions {
		return refuse(kerr.InvalidPartitions, "a topic has from 1 to %d partitions, not %d", config.MaxPartitions, count)
	}
	return nil
}

// createTopic never takes a name under which the bucket has history, which the new topic would hide.
func (s *Server) createTopic(ctx context.Context, topic hosted.NewTopic) (ids.ID, error) {
	if s.Logs.Deleting(topic.Name) {
		return ids.ID{}, refuse(kerr.TopicAlreadyExists, "topic %s is still being deleted", topic.Name)
	}
	layout, err := s.directory.Recheck(ctx, topic.Name)
	if err != nil {
		return ids.ID{}, err
	} else if layout.Partitions > 0 && !layout.Hosted {
		return ids.ID{}, refuse(kerr.TopicAlreadyExists, "topic %s already exists, as a broker's history", topic.Name)
	}
	return s.Logs.CreateTopic(ctx, topic)
}

func (s *Server) createdSettings(topic hosted.NewTopic) (described []kmsg.CreateTopicsResponseTopicConfig) {
	for _, entry := range append(s.Settings.Describe(topic.Name), config.FixedEntries()...) {
		if value, set := topic.Settings[entry.Name]; set && topic.ValidateOnly {
			entry.Value, entry.Source = value, config.SourceTopic
		}
		described = append(described, kmsg.CreateTopicsResponseTopicConfig{
			Name: entry.Name, Value: &entry.Value, Source: int8(configSources[entry.Source]),
		})
	}
	return described
}

// creatingIfAbsent returns the layouts for a request that allows automatic creation.
func (s *Server) creatingIfAbsent(c *call) layoutFunc {
	settings := s.Settings.Config().Kafka
	return func(ctx context.Context, name string) (catalog.Layout, error) {
		layout, err := s.directory.Layout(ctx, name)
		if err != nil || layout.Partitions > 0 || !settings.AutoCreateTopics || isInternal(name) ||
			s.Tier.Catalog.ReadOnly() || !c.rights.Topic(auth.Write, name) {
			return layout, err
		}
		if taken, err := s.directory.inCluster(ctx, name); taken || err != nil {
			return layout, err
		}
		id, err := s.createTopic(ctx, hosted.NewTopic{Name: name, Partitions: settings.NumPartitions})
		if errkind.Exists.Has(err) || errors.Is(err, kerr.TopicAlreadyExists) {
			return s.directory.Recheck(ctx, name)
		}
		return catalog.Layout{ID: id, Partitions: int64(settings.NumPartitions), Hosted: true}, err
	}
}

func (s *Server) createPartitions(c *call, request *kmsg.CreatePartitionsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrCreatePartitionsResponse()
	reply.Topics = make([]kmsg.CreatePartitionsResponseTopic, len(request.Topics))
	repeated := repeats(request.Topics, func(t kmsg.CreatePartitionsRequestTopic) string { return t.Topic })
	work := newChanges(c)
	for i, asked := range request.Topics {
		work.start(func(ctx context.Context) {
			err := errRepeated
			if !repeated[asked.Topic] {
				err = s.growTopic(ctx, c, asked, request.ValidateOnly)
			}
			answer := &reply.Topics[i]
			answer.Topic = asked.Topic
			answer.ErrorCode, answer.ErrorMessage = s.outcome(c, asked.Topic, err, kerr.KafkaStorageError)
		})
	}
	return reply, work.wait()
}

func (s *Server) growTopic(ctx context.Context, c *call, asked kmsg.CreatePartitionsRequestTopic, validateOnly bool) error {
	if err := s.may(c, auth.Write, asked.Topic); err != nil {
		return err
	}
	if err := s.checkWritable(ctx, ids.Partition{Topic: asked.Topic}); err != nil {
		return err
	}
	if err := checkPartitionCount(asked.Count); err != nil {
		return err
	}
	for _, a := range asked.Assignment {
		if err := checkReplicas(a.Replicas); err != nil {
			return err
		}
	}
	return s.Logs.GrowTopic(ctx, asked.Topic, asked.Count, validateOnly)
}
