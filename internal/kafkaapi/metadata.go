package kafkaapi

import (
	"context"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/metrics"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/storeclient"
)

// maxTopicPartitions bounds a reply, which names every partition below the highest.
const maxTopicPartitions = 100_000

func init() {
	offer(api{key: kmsg.Metadata, oldest: 0, newest: 12}, (*Server).metadata)
}

func (s *Server) metadata(c *call, request *kmsg.MetadataRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrMetadataResponse()
	reply.Brokers = []kmsg.MetadataResponseBroker{{NodeID: nodeID, Host: s.Host, Port: s.Port}}
	reply.ClusterID, reply.ControllerID = &s.ClusterID, nodeID

	var names []string
	var topicIDs []ids.ID
	for _, topic := range request.Topics {
		if id := ids.ID(topic.TopicID); !id.IsZero() || topic.Topic == nil {
			topicIDs = append(topicIDs, id)
		} else {
			names = append(names, *topic.Topic)
		}
	}
	var err error
	switch {
	case request.Topics == nil, request.Version == 0 && len(request.Topics) == 0:
		reply.Topics, err = s.allTopics(c)
	case len(topicIDs) > 0:
		// As in Kafka, ids take the place of names.
		reply.Topics, err = s.topicsByID(c, topicIDs)
	case len(names) > 0:
		layoutOf := layoutFunc(s.directory.Layout)
		if request.Version < 4 || request.AllowAutoTopicCreation {
			layoutOf = s.creatingIfAbsent(c)
		}
		reply.Topics, err = s.describeTopics(c, distinct(names), s.localLogs(), layoutOf)
	}
	if request.IncludeClusterAuthorizedOperations {
		const ofTopicsOnly = 1<<kmsg.ACLOperationRead | 1<<kmsg.ACLOperationWrite | 1<<kmsg.ACLOperationDelete
		reply.AuthorizedOperations = 1<<kmsg.ACLOperationDescribe | s.operations(c, "")&^ofTopicsOnly
	}
	for i, topic := range reply.Topics {
		if request.IncludeTopicAuthorizedOperations && topic.Topic != nil && c.rights.Topic(auth.Read, *topic.Topic) {
			reply.Topics[i].AuthorizedOperations = s.operations(c, *topic.Topic)
		}
	}
	return reply, err
}

// operations returns what a client's rights to a topic allow, in Kafka's terms.
func (s *Server) operations(c *call, topic string) (bits int32) {
	writable := s.Tier.Catalog.Writable() == nil
	if c.rights.Topic(auth.Read, topic) {
		bits |= 1<<kmsg.ACLOperationRead | 1<<kmsg.ACLOperationDescribe | 1<<kmsg.ACLOperationDescribeConfigs
	}
	if c.rights.Topic(auth.Write, topic) && writable {
		bits |= 1<<kmsg.ACLOperationWrite | 1<<kmsg.ACLOperationCreate | 1<<kmsg.ACLOperationAlter
	}
	if c.rights.Topic(auth.Admin, topic) && writable {
		bits |= 1<<kmsg.ACLOperationDelete | 1<<kmsg.ACLOperationAlterConfigs
	}
	return bits
}

func distinct[T comparable](values []T) []T {
	seen := map[T]bool{}
	return slices.DeleteFunc(values, func(value T) bool {
		repeated := seen[value]
		seen[value] = true
		return repeated
	})
}

// localLogs returns the logs that this sidecar owns, by topic and partition.
func (s *Server) localLogs() map[string]map[int32]*hosted.Log {
	logs := map[string]map[int32]*hosted.Log{}
	for _, log := range s.Logs.All() {
		if p := log.Partition; s.owns(p) {
			if logs[p.Topic] == nil {
				logs[p.Topic] = map[int32]*hosted.Log{}
			}
			logs[p.Topic][p.Number] = log
		}
	}
	return logs
}

