package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/ids"
)

const metadataTopic = "__remote_log_metadata"

// observation is what a cluster has just said. Whatever it did not say is absent.
type observation struct {
	clusterID       string
	metadataTopicID ids.ID
	brokers         int
	// topics has no offsets or settings.
	topics map[string]Topic
	// unknown has the topics of the last snapshot whose ids the cluster does not know.
	unknown map[ids.ID]bool

	starts, localStarts, lastTiered, ends kadm.ListedOffsets
	settings                              map[string][]kadm.Config
	localBytes                            map[ids.Partition]int64
	groups                                kadm.FetchOffsetsResponses
	// failure is the first thing that could not be read.
	failure error
}

func (o *observation) note(what string, err error) {
	if err != nil && o.failure == nil {
		o.failure = fmt.Errorf("%s: %w", what, err)
	}
}

// identify asks for the cluster's ids and topics. It goes past the client's cache.
func (c *Client) identify(ctx context.Context) (*observation, error) {
	reply, err := kmsg.NewPtrMetadataRequest().RequestWith(ctx, c.kafka)
	if err != nil {
		return nil, err
	} else if reply.ClusterID == nil {
		return nil, errors.New("the cluster has no id")
	}
	o := &observation{clusterID: *reply.ClusterID, brokers: len(reply.Brokers), topics: map[string]Topic{}}
	for _, t := range reply.Topics {
		switch id := ids.ID(t.TopicID); {
		case t.Topic == nil || id.IsZero() || len(t.Partitions) == 0 || t.IsInternal || ids.CheckTopic(*t.Topic) != nil:
		case *t.Topic == metadataTopic:
			o.metadataTopicID = id
		default:
			o.topics[*t.Topic] = Topic{
				Name: *t.Topic, ID: id, Replicas: len(t.Partitions[0].Replicas), Partitions: make([]Partition, len(t.Partitions)),
			}
		}
	}
	return o, nil
}

// observe reads the rest. It goes on past each failure.
func (c *Client) observe(ctx context.Context, o *observation, before *Snapshot) {
	c.lookUpAbsent(ctx, o, before)
	if names := slices.Collect(maps.Keys(o.topics)); len(names) > 0 {
		// Each offset is read before those that it cannot pass.
		for _, query := range []struct {
			into *kadm.ListedOffsets
			list func(context.Context, ...string) (kadm.ListedOffsets, error)
		}{
			{&o.starts, c.admin.ListStartOffsets}, {&o.localStarts, c.admin.ListLocalLogStartOffsets},
			{&o.lastTiered, c.admin.ListLatestRemoteOffsets}, {&o.ends, c.admin.ListEndOffsets},
		} {
			listed, err := query.list(ctx, names...)
			*query.into = listed
			o.note("offsets", cmp.Or(err, listed.Error()))
		}
		c.describeTopics(ctx, o, names)
	}
	// A broker that is down lists no groups, so those that were known are asked for by name.
	listed, err := c.admin.ListGroups(ctx)
	o.note("groups", err)
	groups := listed.Groups()
	for _, group := range before.AllGroups() {
		groups = append(groups, group.Name)
	}
	slices.Sort(groups)
	o.groups = c.admin.FetchManyOffsets(ctx, slices.Compact(groups)...)
	o.note("groups' offsets", o.groups.Error())
}

// lookUpAbsent asks by id, since a list of topics also leaves out those that the credentials cannot see.
func (c *Client) lookUpAbsent(ctx context.Context, o *observation, before *Snapshot) {
	request := kmsg.NewPtrMetadataRequest()
	for _, t := range before.AllTopics() {
		if t.Live() && o.topics[t.Name].ID != t.ID {
			request.Topics = append(request.Topics, kmsg.MetadataRequestTopic{TopicID: t.ID})
		}
	}
	if len(request.Topics) == 0 {
		return
	}
	reply, err := request.RequestWith(ctx, c.kafka)
	if o.note("topics by id", err); err != nil {
		return
	}
	o.unknown = map[ids.ID]bool{}
	for _, t := range reply.Topics {
		o.unknown[t.TopicID] = t.ErrorCode == kerr.UnknownTopicID.Code
	}
}

func (c *Client) describeTopics(ctx context.Context, o *observation, names []string) {
	described, err := c.admin.DescribeTopicConfigs(ctx, names...)
	o.note("settings", err)
	o.settings = map[string][]kadm.Config{}
	for _, topic := range described {
		if o.note("settings", topic.Err); topic.Err == nil {
			o.settings[topic.Name] = topic.Configs
		}
	}
	dirs, err := c.admin.DescribeAllLogDirs(ctx, nil)
	o.note("sizes of logs", err)
	o.localBytes = map[ids.Partition]int64{}
	dirs.Each(func(dir kadm.DescribedLogDir) {
		dir.Topics.Each(func(replica kadm.DescribedLogDirPartition) {
			name := ids.Partition{Topic: replica.Topic, Number: replica.Partition}
			o.localBytes[name] = max(o.localBytes[name], replica.Size)
		})
	})
}
