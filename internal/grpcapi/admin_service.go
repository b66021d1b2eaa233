package grpcapi

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

type adminService struct {
	pb.UnimplementedAdminServiceServer
	pb.UnimplementedAdoptionServiceServer
	*Server
}

func checkOptionalTopic(topic string) error {
	if topic == "" {
		return nil
	}
	return ids.CheckTopic(topic)
}

func (s adminService) DescribeConfigs(ctx context.Context, request *pb.DescribeConfigsRequest) (*pb.DescribeConfigsResponse, error) {
	if err := checkOptionalTopic(request.Topic); err != nil {
		return nil, err
	}
	reply, stored := &pb.DescribeConfigsResponse{}, s.storedOverrides(ctx, request.Topic)
	for _, entry := range s.Settings.Describe(request.Topic) {
		if value, ok := stored[entry.Name]; ok && entry.Source != config.SourceTopic {
			entry.Value, entry.Source = value, config.SourceTopic
			entry.Synonyms = slices.Insert(entry.Synonyms, 0, config.Synonym{Name: entry.Name, Value: value, Source: config.SourceTopic})
		}
		described := &pb.ConfigEntry{Name: entry.Name, Value: entry.Value, Source: pb.ConfigSource(entry.Source), Sensitive: entry.Sensitive, ReadOnly: entry.ReadOnly}
		for _, synonym := range entry.Synonyms {
			described.Synonyms = append(described.Synonyms, &pb.ConfigSynonym{Name: synonym.Name, Value: synonym.Value, Source: pb.ConfigSource(synonym.Source)})
		}
		reply.Configs = append(reply.Configs, described)
	}
	return reply, nil
}

// storedOverrides returns the settings that the bucket has for a topic that is hosted only by other
// sidecars. Adopting the topic would apply them here. It waits only briefly for the store.
func (s adminService) storedOverrides(ctx context.Context, topic string) map[string]string {
	if topic == "" || s.Tier.Status().Err != nil || s.hostsTopic(topic) {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 3*time.Second)
	defer cancel()
	if state, _ := s.Tier.Catalog.SiblingState(ctx, topic); state != nil {
		return state.Settings()
	}
	return nil
}

func (s adminService) AlterConfigs(ctx context.Context, request *pb.AlterConfigsRequest) (*pb.AlterConfigsResponse, error) {
	if err := checkOptionalTopic(request.Topic); err != nil {
		return nil, err
	}
	warnings, err := s.Settings.Alter(request.Topic, request.Set, request.Delete, request.ValidateOnly)
	if err == nil && !request.ValidateOnly {
		s.Log.Info("settings altered", "topic", request.Topic, "overrides", s.Settings.Overrides(request.Topic))
	}
	if err == nil && s.missesBrokerTopics(ctx, request) {
		warnings = append(warnings, "these settings apply only to hosted logs, and have no effect on a topic whose segments "+
			"a broker hands in: for a Kafka topic, set them on its brokers with kafka-configs.sh")
	}
	return &pb.AlterConfigsResponse{Warnings: warnings}, err
}

// missesBrokerTopics reports whether a change of topic settings may be meant for a broker's topic, on which
// it would have no effect.
func (s adminService) missesBrokerTopics(ctx context.Context, request *pb.AlterConfigsRequest) bool {
	keys := slices.Collect(maps.Keys(request.Set))
	switch {
	case len(keys) == 0, request.Topic == "" && !slices.ContainsFunc(keys, config.IsTopicDefault):
		return false
	case request.Topic != "" && s.hostsTopic(request.Topic):
		return false
	}
	return s.Tier.HasHandedIn(ctx, request.Topic)
}

func (s adminService) hostsTopic(topic string) bool {
	return slices.ContainsFunc(s.Logs.All(), func(l *hosted.Log) bool { return l.Partition.Topic == topic })
}

// maxListedSegments ends a page of logs before it outgrows a gRPC message.
const maxListedSegments = 50_000

func (s adminService) DescribeLogDirs(ctx context.Context, request *pb.DescribeLogDirsRequest) (*pb.DescribeLogDirsResponse, error) {
	wanted := map[string]bool{}
	for _, topic := range request.Topics {
		if err := ids.CheckTopic(topic); err != nil {
			return nil, err
		}
		wanted[topic] = true
	}
	type located struct {
		localog.LogInfo
		dir *pb.LogDir
	}
	var logs []located
	visible := readable(ctx)
	reply := &pb.DescribeLogDirsResponse{BrokerId: s.Settings.Config().BrokerID}
	for _, info := range s.Logs.Dirs() {
		dir := &pb.LogDir{Path: info.Path, Error: errorText(info.Err), TotalBytes: info.TotalBytes, UsableBytes: info.FreeBytes}
		reply.LogDirs = append(reply.LogDirs, dir)
		for _, log := range info.Logs {
			if (len(wanted) == 0 || wanted[log.Partition.Topic]) && visible(log.Partition.Topic) {
				logs = append(logs, located{log, dir})
			}
		}
	}
	key := func(l located) string { return partitionKey(l.Partition.Topic, l.Partition.Index) }
	logs, next, err := pageOf(logDirsToken, request, logs, key)
	reply.NextPageToken = next
	listed := 0
	for _, log := range logs {
		if listed > maxListedSegments {
			reply.NextPageToken = encodeToken(logDirsToken, []byte(key(log)))
			break
		}
		partition := &pb.LogDirPartition{Topic: log.Partition.Topic, Partition: log.Partition.Index, SizeInBytes: log.Size, Error: errorText(log.Err)}
		if request.IncludeSegments {
			partition.Segments = localSegments(s.Logs.Segments(log.Partition))
		}
		log.dir.Partitions, listed = append(log.dir.Partitions, partition), listed+len(partition.Segments)
	}
	return reply, err
}

func localSegments(segments []localog.SegmentInfo) (described []*pb.LocalSegment) {
	for _, segment := range segments {
		kind := pb.IndexType_INDEX_TYPE_OFFSET
		if segment.WideIndexes {
			kind = pb.IndexType_INDEX_TYPE_OFFSET_64
		}
		described = append(described, &pb.LocalSegment{BaseOffset: segment.BaseOffset, SizeInBytes: segment.Size, IndexType: kind})
	}
	return described
}