func (s *Server) allTopics(c *call) ([]kmsg.MetadataResponseTopic, error) {
	ctx, cancel := context.WithTimeout(c.ctx, storeTimeout)
	defer cancel()
	stored, err := s.directory.Names(ctx)
	if err != nil && c.ctx.Err() == nil {
		// The reply has no place for this error, and a short list would say that topics are gone.
		err = faultf(metrics.StoreFailed, "the store's topics cannot be listed: %w", err)
	}
	if err != nil {
		return nil, err
	}
	local := s.localLogs()
	names := slices.AppendSeq(stored, maps.Keys(local))
	names = slices.DeleteFunc(names, func(name string) bool { return !c.rights.Topic(auth.Read, name) })
	slices.Sort(names)
	topics, err := s.describeTopics(c, slices.Compact(names), local, s.directory.Overview)
	return slices.DeleteFunc(topics, func(topic kmsg.MetadataResponseTopic) bool {
		return topic.ErrorCode == kerr.UnknownTopicOrPartition.Code
	}), err
}

func (s *Server) topicsByID(c *call, topicIDs []ids.ID) (topics []kmsg.MetadataResponseTopic, _ error) {
	all, err := s.allTopics(c)
	byID, absent := map[ids.ID]kmsg.MetadataResponseTopic{}, kerr.UnknownTopicID
	for _, topic := range all {
		if topic.ErrorCode == 0 {
			byID[topic.TopicID] = topic
		} else {
			absent = kerr.LeaderNotAvailable // Any id may be that topic's.
		}
	}
	for _, id := range distinct(topicIDs) {
		topic, ok := byID[id]
		if !ok {
			topic = kmsg.NewMetadataResponseTopic()
			topic.TopicID, topic.ErrorCode = id, absent.Code
		}
		topics = append(topics, topic)
	}
	return topics, err
}

type layoutFunc func(context.Context, string) (catalog.Layout, error)

func (s *Server) describeTopics(
	c *call, names []string, local map[string]map[int32]*hosted.Log, layoutOf layoutFunc,
) ([]kmsg.MetadataResponseTopic, error) {
	topics := make([]kmsg.MetadataResponseTopic, len(names))
	work := newLookups(c)
	// A store that is silent holds up only briefly a client that may be after local logs.
	soon, cancel := context.WithTimeout(work.ctx, storeclient.ShortTimeout)
	defer cancel()
	brief := slices.ContainsFunc(names, func(name string) bool { return len(local[name]) > 0 })
	for i, name := range names {
		work.start(func(ctx context.Context) {
			if brief {
				ctx = soon
			}
			topic := &topics[i]
			topic.Default()
			topic.Topic = &name
			err := s.describeTopic(ctx, c, topic, local[name], layoutOf)
			if topic.ErrorCode = s.code(c, name, err, kerr.LeaderNotAvailable); isFailure(err) {
				topic.ErrorCode = kerr.LeaderNotAvailable.Code
			}
		})
	}
	return topics, work.wait()
}

var onlyThisNode = []int32{nodeID}

func (s *Server) describeTopic(
	ctx context.Context, c *call, topic *kmsg.MetadataResponseTopic, local map[int32]*hosted.Log, layoutOf layoutFunc,
) error {
	name := *topic.Topic
	if err := s.may(c, auth.Read, name); err != nil {
		return err
	}
	if ids.CheckTopic(name) != nil {
		return kerr.InvalidTopicException
	} else if s.Logs.Deleting(name) {
		return kerr.UnknownTopicOrPartition
	}
	layout, err := layoutOf(ctx, name)
	if err != nil && len(local) == 0 {
		return err
	}
	id, count := layout.ID, layout.Partitions
	if numbers := slices.Sorted(maps.Keys(local)); len(numbers) > 0 {
		count = max(count, int64(numbers[len(numbers)-1])+1)
		if !layout.Hosted {
			id = local[numbers[0]].Identity()
		}
	}
	if count == 0 {
		return kerr.UnknownTopicOrPartition
	}
	if count > maxTopicPartitions {
		return errkind.Precondition.Errorf(
			"it has a partition %d, and the listener serves topics of at most %d partitions", count-1, maxTopicPartitions)
	}
	topic.TopicID, topic.IsInternal = id, isInternal(name)
	topic.Partitions = make([]kmsg.MetadataResponseTopicPartition, count)
	for i := range topic.Partitions {
		number := int32(i)
		epoch := layout.Epoch(number)
		if log := local[number]; log != nil {
			epoch = currentEpoch(true, log.View().History)
		}
		topic.Partitions[i] = kmsg.MetadataResponseTopicPartition{
			Partition: number, Leader: nodeID, LeaderEpoch: epoch, Replicas: onlyThisNode, ISR: onlyThisNode,
		}
	}
	return nil
}
