package kafkaapi

import (
	"context"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/ids"
)

func init() {
	offer(api{key: kmsg.ListOffsets, oldest: 1, newest: 9}, (*Server).listOffsets)
	offer(api{key: kmsg.OffsetForLeaderEpoch, oldest: 2, newest: 4}, (*Server).offsetForLeaderEpoch)
}

// The times that stand for a position.
const (
	latest           = -1
	earliest         = -2
	largestTimestamp = -3
	earliestLocal    = -4
	latestTiered     = -5
)

// firstVersions has the version of ListOffsets that brought each of those times.
var firstVersions = map[int64]int16{latest: 1, earliest: 1, largestTimestamp: 7, earliestLocal: 8, latestTiered: 9}

const readCommitted = 1

func (s *Server) listOffsets(c *call, request *kmsg.ListOffsetsRequest) (kmsg.Response, error) {
	mentions := map[ids.Partition]int{}
	for _, topic := range request.Topics {
		for _, asked := range topic.Partitions {
			mentions[ids.Partition{Topic: topic.Topic, Number: asked.Partition}]++
		}
	}
	reply, work := kmsg.NewPtrListOffsetsResponse(), newLookups(c)
	for _, topic := range request.Topics {
		answered := map[int32]bool{}
		topic.Partitions = slices.DeleteFunc(topic.Partitions, func(asked kmsg.ListOffsetsRequestTopicPartition) bool {
			repeated := answered[asked.Partition]
			answered[asked.Partition] = true
			return repeated
		})
		answers := make([]kmsg.ListOffsetsResponseTopicPartition, len(topic.Partitions))
		reply.Topics = append(reply.Topics, kmsg.ListOffsetsResponseTopic{Topic: topic.Topic, Partitions: answers})
		for i, asked := range topic.Partitions {
			work.start(func(ctx context.Context) {
				name, answer := ids.Partition{Topic: topic.Topic, Number: asked.Partition}, &answers[i]
				answer.Default()
				answer.Partition = asked.Partition
				var err error
				switch first, known := firstVersions[asked.Timestamp]; {
				case mentions[name] > 1:
					err = kerr.InvalidRequest
				case asked.Timestamp < 0 && (!known || request.Version < first):
					err = kerr.UnsupportedVersion
				default:
					err = s.listOffset(ctx, c, name, asked, request.IsolationLevel == readCommitted, answer)
				}
				retriable := storageError(request.Version, 3)
				answer.ErrorCode = s.code(c, name, err, retriable)
				// librdkafka 2.0 takes CORRUPT_MESSAGE here as final, and resets its position, by default to the end.
				if answer.ErrorCode == kerr.CorruptMessage.Code {
					answer.ErrorCode = retriable.Code
				}
			})
		}
	}
	return reply, work.wait()
}

func (s *Server) listOffset(
	ctx context.Context, c *call, name ids.Partition, asked kmsg.ListOffsetsRequestTopicPartition, committed bool,
	answer *kmsg.ListOffsetsResponseTopicPartition,
) error {
	p, err := s.locate(ctx, c, name)
	if err != nil {
		return err
	}
	var log fetch.Offsets
	switch {
	case asked.Timestamp >= 0:
		log, err = s.offsets(ctx, p, &asked.Timestamp, committed)
	case asked.Timestamp == largestTimestamp:
		log, err = s.searchLargest(ctx, p)
		// As in Kafka, there is no answer if that record is not yet stable.
		if err == nil && committed && log.Found != nil {
			log, err = s.offsets(ctx, p, new(log.FoundTimestampMs), true)
		}
	default:
		log, err = s.offsets(ctx, p, nil, committed && asked.Timestamp == latest)
	}
	if err != nil {
		return err
	}
	if err := s.checkEpoch(p, asked.CurrentLeaderEpoch, currentEpoch(log.Hosted, log.Epochs)); err != nil {
		return err
	}
	switch asked.Timestamp {
	case latest:
		answer.Offset = log.LastStable
	case earliest:
		answer.Offset = log.Start
	case earliestLocal:
		answer.Offset = log.LocalStart
	case latestTiered:
		if log.TieredEnd > log.Start {
			answer.Offset = log.TieredEnd - 1
		}
	default:
		if log.Found != nil {
			answer.Offset, answer.Timestamp = *log.Found, log.FoundTimestampMs
		}
	}
	if epoch, ok := log.Epochs.At(answer.Offset); ok && log.Hosted {
		answer.LeaderEpoch = epoch
	}
	return nil
}

