package kafkaapi

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/groups"
	"github.com/tiercel/tiercel/internal/ids"
)

func init() {
	offer(api{key: kmsg.OffsetCommit, oldest: 2, newest: 8}, (*Server).offsetCommit)
	offer(api{key: kmsg.OffsetFetch, oldest: 1, newest: 8}, (*Server).offsetFetch)
	offer(api{key: kmsg.OffsetDelete}, (*Server).offsetDelete)
}

// topicsNow holds what Metadata says of some names. Requests name a topic, and offsets belong to its id.
type topicsNow map[string]kmsg.MetadataResponseTopic

func (s *Server) lookUpTopics(c *call, names []string) (topicsNow, error) {
	described, err := s.describeTopics(c, distinct(names), s.localLogs(), s.directory.Layout)
	if err != nil {
		return nil, err
	}
	topics := topicsNow{}
	for _, topic := range described {
		topics[*topic.Topic] = topic
	}
	return topics, nil
}

// topicID returns the id that a name stands for, or the code that says why it is not known.
func (t topicsNow) topicID(name string) (ids.ID, int16) {
	switch topic := t[name]; topic.ErrorCode {
	case 0, kerr.TopicAuthorizationFailed.Code, kerr.UnknownTopicOrPartition.Code:
		return topic.TopicID, topic.ErrorCode
	case kerr.InvalidTopicException.Code:
		return ids.ID{}, kerr.UnknownTopicOrPartition.Code
	}
	// The store did not answer. Clients retry this code without looking for another coordinator.
	return ids.ID{}, kerr.CoordinatorLoadInProgress.Code
}

func (t topicsNow) partition(name string, number int32) (ids.Partition, int16) {
	id, code := t.topicID(name)
	if code == 0 && (number < 0 || int(number) >= len(t[name].Partitions)) {
		code = kerr.UnknownTopicOrPartition.Code
	}
	return ids.Partition{Topic: name, TopicID: id, Number: number}, code
}

func (s *Server) offsetCommit(c *call, r *kmsg.OffsetCommitRequest) (kmsg.Response, error) {
	allowed := s.mayUseGroup(c, r.Group)
	var names []string
	if allowed {
		for _, topic := range r.Topics {
			names = append(names, topic.Topic)
		}
	}
	topics, err := s.lookUpTopics(c, names)
	if err != nil {
		return nil, err
	}
	request := groups.CommitRequest{
		Group: r.Group, Identity: memberIdentity(r.MemberID, r.InstanceID), Generation: r.Generation,
		Offsets: map[ids.Partition]groups.Offset{}, Retention: retentionOf(r),
	}
	reply := &kmsg.OffsetCommitResponse{Topics: make([]kmsg.OffsetCommitResponseTopic, len(r.Topics))}
	var accepted []*int16
	for i, topic := range r.Topics {
		answers := make([]kmsg.OffsetCommitResponseTopicPartition, len(topic.Partitions))
		reply.Topics[i].Topic, reply.Topics[i].Partitions = topic.Topic, answers
		for j, p := range topic.Partitions {
			offset := groups.Offset{Offset: p.Offset, LeaderEpoch: p.LeaderEpoch, Metadata: emptyIfNull(p.Metadata)}
			partition, code := topics.partition(topic.Topic, p.Partition)
			switch {
			case !allowed:
				code = kerr.GroupAuthorizationFailed.Code
			case code == 0 && len(offset.Metadata) > groups.MaxCommitMetadataBytes:
				code = kerr.OffsetMetadataTooLarge.Code
			case code == 0:
				request.Offsets[partition] = offset
				accepted = append(accepted, &answers[j].ErrorCode)
			}
			answers[j].Partition, answers[j].ErrorCode = p.Partition, code
		}
	}
	if len(accepted) > 0 {
		outcome := groupCode(s.Groups.Commit(request))
		for _, code := range accepted {
			*code = outcome
		}
	}
	return reply, nil
}

