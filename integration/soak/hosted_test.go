package soak

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	// keptTopic keeps every record. cutTopic is shortened by DeleteRecords, and
	// expiringTopic by a retention of retainedBytes.
	keptTopic, cutTopic, expiringTopic = "kept", "cut", "expiring"
	retainedBytes                      = 16 << 20
)

// hostedLog is what the clients know of a log. Each record's value is computed from its offset, so a lost or
// repeated record shows up as a wrong value.
type hostedLog struct {
	soak        *soak
	topic       string
	partition   int32
	recordBytes int
	durability  pb.Durability
	// refusedAsFormer is set when a sidecar that was replaced says so.
	refusedAsFormer atomic.Bool
	// The log ends at acked, or at tried if the last append took effect but its reply was lost.
	acked, tried atomic.Int64
	// DeleteRecords has moved the log's start to at least cutAcked, and at most cutTried.
	cutAcked, cutTried atomic.Int64
}

func newHostedLogs(s *soak) []*hostedLog {
	return []*hostedLog{
		{soak: s, topic: keptTopic, recordBytes: 1 << 10},
		{soak: s, topic: keptTopic, partition: 1, recordBytes: 1 << 10},
		{soak: s, topic: cutTopic, recordBytes: 1 << 10},
		{soak: s, topic: expiringTopic, recordBytes: 20 << 10},
	}
}

func (s *soak) configureTopics() {
	proc := s.start("setting up", plan{compression: "none", driver: "aws"})
	defer proc.end()
	s.kafka.createTopic(proc)
	for topic, settings := range map[string]map[string]string{
		keptTopic: {"segment.bytes": "256KiB"}, cutTopic: {"segment.bytes": "128KiB"},
		expiringTopic: {"segment.bytes": "12MiB", "retention.bytes": strconv.Itoa(retainedBytes)},
	} {
		_, err := pb.NewAdminServiceClient(proc.conn).AlterConfigs(proc,
			&pb.AlterConfigsRequest{Topic: topic, Set: settings})
		require.NoError(s.t, err)
	}
}

func (s *soak) source(purpose ...any) *rand.ChaCha8 {
	return rand.NewChaCha8(sha256.Sum256(fmt.Appendf(nil, "%d %v", s.seed, purpose)))
}

// value returns a record's value. Its last third is zeros, so that compression has an effect.
func (s *soak) value(name string, offset int64, size int) []byte {
	value := make([]byte, size)
	_, _ = s.source(name, offset).Read(value[:size*2/3])
	return value
}

func (h *hostedLog) name() string { return fmt.Sprintf("%s-%d", h.topic, h.partition) }

func (h *hostedLog) offsets(proc *process) (*pb.ListOffsetsResponse, bool) {
	offsets, err := proc.log.ListOffsets(proc, &pb.ListOffsetsRequest{Topic: h.topic, Partition: h.partition})
	return offsets, proc.ok(err, "ListOffsets of %s", h.name())
}

// produce appends new records, or repeats the last append if its outcome is unknown.
func (h *hostedLog) produce(proc *process, r *rand.Rand) {
	base := h.acked.Load()
	repeated := h.tried.Load() > base
	if !repeated {
		h.tried.Store(base + 1 + r.Int64N(16))
	}
	end := h.tried.Load()
	request := &pb.AppendRequest{Topic: h.topic, Partition: h.partition, ExpectedBaseOffset: &base, Durability: h.durability}
	for offset := base; offset < end; offset++ {
		request.Records = append(request.Records, &pb.Record{Value: h.soak.value(h.name(), offset, h.recordBytes)})
	}
	reply, err := proc.log.Append(proc, request)
	if proc.replaced.Load() && strings.Contains(status.Convert(err).Message(), "another writer has taken over") {
		h.refusedAsFormer.Store(true)
		return
	}
	if repeated && status.Code(err) == codes.FailedPrecondition {
		offsets, ok := h.offsets(proc)
		if !ok {
			return
		} else if offsets.LogEndOffset == end {
			h.soak.count("appends that took effect unseen", 1)
			reply, err = &pb.AppendResponse{BaseOffset: base, LastOffset: end - 1}, nil
		}
	}
	if !proc.ok(err, "Append to %s at %d", h.name(), base) {
		return
	}
	if reply.BaseOffset != base || reply.LastOffset != end-1 {
		h.soak.t.Errorf("%s: offsets %d to %d were appended as %v", h.name(), base, end-1, reply)
	}
	h.acked.Store(end)
	h.soak.count("records synced", end-base)
	h.soak.count("bytes synced", (end-base)*int64(h.recordBytes))
}

