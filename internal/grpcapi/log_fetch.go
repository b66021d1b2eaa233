package grpcapi

import (
	"cmp"
	"fmt"
	"math"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/txn"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func (s logService) Fetch(request *pb.FetchRequest, stream pb.LogService_FetchServer) error {
	ctx, serverMost := stream.Context(), s.Settings.Config().FetchMaxBytes
	parsed, err := parseFetch(request, serverMost)
	if err != nil {
		return err
	}
	parsed.Hurry = callOf(ctx).hurry
	send := func(message *pb.FetchResponse) error {
		defer s.closeIfStalled(connectionOf(ctx), "does not read its replies", s.Budget.RepliesShrunk)()
		return stream.Send(message)
	}
	decoders := map[int]*recordDecoder{}
	defer func() {
		for _, d := range decoders {
			d.memory.Keep(0)
		}
	}()
	var tally fetch.Tally
	cut, err := s.Reader.Fetch(ctx, parsed, func(reply fetch.Reply) error {
		p := parsed.Partitions[reply.Index]
		message := &pb.FetchResponse{
			Topic: p.Topic, Partition: p.Number, NextOffset: reply.NextOffset, LogStartOffset: reply.LogStart, LogEndOffset: reply.LogEnd,
		}
		if parsed.ReadCommitted {
			message.LastStableOffset = &reply.LastStable
		}
		for _, a := range reply.Aborted {
			message.AbortedTransactions = append(message.AbortedTransactions,
				&pb.AbortedTransaction{ProducerId: a.ProducerID, FirstOffset: a.FirstOffset})
		}
		if failure := statusOf(reply.Err); failure != nil {
			message.Error = &pb.PartitionError{Code: int32(failure.Code()), Message: failure.Message()}
			s.logFailure("tiercel.v1.LogService/Fetch", failure)
		}
		tally.Add(reply)
		if !request.DecodeRecords {
			return s.sendFrame(stream, message, batchesField, reply.Frame)
		}
		if decoders[reply.Index] == nil {
			decoders[reply.Index] = &recordDecoder{send: send, memory: s.Budget.NewReply(), next: p.Offset, aborted: txn.Filter{}}
		}
		return decoders[reply.Index].take(reply, message)
	})
	s.Metrics.Fetched(tally.LocalBytes, tally.RemoteBytes)
	tally.Report(ctx, s.Tier)
	if cut && parsed.MaxBytes == serverMost {
		s.Metrics.Capped()
	}
	return err
}

func isReadCommitted(level pb.IsolationLevel) (bool, error) {
	if _, known := pb.IsolationLevel_name[int32(level)]; !known {
		return false, errkind.Invalid.Errorf("isolation_level %d: want READ_UNCOMMITTED or READ_COMMITTED", level)
	}
	return level == pb.IsolationLevel_ISOLATION_LEVEL_READ_COMMITTED, nil
}

func parseFetch(request *pb.FetchRequest, serverMost int64) (fetch.Request, error) {
	parsed := fetch.Request{
		MaxBytes: min(cmp.Or(request.MaxBytes, serverMost), serverMost),
		MinBytes: max(request.GetMinBytes(), 1),
		MaxWait:  time.Duration(min(request.GetMaxWaitMs(), maxFetchWait.Milliseconds())) * time.Millisecond,
	}
	var err error
	if parsed.ReadCommitted, err = isReadCommitted(request.IsolationLevel); err != nil {
		return parsed, err
	}
	if request.MinBytes != nil && *request.MinBytes == 0 {
		parsed.MaxWait = 0
	}
	if n := len(request.Partitions); n == 0 || n > maxFetchPartitions {
		return parsed, errkind.Invalid.Errorf("partitions has %d entries: want 1 to %d", n, maxFetchPartitions)
	}
	if request.MaxBytes < 0 || request.GetMinBytes() < 0 || request.GetMaxWaitMs() < 0 {
		return parsed, errkind.Invalid.Errorf("max_bytes %d, min_bytes %d and max_wait_ms %d: want 0 or more", request.MaxBytes, request.GetMinBytes(), request.GetMaxWaitMs())
	}
	seen := make(map[ids.Partition]bool, len(request.Partitions))
	for i, given := range request.Partitions {
		p, err := parsePartition(given)
		if err == nil && given.MaxBytes < 0 {
			err = errkind.Invalid.Errorf("max_bytes %d: want 0 or more", given.MaxBytes)
		} else if err == nil && seen[p.Name()] {
			err = errkind.Invalid.Errorf("%s is named twice", p)
		}
		if err != nil {
			return parsed, fmt.Errorf("partitions[%d]: %w", i, err)
		}
		seen[p.Name()] = true
		parsed.Partitions = append(parsed.Partitions, fetch.Partition{Partition: p, Offset: given.Offset, MaxBytes: cmp.Or(given.MaxBytes, math.MaxInt64)})
	}
	return parsed, nil
}
