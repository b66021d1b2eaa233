package fetch

import (
	"context"

	"github.com/tiercel/tiercel/internal/remote"
)

// Tally sums up the frames of one fetch. The zero value is ready.
type Tally struct {
	LocalBytes, RemoteBytes int64
	// remoteReads is by the partition's index.
	remoteReads map[int]remote.Attempt
}

// Add counts a frame, before it is sent on.
func (t *Tally) Add(reply Reply) {
	var size int64
	if reply.Frame != nil {
		size = int64(len(reply.Frame.Data))
	}
	if !reply.Remote {
		t.LocalBytes += size
		return
	}
	if t.remoteReads == nil {
		t.remoteReads = map[int]remote.Attempt{}
	}
	t.RemoteBytes += size
	t.remoteReads[reply.Index] = remote.Attempt{
		Operation: remote.Reading, Segment: reply.Segment,
		Bytes: t.remoteReads[reply.Index].Bytes + size, Err: reply.Err,
	}
}

// Report tells the tier how each remote read went. One that the client gave up is no failure.
func (t *Tally) Report(ctx context.Context, tier *remote.Tier) {
	for _, read := range t.remoteReads {
		if read.Err != nil && ctx.Err() != nil {
			read.Err = context.Canceled
		}
		tier.Report(read)
	}
}