func (h *hostedLog) deleteRecords(proc *process, r *rand.Rand) {
	h.deleteBefore(proc, h.acked.Load()-r.Int64N(2000))
}

func (h *hostedLog) deleteBefore(proc *process, before int64) {
	before = max(before, h.cutTried.Load())
	if before == 0 {
		return
	}
	h.cutTried.Store(before)
	_, err := proc.log.DeleteRecords(proc,
		&pb.DeleteRecordsRequest{Topic: h.topic, Partition: h.partition, BeforeOffset: before})
	if proc.ok(err, "DeleteRecords of %s before %d", h.name(), before) {
		h.cutAcked.Store(before)
	}
}

// latestStart returns the highest start offset that retention or DeleteRecords can explain.
func (h *hostedLog) latestStart() int64 {
	if h.topic == expiringTopic {
		const maxRecordOverhead = 100
		return max(h.tried.Load()-retainedBytes/int64(h.recordBytes+maxRecordOverhead), 0)
	}
	return h.cutTried.Load()
}

// bounds returns the log's range, having checked it against what was acknowledged.
func (h *hostedLog) bounds(proc *process) (*pb.ListOffsetsResponse, bool) {
	acked, cut := h.acked.Load(), h.cutAcked.Load()
	if acked == 0 {
		return nil, false
	}
	o, ok := h.offsets(proc)
	if ok && (o.LogEndOffset < acked || o.LogEndOffset > h.tried.Load() ||
		o.LogStartOffset < cut || o.LogStartOffset > h.latestStart()) {
		h.soak.t.Errorf("%s has %v, and should start from %d to %d and end from %d to %d", h.name(), o, cut,
			h.latestStart(), acked, h.tried.Load())
	}
	return o, ok
}

func (h *hostedLog) read(proc *process, r *rand.Rand) {
	if o, ok := h.bounds(proc); ok && o.LogStartOffset < o.LogEndOffset {
		offset := o.LogStartOffset + r.Int64N(o.LogEndOffset-o.LogStartOffset)
		h.soak.count("records read and compared", h.fetch(proc, offset, 1<<(10+r.IntN(11)))-offset)
	}
}

// fetch checks the records of one Fetch call, and returns the next offset to fetch.
func (h *hostedLog) fetch(proc *process, offset, maxBytes int64) int64 {
	stream, err := proc.log.Fetch(
		proc,
		&pb.FetchRequest{
			MaxBytes:   maxBytes,
			Partitions: []*pb.FetchPartition{{Topic: h.topic, Partition: h.partition, Offset: offset}},
		},
	)
	var batches []byte
	for err == nil {
		var frame *pb.FetchResponse
		frame, err = stream.Recv()
		if frame.GetError() != nil {
			err = status.Error(codes.Code(frame.Error.Code), frame.Error.Message)
		}
		batches = append(batches, frame.GetBatches()...)
	}
	if !errors.Is(err, io.EOF) {
		if status.Code(err) != codes.OutOfRange || offset >= h.latestStart() {
			proc.ok(err, "Fetch of %s at %d", h.name(), offset)
		}
		return offset
	}
	next, err := h.compare(batches, offset)
	if err != nil || next == offset {
		h.soak.t.Errorf("a fetch of %s at %d got to %d: %v", h.name(), offset, next, err)
	}
	return next
}

// compare checks that batches have the records from an offset on, each once.
func (h *hostedLog) compare(batches []byte, offset int64) (next int64, err error) {
	for next = offset; len(batches) > 0; {
		header, err := batch.Verify(batches)
		if err != nil {
			return next, err
		}
		if header.BaseOffset > next || header.LastOffset() < next || header.BaseOffset < next && next > offset {
			return next, fmt.Errorf("the next batch has offsets %d to %d", header.BaseOffset, header.LastOffset())
		}
		next = header.BaseOffset
		for record, err := range batch.Records(batches) {
			if err != nil || record.Offset != next ||
				!bytes.Equal(record.Value, h.soak.value(h.name(), next, h.recordBytes)) {
				return next, errors.Join(errors.New("the record there is wrong"), err)
			}
			next++
		}
		batches = batches[header.Size:]
	}
	return next, nil
}