// retentionOf returns the retention that versions 2 to 4 may ask for. It is not positive if none was given.
func retentionOf(r *kmsg.OffsetCommitRequest) time.Duration {
	const century = 100 * 365 * 24 * time.Hour
	return time.Duration(min(max(r.RetentionTimeMillis, 0), century.Milliseconds())) * time.Millisecond
}

type (
	askedTopic    = kmsg.OffsetFetchRequestGroupTopic
	topicOffsets  = kmsg.OffsetFetchResponseGroupTopic
	fetchedOffset = kmsg.OffsetFetchResponseGroupTopicPartition
)

func (s *Server) offsetFetch(c *call, r *kmsg.OffsetFetchRequest) (kmsg.Response, error) {
	if r.Version < 8 {
		return s.offsetFetchOfOneGroup(c, r)
	}
	reply, answered := kmsg.NewPtrOffsetFetchResponse(), map[string]bool{}
	for _, group := range r.Groups {
		if answered[group.Group] {
			continue
		}
		answered[group.Group] = true
		topics, code, err := s.committedOffsets(c, group.Group, group.Topics)
		if err != nil {
			return nil, err
		}
		reply.Groups = append(reply.Groups, kmsg.OffsetFetchResponseGroup{
			Group: group.Group, Topics: topics, ErrorCode: code,
		})
	}
	return reply, nil
}

func (s *Server) offsetFetchOfOneGroup(c *call, r *kmsg.OffsetFetchRequest) (kmsg.Response, error) {
	var asked []askedTopic
	if r.Topics != nil || r.Version < 2 {
		asked = []askedTopic{}
	}
	for _, topic := range r.Topics {
		asked = append(asked, askedTopic{Topic: topic.Topic, Partitions: topic.Partitions})
	}
	topics, code, err := s.committedOffsets(c, r.Group, asked)
	if err != nil {
		return nil, err
	}
	if code != 0 && r.Version < 2 {
		// This version has no code for the whole request.
		for _, topic := range asked {
			topics = append(topics, offsetsOf(topic, ids.ID{}, code, nil))
		}
	}
	reply := &kmsg.OffsetFetchResponse{ErrorCode: code}
	for _, topic := range topics {
		old := kmsg.OffsetFetchResponseTopic{Topic: topic.Topic}
		for _, p := range topic.Partitions {
			old.Partitions = append(old.Partitions, kmsg.OffsetFetchResponseTopicPartition(p))
		}
		reply.Topics = append(reply.Topics, old)
	}
	return reply, nil
}

// committedOffsets answers for the partitions asked for or, if asked is nil, for all that have an offset.
func (s *Server) committedOffsets(c *call, group string, asked []askedTopic) (_ []topicOffsets, code int16, _ error) {
	if !s.mayUseGroup(c, group) {
		return nil, kerr.GroupAuthorizationFailed.Code, nil
	}
	stored, err := s.Groups.Offsets(group)
	if err != nil {
		return nil, groupCode(err), nil
	}
	if stored, err = s.inheritOffsets(c, group, stored, asked); err != nil {
		s.code(c, group, err, kerr.CoordinatorLoadInProgress)
		return nil, kerr.CoordinatorLoadInProgress.Code, nil
	}
	topics, err := s.lookUpTopics(c, topicsToLookUp(c, stored, asked))
	if err != nil {
		return nil, 0, err
	}
	for name := range topics {
		// "No offset" would send the consumer to the start or the end of the topic.
		if _, code := topics.topicID(name); code == kerr.CoordinatorLoadInProgress.Code {
			return nil, code, nil
		}
	}
	if asked == nil {
		asked = currentPartitions(stored, topics)
	}
	var answers []topicOffsets
	for _, topic := range mergeRepeats(asked) {
		var code int16
		if s.may(c, auth.Read, topic.Topic) != nil {
			code = kerr.TopicAuthorizationFailed.Code
		}
		answers = append(answers, offsetsOf(topic, topics[topic.Topic].TopicID, code, stored))
	}
	return answers, 0, nil
}

