package main

import (
	"context"
	"errors"
	"fmt"
	"io"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// appender appends each batch once, even if replies are lost.
//
// While it is the log's only writer, every attempt names the offset that it expects, so at most one attempt is stored.
// Once it detects another writer, it appends without that condition, and so can no longer retry.
type appender struct {
	*client
	partition partitionFlags
	shared    bool // another writer has been detected

	records    int64 // how many of this appender's records are known to be in the log
	first, end int64 // the offset of the first, and the one after the last
}

func newAppender(ctx context.Context, c *client, partition partitionFlags) (*appender, error) {
	a := &appender{client: c, partition: partition}
	err := c.retry(ctx, func() (err error) {
		a.end, err = a.logEnd(ctx)
		return err
	})
	if status.Code(err) == codes.Unavailable {
		return nil, err
	}
	// Any other failure will recur in the first append, which reports it more clearly.
	return a, nil
}

func (a *appender) logEnd(ctx context.Context) (int64, error) {
	offsets, err := a.listOffsets(ctx, a.partition)
	if status.Code(err) == codes.NotFound {
		return 0, nil
	}
	return offsets.GetLogEndOffset(), err
}

// drain appends every batch from the packer, in requests of about limit bytes.
func (a *appender) drain(ctx context.Context, in *packer, limit int64, appended func(valueBytes int64)) error {
	for {
		next, err := in.take(limit)
		if err != nil || len(next.batches) == 0 {
			return err
		}
		if err := a.append(ctx, next.batches, next.sync); err != nil {
			return err
		}
		appended(next.valueBytes)
	}
}

func (a *appender) append(ctx context.Context, batches []byte, sync bool) error {
	request := &pb.AppendRequest{
		Topic: a.partition.topic, Partition: a.partition.number, TopicId: a.partition.topicID,
		Batches: batches, Durability: pb.Durability_DURABILITY_BUFFERED,
	}
	if sync {
		request.Durability = pb.Durability_DURABILITY_SYNCED
	}
	for len(request.Batches) > 0 {
		if err := a.attempt(ctx, request); err != nil {
			return err
		}
	}
	return nil
}

// attempt sends the request, and removes the batches that are known to be stored from the front of request.Batches.
func (a *appender) attempt(ctx context.Context, request *pb.AppendRequest) error {
	replyLost := false
	send := func() error {
		reply, err := a.logs.Append(ctx, request)
		if code := status.Code(err); code == codes.Unavailable || code == codes.Canceled {
			replyLost = true
		}
		if err == nil {
			a.countStored(reply.BaseOffset, reply.LastOffset)
			request.Batches = nil
		}
		return err
	}
	var err error
	if a.shared {
		request.ExpectedBaseOffset = nil
		err = send()
	} else {
		request.ExpectedBaseOffset = new(a.end)
		err = a.retry(ctx, send)
		if status.Code(err) == codes.FailedPrecondition {
			err = a.reconcile(ctx, request, replyLost)
		}
	}
	if err != nil && replyLost {
		return fmt.Errorf("%w\nthe last append was not acknowledged, and may or may not be in the log", err)
	}
	return err
}

func (a *appender) countStored(first, last int64) {
	if a.records == 0 {
		a.first = first
	}
	a.records += last - first + 1
	a.end = last + 1
}

// reconcile finds out why the log does not end at the expected offset. Either an attempt whose reply was lost has been
// stored, or there is another writer, or the log has lost records.
func (a *appender) reconcile(ctx context.Context, request *pb.AppendRequest, replyLost bool) error {
	var end int64
	err := a.retry(ctx, func() (err error) {
		end, err = a.logEnd(ctx)
		return err
	})
	if err != nil && (replyLost || a.records > 0) {
		return err
	}
	if end < a.end && a.records > 0 {
		return fmt.Errorf("%s now ends at offset %d, not %d: it was deleted, or lost unsynced records", a.partition, end, a.end)
	}
	before := len(request.Batches)
	if replyLost && end > a.end {
		if err := a.dropStored(ctx, request, end); err != nil {
			return err
		}
	}
	a.shared = len(request.Batches) == before
	return nil
}

// dropStored removes from an unacknowledged request the batches that the log has. It compares them one by one, because
// a crash can keep just the first few.
func (a *appender) dropStored(ctx context.Context, request *pb.AppendRequest, end int64) error {
	log := &cursor{client: a.client, partition: a.partition, offset: a.end, end: end}
	for len(request.Batches) > 0 {
		sent, err := batch.ParseHeader(request.Batches)
		if err != nil {
			return err
		}
		found, _, err := log.next(ctx)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return err
		}
		if found.BaseOffset != a.end || found.CRC != sent.CRC || found.Size != sent.Size {
			return nil
		}
		a.countStored(found.BaseOffset, found.LastOffset())
		request.Batches = request.Batches[sent.Size:]
	}
	return nil
}
