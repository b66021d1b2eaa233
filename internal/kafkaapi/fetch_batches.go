package kafkaapi

import (
	"cmp"
	"slices"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/txn"
	"github.com/tiercel/tiercel/localog/batch"
)

// fetched is one partition's part of a reply.
type fetched struct {
	ids.Partition
	asked *kmsg.FetchRequestTopicPartition
	// rank orders the partitions for reading.
	rank int

	err                    error
	code                   int16
	start, lastStable, end int64
	aborted                []txn.Aborted
	// diverging is where the client's last epoch ended, if it has read past that.
	diverging *ids.EpochStart

	pieces []piece
	// size is that of the pieces. They may end within a batch, which then runs from whole to batchEnd.
	size, whole, batchEnd int64
	// next is the offset after all that was read, and nextEpoch the epoch just before it.
	next      int64
	nextEpoch int32
	// closed is true once further frames are to be dropped, and refused if that is for lack of memory.
	closed, refused bool
}

// add takes over a frame.
func (r *fetchReply) add(p *fetched, frame fetch.Reply) {
	p.start, p.lastStable, p.end = frame.LogStart, frame.LastStable, frame.LogEnd
	p.next, p.nextEpoch = frame.NextOffset, noEpoch
	if epoch, ok := frame.Epochs.At(frame.NextOffset - 1); ok {
		p.nextEpoch = epoch
	}
	p.closed = p.closed || p.err != nil
	if !p.closed {
		p.aborted = append(p.aborted, frame.Aborted...)
	}
	if frame.Frame != nil {
		r.keep(p, frame.Frame, r.usable(p, frame.Frame.Data))
	}
	if frame.Err != nil && !p.closed {
		p.err, p.closed = frame.Err, true
	}
}

// usable returns how much of a frame's data the client can be given. A frame holds
// whole batches, or a piece of one that is larger.
func (r *fetchReply) usable(p *fetched, data []byte) int64 {
	if p.closed {
		return 0
	}
	for dataEnd := p.size + int64(len(data)); p.batchEnd <= dataEnd; {
		p.whole = p.batchEnd
		if p.batchEnd == dataEnd {
			break
		}
		used := p.batchEnd - p.size
		h, err := batch.ParseHeader(data[used:])
		if p.refused = err == nil && !r.memory.Grow(r.size+used+h.Size); p.refused || err != nil {
			p.err, p.closed = err, true
			return used
		}
		p.batchEnd += h.Size
	}
	return int64(len(data))
}

// keep copies the data out of a frame that is mostly unused, which the reservation does not cover.
func (r *fetchReply) keep(p *fetched, frame *limit.Frame, n int64) {
	kept := piece{data: frame.Data[:n], frame: frame}
	if 2*n > int64(cap(frame.Data)) {
		frame.Abandon() // The reply's reservation counts it from here on.
	} else {
		kept = piece{data: slices.Clone(kept.data)}
		frame.Free()
	}
	if n > 0 {
		p.pieces = append(p.pieces, kept)
	}
	p.size, r.size = p.size+n, r.size+n
}

// finish leaves a partition with whole batches or an error, never both: a client
// drops the batches that come with an error, and meets the error again after them.
func (r *fetchReply) finish(p *fetched, allowed int64) {
	for p.size > p.whole {
		last := p.pieces[len(p.pieces)-1]
		last.free()
		n := int64(len(last.data))
		p.pieces, p.size, r.size = p.pieces[:len(p.pieces)-1], p.size-n, r.size-n
	}
	if p.size > 0 {
		p.err = nil
	}
	// Some clients take the list to be in this order.
	slices.SortFunc(p.aborted, func(a, b txn.Aborted) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
	// A client moves on only past a batch, so offsets that have none get an empty one.
	if p.size == 0 && !p.closed && p.next > p.asked.FetchOffset && (r.size == 0 || r.size+batch.HeaderSize <= allowed) {
		empty := batch.Empty(p.next-1, p.nextEpoch)
		p.pieces, p.size, r.size = []piece{{data: empty}}, int64(len(empty)), r.size+int64(len(empty))
	}
}