// offsets describes a partition that locate has found. One with no segment is empty.
func (s *Server) offsets(
	ctx context.Context, p ids.Partition, timestampMs *int64, committed bool,
) (fetch.Offsets, error) {
	log, err := s.Reader.Offsets(ctx, p, timestampMs, committed)
	if errkind.NotFound.Has(err) && log.TopicID.IsZero() {
		start := s.Snapshots.Last().Start(p)
		return fetch.Offsets{Start: start, LocalStart: start, End: start, LastStable: start}, nil
	}
	return log, err
}

// searchLargest finds the first record that has the largest timestamp. That is nearly always
// at the bound, so one search does. Otherwise it halves the range of times that are left.
func (s *Server) searchLargest(ctx context.Context, p ids.Partition) (fetch.Offsets, error) {
	high, err := s.Reader.LargestTimestamp(ctx, p)
	if err != nil && !errkind.NotFound.Has(err) { // The search tells whether the partition is empty.
		return fetch.Offsets{}, err
	}
	var best fetch.Offsets
	for low, probe := int64(0), max(high, 0); ; probe = low + (high-low)/2 {
		log, err := s.offsets(ctx, p, &probe, false)
		if log.Found != nil || best.Found == nil {
			best = log
		}
		if log.Found == nil {
			high = probe - 1
		} else {
			low = max(probe, log.FoundTimestampMs)
		}
		if err != nil || low > high || low == high && log.Found != nil {
			return best, err
		}
		if log.Found != nil {
			low++
		}
	}
}

func (s *Server) offsetForLeaderEpoch(c *call, request *kmsg.OffsetForLeaderEpochRequest) (kmsg.Response, error) {
	reply, work := kmsg.NewPtrOffsetForLeaderEpochResponse(), newLookups(c)
	for _, topic := range request.Topics {
		answers := make([]kmsg.OffsetForLeaderEpochResponseTopicPartition, len(topic.Partitions))
		reply.Topics = append(reply.Topics,
			kmsg.OffsetForLeaderEpochResponseTopic{Topic: topic.Topic, Partitions: answers})
		for i, asked := range topic.Partitions {
			work.start(func(ctx context.Context) {
				name, answer := ids.Partition{Topic: topic.Topic, Number: asked.Partition}, &answers[i]
				answer.Partition, answer.LeaderEpoch, answer.EndOffset = asked.Partition, noEpoch, -1
				var log fetch.Offsets
				p, err := s.locate(ctx, c, name)
				if err == nil {
					log, err = s.offsets(ctx, p, nil, false)
				}
				if err == nil {
					err = s.checkEpoch(p, asked.CurrentLeaderEpoch, currentEpoch(log.Hosted, log.Epochs))
				}
				if err == nil {
					answer.LeaderEpoch, answer.EndOffset =
						endOfEpoch(log.Hosted, log.Epochs, log.End, asked.LeaderEpoch)
				}
				answer.ErrorCode = s.code(c, name, err, kerr.KafkaStorageError)
			})
		}
	}
	return reply, work.wait()
}

// endOfEpoch returns the greatest epoch that is at most the one asked for, and the offset after it.
func endOfEpoch(hosted bool, epochs ids.History, end int64, asked int32) (int32, int64) {
	later := slices.IndexFunc(epochs, func(e ids.EpochStart) bool { return e.Epoch > asked })
	switch {
	case asked < 0 || hosted && asked > currentEpoch(hosted, epochs):
		return noEpoch, -1
	case later == 0:
		return asked, epochs[0].Offset
	case later > 0:
		return epochs[later-1].Epoch, epochs[later].Offset
	}
	// A broker's newer epochs are not yet in the bucket. A client would take -1 for a truncation.
	return asked, end
}