// topicsToLookUp leaves out topics that have no offsets, whose id would not change the answer.
func topicsToLookUp(c *call, stored map[ids.Partition]groups.Offset, asked []askedTopic) (names []string) {
	wanted := map[string]bool{}
	for _, topic := range asked {
		wanted[topic.Topic] = true
	}
	for p := range stored {
		if (asked == nil || wanted[p.Topic]) && c.rights.Topic(auth.Read, p.Topic) {
			names = append(names, p.Topic)
		}
	}
	return names
}

func currentPartitions(stored map[ids.Partition]groups.Offset, topics topicsNow) (current []askedTopic) {
	for _, p := range slices.SortedFunc(maps.Keys(stored), func(a, b ids.Partition) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Number, b.Number))
	}) {
		if topic, ok := topics[p.Topic]; ok && topic.ErrorCode == 0 && topic.TopicID == p.TopicID {
			current = append(current, askedTopic{Topic: p.Topic, Partitions: []int32{p.Number}})
		}
	}
	return current
}

// mergeRepeats names each topic and partition once, so that a small request cannot ask for a huge answer.
func mergeRepeats(asked []askedTopic) (merged []askedTopic) {
	positions := map[string]int{}
	for _, topic := range asked {
		if _, ok := positions[topic.Topic]; !ok {
			positions[topic.Topic] = len(merged)
			merged = append(merged, askedTopic{Topic: topic.Topic})
		}
		first := &merged[positions[topic.Topic]]
		first.Partitions = append(first.Partitions, topic.Partitions...)
	}
	for i := range merged {
		merged[i].Partitions = distinct(merged[i].Partitions)
	}
	return merged
}

func offsetsOf(topic askedTopic, id ids.ID, code int16, stored map[ids.Partition]groups.Offset) topicOffsets {
	answer := topicOffsets{Topic: topic.Topic}
	for _, number := range topic.Partitions {
		offset, ok := stored[ids.Partition{Topic: topic.Topic, TopicID: id, Number: number}]
		if !ok || code != 0 {
			offset = groups.Offset{Offset: -1, LeaderEpoch: -1}
		}
		answer.Partitions = append(answer.Partitions, fetchedOffset{
			Partition: number, Offset: offset.Offset, LeaderEpoch: offset.LeaderEpoch, Metadata: &offset.Metadata,
			ErrorCode: code,
		})
	}
	return answer
}

func (s *Server) offsetDelete(c *call, r *kmsg.OffsetDeleteRequest) (kmsg.Response, error) {
	if !s.mayUseGroup(c, r.Group) {
		return &kmsg.OffsetDeleteResponse{ErrorCode: kerr.GroupAuthorizationFailed.Code}, nil
	}
	var names []string
	for _, topic := range r.Topics {
		names = append(names, topic.Topic)
	}
	topics, err := s.lookUpTopics(c, names)
	if err != nil {
		return nil, err
	}
	reply := &kmsg.OffsetDeleteResponse{Topics: make([]kmsg.OffsetDeleteResponseTopic, len(r.Topics))}
	var partitions []ids.Partition
	var accepted []*int16
	for i, topic := range r.Topics {
		answers := make([]kmsg.OffsetDeleteResponseTopicPartition, len(topic.Partitions))
		reply.Topics[i].Topic, reply.Topics[i].Partitions = topic.Topic, answers
		for j, p := range topic.Partitions {
			partition, code := topics.partition(topic.Topic, p.Partition)
			answers[j].Partition, answers[j].ErrorCode = p.Partition, code
			if code == 0 {
				partitions, accepted = append(partitions, partition), append(accepted, &answers[j].ErrorCode)
			}
		}
	}
	outcomes, err := s.Groups.DeleteOffsets(r.Group, partitions)
	if err != nil {
		return &kmsg.OffsetDeleteResponse{ErrorCode: groupCode(err)}, nil
	}
	for i, outcome := range outcomes {
		*accepted[i] = groupCode(outcome)
	}
	return reply, nil
}
