package grpcapi

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/hosted"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/version"
	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const hiddenCause = "the cause is shown to clients that may read every topic"

// knownPartition is a partition in either tier.
type knownPartition struct {
	ids.Partition
	log            *hosted.Log
	hostedSegments bool
	// offline is why its local log could not be opened.
	offline error
}

func (s adminService) GetStatus(ctx context.Context, request *pb.GetStatusRequest) (*pb.GetStatusResponse, error) {
	if err := checkOptionalTopic(request.Topic); err != nil {
		return nil, err
	}
	settings, tier := s.Settings.Config().Store, s.Tier.Status()
	reply := &pb.GetStatusResponse{Version: version.String(), ReadableFormats: s.ReadableFormats, SidecarId: s.SidecarID, Store: &pb.StoreStatus{
		Url: settings.URL, IsDefault: settings.IsDefault, ReadOnly: settings.ReadOnly, Available: tier.Err == nil,
		ConditionalWrites: tier.ConditionalWrites, Error: errorText(tier.Err), Rebuilding: tier.Rebuilding,
		RefreshError: errorText(tier.RefreshErr),
	}}
	if !tier.ViewTime.IsZero() {
		reply.Store.ViewAgeMs = new(time.Since(tier.ViewTime).Milliseconds())
	}
	reply.TailError = errorText(s.Logs.TailErr())
	visible := readable(ctx)
	reply.KafkaListener = s.kafkaStatus(visible(""))
	// These errors can name any topic, so only a client that may read every topic sees them.
	if visible("") {
		reply.UnattributedError = errorText(s.Tier.Failure(ids.Partition{}))
	} else {
		for _, text := range []*string{&reply.Store.Error, &reply.Store.RefreshError, &reply.TailError} {
			if *text != "" {
				*text = hiddenCause
			}
		}
	}
	for _, c := range s.Tier.Copies() {
		if (request.Topic == "" || c.ID.Topic == request.Topic) && visible(c.ID.Topic) {
			reply.Copies = append(reply.Copies, &pb.CopyStatus{
				SegmentId: c.ID.Proto(), BytesDone: min(c.Done.Load(), c.Size), BytesTotal: c.Size, StartedTimestampMs: c.Started.UnixMilli(),
			})
		}
	}
	known, err := s.knownPartitions(request.Topic)
	if err != nil {
		return nil, err
	}
	snapshot := s.snapshotFor(ctx, known)
	known, reply.Cluster = withClusterPartitions(known, snapshot, request.Topic), s.clusterStatus(snapshot, visible(""))
	known = slices.DeleteFunc(known, func(p knownPartition) bool { return !visible(p.Topic) })
	known, reply.NextPageToken, err = pageOf(statusToken, request, known, func(p knownPartition) string {
		return partitionKey(p.Topic, p.Number) + string(p.TopicID[:])
	})
	for _, p := range known {
		status := s.partitionStatus(p)
		status.Cluster = clusterPartition(snapshot, p)
		reply.Partitions = append(reply.Partitions, status)
	}
	return reply, err
}

func (s adminService) kafkaStatus(withCause bool) *pb.KafkaListenerStatus {
	if s.KafkaStatus == nil {
		return nil
	}
	status := s.KafkaStatus()
	if status.LastError != "" && !withCause {
		status.LastError = hiddenCause
	}
	return status
}

func (s adminService) knownPartitions(topic string) ([]knownPartition, error) {
	stored, err := s.Tier.Partitions(topic)
	known := map[ids.Partition]knownPartition{}
	for p, hostedSegments := range stored {
		known[p] = knownPartition{Partition: p, hostedSegments: hostedSegments}
	}
	open := map[localog.Partition]bool{}
	for _, l := range s.Logs.All() {
		known[l.Partition], open[l.Local.Partition()] = knownPartition{Partition: l.Partition, log: l, hostedSegments: true}, true
	}
	for _, dir := range s.Logs.Dirs() {
		for _, log := range dir.Logs {
			if p := (ids.Partition{Topic: log.Partition.Topic, Number: log.Partition.Index}); log.Err != nil && !open[log.Partition] {
				known[p] = knownPartition{Partition: p, offline: log.Err}
			}
		}
	}
	return slices.DeleteFunc(slices.Collect(maps.Values(known)), func(p knownPartition) bool { return topic != "" && p.Topic != topic }), err
}

func (s adminService) partitionStatus(p knownPartition) *pb.PartitionStatus {
	status := &pb.PartitionStatus{Topic: p.Topic, Partition: p.Number, Hosted: p.log != nil || p.offline != nil, LastError: errorText(p.offline)}
	if p.offline != nil {
		return status
	}
	if !p.TopicID.IsZero() {
		status.TopicId = p.TopicID.String()
	}
	recorded, err := s.Tier.Catalog.Recorded(p.Partition, p.hostedSegments)
	if err == nil && recorded.Segments > 0 {
		status.RemoteBytes, status.RemoteSegments = recorded.Bytes, recorded.Segments
		status.RemoteStartOffset, status.RemoteEndOffset = new(recorded.View.Start), new(recorded.View.End-1)
	}
	if p.log != nil {
		local := p.log.Status()
		status.LogStartOffset, status.LocalLogStartOffset, status.LogEndOffset = &local.Start, &local.LocalStart, &local.End
		status.LocalBytes, status.LagBytes, status.LagSegments, status.LagMs = local.LocalBytes, local.LagBytes, local.LagSegments, local.Lag.Milliseconds()
		status.StoredEndOffset, status.TailAgeMs = &local.StoredEnd, local.TailAge.Milliseconds()
		status.TailOverdueMs = local.Overdue.Milliseconds()
		if !local.Identity.IsZero() {
			status.TopicIdentity = local.Identity.String()
		}
		err = cmp.Or(local.Err, err)
	}
	status.LastError = errorText(cmp.Or(err, s.Tier.Failure(p.Partition)))
	return status
}
