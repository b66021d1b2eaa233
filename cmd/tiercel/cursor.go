package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/txn"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	// Fetches start small, for a reader that wants a few records, and then grow.
	firstFetchBytes = 256 << 10
	maxFetchBytes   = 8 << 20
	followWaitMs    = 10_000

	// endless is the end of a cursor that waits for new records.
	endless = math.MaxInt64
)

// cursor reads a partition batch by batch. It receives each reply in full before returning any of it, so
// that a slow consumer of its output never stalls a gRPC stream.
type cursor struct {
	*client
	partition          partitionFlags
	start, offset, end int64
	isolation          pb.IsolationLevel
	beforeFetch        func() error // optional

	fetchBytes int64
	buffer     []byte
	unread     []byte
	aborted    txn.Filter
	// hidden is true if the latest batch is a marker, or belongs to an aborted transaction.
	hidden bool
}

func (c *client) listOffsets(ctx context.Context, p partitionFlags) (*pb.ListOffsetsResponse, error) {
	return c.logs.ListOffsets(ctx, &pb.ListOffsetsRequest{Topic: p.topic, Partition: p.number, TopicId: p.topicID})
}

// next returns a verified batch that ends at or after the cursor's offset, or
// io.EOF. The bytes are valid until the next call.
func (c *cursor) next(ctx context.Context) (batch.Header, []byte, error) {
	for c.offset < c.end {
		if len(c.unread) == 0 {
			if err := c.retry(ctx, func() error { return c.fetch(ctx) }); err != nil {
				return batch.Header{}, nil, err
			}
			continue
		}
		header, err := batch.Verify(c.unread)
		if err != nil {
			return header, nil, fmt.Errorf("%s at offset %d: %w", c.partition, c.offset, err)
		}
		whole := c.unread[:header.Size]
		c.unread = c.unread[header.Size:]
		if header.BaseOffset >= c.end {
			break
		}
		c.hidden = c.aborted.Hides(header)
		if header.LastOffset() >= c.offset {
			c.offset = header.LastOffset() + 1
			return header, whole, nil
		}
	}
	return batch.Header{}, nil, io.EOF
}

func (c *cursor) fetch(ctx context.Context) error {
	if c.beforeFetch != nil {
		if err := c.beforeFetch(); err != nil {
			return err
		}
	}
	last, err := c.receive(ctx)
	whole, end := wholeBatches(c.buffer)
	switch {
	case end > c.offset:
		// The batches before a failure are good. The next fetch will report the failure again.
		c.unread = whole
	case err != nil:
		return err
	case len(whole) < len(c.buffer):
		_, err := batch.Verify(c.buffer[len(whole):])
		return fmt.Errorf("%s at offset %d: %w", c.partition, c.offset, err)
	case last.GetNextOffset() > c.offset:
		c.offset = last.GetNextOffset() // a gap that compaction left
	case c.end != endless:
		return fmt.Errorf("%s: the sidecar returned nothing at offset %d, before the end at %d", c.partition, c.offset, c.end)
	}
	return nil
}

// receive joins one fetch's frames in the buffer, and returns the last.
func (c *cursor) receive(ctx context.Context) (last *pb.FetchResponse, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	c.buffer, c.aborted = c.buffer[:0], txn.Filter{}
	c.fetchBytes = min(max(2*c.fetchBytes, firstFetchBytes), maxFetchBytes)
	p := c.partition
	request := &pb.FetchRequest{
		Partitions:     []*pb.FetchPartition{{Topic: p.topic, Partition: p.number, TopicId: p.topicID, Offset: c.offset}},
		MaxBytes:       c.fetchBytes,
		IsolationLevel: c.isolation,
	}
	if c.end == endless {
		request.MaxWaitMs = new(int64(followWaitMs))
	}
	stream, err := c.logs.Fetch(ctx, request)
	if err != nil {
		return nil, err
	}
	for {
		frame, err := stream.Recv()
		if errors.Is(err, io.EOF) {
			return last, nil
		}
		if err != nil {
			return nil, err
		}
		last, c.buffer = frame, append(c.buffer, frame.Batches...)
		for _, a := range frame.AbortedTransactions {
			c.aborted.Add(a.ProducerId, a.FirstOffset)
		}
		if failure := frame.GetError(); failure.GetCode() != 0 {
			return nil, status.Error(codes.Code(failure.Code), failure.Message)
		}
	}
}

// wholeBatches returns the prefix of b that is whole batches, and the offset
// after them.
func wholeBatches(b []byte) (whole []byte, end int64) {
	var size int64
	for {
		header, err := batch.ParseHeader(b[size:])
		if err != nil || header.Size > int64(len(b))-size {
			return b[:size], end
		}
		size, end = size+header.Size, max(end, header.LastOffset()+1)
	}
}
