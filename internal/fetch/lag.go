package fetch

import (
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/localog"
)

const (
	// replayLagBytes is how far behind a reader of local data must be to give way to live readers.
	replayLagBytes = 64 << 20
	// liveLagBytes is how far behind a live reader may be. A larger read to the end is a replay's last.
	liveLagBytes = 4 << 20
)

// noteLag tells live readers from replays. It takes the records after r to be as large as those in it.
func (t *transfer) noteLag(r *localog.Range) {
	read, behind := r.NextOffset()-t.Offset, t.log.stable-r.NextOffset()
	t.replay = read > 0 && float64(r.Size())*float64(read+behind)/float64(read) > replayLagBytes
	if read > 0 && behind <= 0 && r.Size() <= liveLagBytes {
		t.Priority.NoteLive()
	}
}

// newFrame makes a replay wait for its turn.
func (t *transfer) newFrame(want int64) *limit.Frame {
	frame := t.Budget.NewFrame(want)
	if t.replay {
		t.Priority.Yield(t.ctx, int64(len(frame.Data)))
	}
	return frame
}
