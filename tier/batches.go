package tier

import (
	"context"
	"errors"
	"io"
	"math"
	"slices"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	anyTime = math.MinInt64
	// frameBytes is the size of the messages that carry a segment.
	frameBytes = 1 << 20
)

var oneBatch = localog.ReadOptions{AtLeastOne: true}

// readPlace returns a place's batches, from the first that reaches a time, and the offset after them. If there is no
// such batch, that offset is the end of the place. If the first does not fit, it is the start.
func (l *Log) readPlace(ctx context.Context, p place, timestampMs int64, opts localog.ReadOptions) ([]byte, int64, error) {
	r := &segmentReader{sidecar: l.sidecar, size: p.size, request: &pb.ReadSegmentRequest{
		SegmentId: l.segmentID(p.id), StartOffset: &p.from, StartTimestampMs: &timestampMs,
	}}
	if err := r.fill(ctx, max(opts.MaxBytes, batch.HeaderSize)); err != nil {
		return nil, 0, err
	}
	for len(r.data) > 0 {
		h, err := batch.ParseHeader(r.data)
		switch {
		case err != nil:
			return nil, 0, damaged(p, err)
		case h.LastOffset() >= p.until:
			return nil, p.until, nil
		case h.LastOffset() < p.from || h.MaxTimestamp < timestampMs:
			// An older sidecar ignores where the read was asked to start.
			if err := r.skip(ctx, h.Size); err != nil {
				return nil, 0, err
			}
			continue
		case h.Size > opts.MaxBytes && !opts.AtLeastOne:
			return nil, p.from, nil
		}
		limit := max(opts.MaxBytes, h.Size)
		if err := r.fill(ctx, limit); err != nil {
			return nil, 0, err
		}
		batches, next, err := wholeBatches(r.data[:min(limit, int64(len(r.data)))], p.until)
		if len(batches) == 0 {
			return nil, 0, damaged(p, err)
		}
		return batches, next, nil
	}
	return nil, p.until, nil
}

// wholeBatches returns the sound batches at the start of data that end below an offset, and the offset after them.
// The error says what is wrong with the bytes that follow.
func wholeBatches(data []byte, until int64) (_ []byte, next int64, _ error) {
	for n := int64(0); ; {
		h, err := batch.Verify(data[n:])
		if err != nil || h.LastOffset() >= until {
			return data[:n], next, err
		}
		n, next = n+h.Size, h.LastOffset()+1
	}
}

// segmentReader reads a remote segment in as many calls as the sidecar's fetch.max.bytes needs.
type segmentReader struct {
	sidecar pb.SegmentServiceClient
	request *pb.ReadSegmentRequest // the next one
	size    int64
	data    []byte
}

// fill reads until data has n bytes, or the segment ends.
func (r *segmentReader) fill(ctx context.Context, n int64) error {
	for int64(len(r.data)) < n && r.request.StartPosition < r.size {
		r.request.Length = new(min(n-int64(len(r.data)), r.size))
		r.data = slices.Grow(r.data, int(*r.request.Length))
		if err := r.call(ctx); err != nil {
			return remoteError(ctx, err)
		}
	}
	return nil
}

func (r *segmentReader) call(ctx context.Context) error {
	stream, err := r.sidecar.ReadSegment(ctx, r.request)
	for err == nil {
		var frame *pb.ReadSegmentResponse
		frame, err = stream.Recv()
		r.data = append(r.data, frame.GetData()...)
		if err == nil && frame.NextPosition != nil {
			r.request = &pb.ReadSegmentRequest{SegmentId: r.request.SegmentId, StartPosition: *frame.NextPosition}
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// skip drops n bytes, and reads the header after them.
func (r *segmentReader) skip(ctx context.Context, n int64) error {
	held := min(n, int64(len(r.data)))
	r.data = r.data[held:]
	r.request.StartPosition += n - held
	if len(r.data) >= batch.HeaderSize {
		return nil
	}
	return r.fill(ctx, frameBytes)
}
