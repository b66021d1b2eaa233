package cluster

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"

	"github.com/twmb/franz-go/pkg/kadm"

	"github.com/tiercel/tiercel/internal/ids"
)

// This file sets up, in a new cluster, what a snapshot has of an old one.

// Target is a cluster that is being restored into.
type Target struct {
	*Client
	seen *observation
}

// Target fails if the cluster is the one that had the topics, whose records and offsets must not be touched.
func (c *Client) Target(ctx context.Context, topics []Topic) (*Target, error) {
	o, err := c.identify(ctx)
	if err != nil {
		return nil, err
	}
	for _, t := range topics {
		if o.topics[t.Name].ID == t.ID {
			return nil, fmt.Errorf("this cluster still has the original topic %s: restore into a new one", t.Name)
		}
	}
	return &Target{c, o}, nil
}

// Starts returns the first offset of each partition of the topics, where it has a leader.
func (t *Target) Starts(ctx context.Context, names ...string) (map[ids.Partition]int64, error) {
	return byPartition(t.admin.ListStartOffsets(ctx, names...))
}

// Ends is like Starts, for the offset after the last.
func (t *Target) Ends(ctx context.Context, names ...string) (map[ids.Partition]int64, error) {
	return byPartition(t.admin.ListEndOffsets(ctx, names...))
}

func byPartition(listed kadm.ListedOffsets, err error) (map[ids.Partition]int64, error) {
	offsets := map[ids.Partition]int64{}
	listed.Each(func(one kadm.ListedOffset) {
		if one.Err == nil {
			offsets[ids.Partition{Topic: one.Topic, Number: one.Partition}] = one.Offset
		}
	})
	return offsets, cmp.Or(err, listed.Error())
}

// isTiering finds the settings that a cluster takes only with tiered storage.
func isTiering(key string) bool {
	return strings.HasPrefix(key, "remote.") || strings.HasPrefix(key, "local.retention.")
}

// Create creates a topic without its settings for tiering, unless it is there and empty.
// It returns how the topic differs from the old one.
func (t *Target) Create(ctx context.Context, topic Topic) (changes []string, _ error) {
	if existing, ok := t.seen.topics[topic.Name]; ok {
		ends, err := t.Ends(ctx, topic.Name)
		for _, end := range ends {
			if end > 0 {
				return nil, errors.New("it exists already, and has records")
			}
		}
		if len(existing.Partitions) != len(topic.Partitions) {
			err = fmt.Errorf("it exists already with %d partitions, and needs %d", len(existing.Partitions), len(topic.Partitions))
		}
		return []string{"it exists already, and keeps the settings that it has"}, err
	}
	replicas := min(topic.Replicas, t.seen.brokers)
	if replicas < topic.Replicas {
		changes = append(changes, fmt.Sprintf("it has %d replicas, and had %d", replicas, topic.Replicas))
	}
	settings := map[string]*string{}
	for key, value := range topic.Settings {
		// Throttles name the old cluster's brokers.
		if !isTiering(key) && !strings.HasSuffix(key, ".throttled.replicas") {
			settings[key] = &value
		}
	}
	if inSync, _ := strconv.Atoi(topic.Settings["min.insync.replicas"]); inSync > replicas {
		changes = append(changes, fmt.Sprintf("it keeps min.insync.replicas=%d, and so needs more replicas to take writes", inSync))
	}
	created, err := t.admin.CreateTopic(ctx, int32(len(topic.Partitions)), int16(replicas), settings, topic.Name)
	return changes, withMessage(err, created.ErrMessage)
}

func withMessage(err error, message string) error {
	if err != nil && message != "" {
		return fmt.Errorf("%w: %s", err, message)
	}
	return err
}

// Commit gives a group those of the offsets for whose partitions it has none yet.
func (t *Target) Commit(ctx context.Context, group string, offsets []Offset) error {
	present, err := t.admin.FetchOffsets(ctx, group)
	if err := cmp.Or(err, present.Error()); err != nil {
		return err
	}
	missing := kadm.Offsets{}
	for _, o := range offsets {
		if _, ok := present.Lookup(o.Topic, o.Partition); !ok {
			missing.Add(kadm.Offset{Topic: o.Topic, Partition: o.Partition, At: o.Offset, LeaderEpoch: -1, Metadata: o.Metadata})
		}
	}
	if len(missing) == 0 {
		return nil
	}
	return t.admin.CommitAllOffsets(ctx, group, missing)
}

// Tier gives a topic the settings that Create left out.
func (t *Target) Tier(ctx context.Context, topic Topic) error {
	var changes []kadm.AlterConfig
	for key, value := range topic.Settings {
		if isTiering(key) {
			changes = append(changes, kadm.AlterConfig{Name: key, Value: &value})
		}
	}
	if len(changes) == 0 {
		return nil
	}
	altered, err := t.admin.AlterTopicConfigs(ctx, changes, topic.Name)
	for _, answer := range altered {
		err = cmp.Or(err, withMessage(answer.Err, answer.ErrMessage))
	}
	return err
}

// CheckReplicas fails until every replica of the topics has its directory on its broker.
func (t *Target) CheckReplicas(ctx context.Context, names []string) error {
	topics, err := t.admin.ListTopics(ctx, names...)
	if err = cmp.Or(err, topics.Error()); err != nil {
		return err
	}
	dirs, err := t.admin.DescribeAllLogDirs(ctx, nil)
	topics.EachPartition(func(p kadm.PartitionDetail) {
		for _, broker := range p.Replicas {
			if _, ok := dirs[broker].LookupPartition(p.Topic, p.Partition); !ok && err == nil {
				err = fmt.Errorf("broker %d has no directory for %s-%d yet", broker, p.Topic, p.Partition)
			}
		}
	})
	return err
}
