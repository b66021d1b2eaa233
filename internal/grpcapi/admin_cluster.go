package grpcapi

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/storeclient"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// snapshotFor returns the cluster's snapshot, or nil. It asks the store only if that has a broker's segments.
func (s adminService) snapshotFor(ctx context.Context, known []knownPartition) *cluster.Snapshot {
	if s.Recorder == nil && s.Tier.Status().Err == nil &&
		slices.ContainsFunc(known, func(p knownPartition) bool { return !p.hostedSegments }) {
		ctx, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
		defer cancel()
		_, _ = s.Snapshots.Current(ctx) // clusterStatus shows a failure.
	}
	return s.Snapshots.Last()
}

// withClusterPartitions adds those that Kafka tiers, and of which the bucket has nothing yet.
func withClusterPartitions(known []knownPartition, snapshot *cluster.Snapshot, topic string) []knownPartition {
	present := map[ids.Partition]bool{}
	for _, p := range known {
		present[p.Partition] = true
	}
	for _, t := range snapshot.AllTopics() {
		for number := range t.Partitions {
			if t.Live() && t.Tiered && (topic == "" || t.Name == topic) && !present[t.Place(number)] {
				known = append(known, knownPartition{Partition: t.Place(number)})
			}
		}
	}
	return known
}

func (s adminService) clusterStatus(snapshot *cluster.Snapshot, withCause bool) *pb.ClusterStatus {
	var health cluster.Health
	if s.Recorder != nil {
		health = s.Recorder.Health()
	}
	err := cmp.Or(health.Err, s.Snapshots.Err())
	if snapshot == nil && s.Recorder == nil && err == nil {
		return nil
	}
	status := &pb.ClusterStatus{
		Recording: s.Recorder != nil, OtherCluster: errors.Is(err, cluster.ErrOtherCluster), Error: errorText(err),
	}
	if err != nil && !withCause {
		status.Error = hiddenCause
	}
	if snapshot != nil {
		status.ClusterId = snapshot.ClusterID
		status.AgeMs = new(min(time.Since(time.UnixMilli(snapshot.TakenMs)), time.Since(health.CheckedAt)).Milliseconds())
	}
	return status
}

func clusterPartition(snapshot *cluster.Snapshot, p knownPartition) *pb.ClusterPartition {
	known := snapshot.Partition(p.Partition)
	if known == nil || p.hostedSegments {
		return nil
	}
	topic := snapshot.Topic(p.Topic, p.TopicID)
	lag := topic.Lag(int(p.Number))
	status := &pb.ClusterPartition{
		Deleted: !topic.Live(), LogStartOffset: known.Start, LocalLogStartOffset: known.LocalStart,
		TieredEndOffset: known.StoredEnd(), LogEndOffset: known.End, LagOffsets: lag.Offsets, LagBytes: lag.Bytes, Behind: lag.Behind,
	}
	if lag.Offsets > 0 {
		status.LagMs = max(time.Now().UnixMilli()-known.WaitingSinceMs, 0)
	}
	return status
}
