package hosted

import (
	"context"
	"math"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// Produced is an append that has been written, and is not yet acknowledged.
type Produced struct {
	localog.Appended
	log    *Log
	synced func() error
	// remote is true if the answer waits for the bucket.
	remote bool
	// Prompt is true if Wait has no sync of its own to wait for, and no store.
	Prompt bool
}

// Produce writes one batch to a partition of a hosted topic, unless it repeats one that its producer has
// written. It creates no topic and adds no partition. Unless it fails, the caller must call Wait.
func (ls *Logs) Produce(ctx context.Context, p ids.Partition, batch []byte, buffered bool) (Produced, error) {
	l, err := ls.Claim(ctx, p)
	var remote bool
	if err == nil {
		remote, err = ls.mustWait(ctx, p.Topic, buffered, false)
	}
	if err == nil {
		err = l.checkRoom(len(batch))
	}
	if err != nil {
		return Produced{}, err
	}
	appended, synced, err := l.producers.Produce(batch, localog.AppendOptions{Buffered: buffered})
	if err == nil {
		l.noteAppend(appended.LastOffset+1, len(batch))
	}
	config := l.Local.Config()
	prompt := buffered && !remote && config.FlushMs > 0 && config.FlushMessages == math.MaxInt64
	return Produced{appended, l, synced, remote, prompt}, err
}

// Claim returns the log of a partition of a hosted topic, after creating it if the partition has
// none yet. It fails if another sidecar owns that log.
func (ls *Logs) Claim(ctx context.Context, p ids.Partition) (*Log, error) {
	l, err := ls.writable(ctx, p)
	if err == nil && l == nil {
		return ls.fillPartition(ctx, p)
	}
	return l, err
}

// Wait returns once the batch may be acknowledged, and gives the log's start offset. A repeated
// batch waits as the first did. Batches that are waited for at the same time share a sync.
func (p Produced) Wait(ctx context.Context) (startOffset int64, _ error) {
	if err := p.synced(); err != nil {
		return 0, err
	}
	if p.remote {
		if err := p.log.awaitStored(ctx, p.LastOffset+1); err != nil {
			return 0, err
		}
	}
	return p.log.Offsets().Start, p.log.checkNotRemoved()
}

// checkNotRemoved follows an append, which may have come too late to be among the files that are kept.
func (l *Log) checkNotRemoved() error {
	if l.removed() {
		return errkind.Unavailable.Errorf("%s was removed during the append", l.Partition)
	}
	return nil
}
