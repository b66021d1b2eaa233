package hosted

import (
	"context"
	"fmt"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/localog"
)

// release removes the local segments that local retention drops, each only after
// the bucket has just shown a whole copy whose manifest matches it.
func (l *Log) release(ctx context.Context) error {
	settings := l.settings()
	if !settings.RemoteStorageEnable {
		return nil
	}
	limits := logstate.Retention{Ms: settings.LocalRetentionMs, Bytes: settings.LocalRetentionBytes}
	for _, segment := range limits.Releasable(*l.state(), l.segments(), time.Now()) {
		if err := l.ensureStored(ctx, segment); err != nil {
			return err
		}
		if err := l.local.Release(segment.NextOffset); err != nil {
			return err
		}
	}
	return nil
}

// ensureStored copies a segment again if the bucket has lost it or a part of it.
func (l *Log) ensureStored(ctx context.Context, segment localog.SegmentInfo) error {
	id := l.state().SegmentID(l.Partition, segment.BaseOffset)
	m, flaw := l.logs.remote.Confirm(ctx, id)
	if flaw != nil && !errkind.NotFound.Has(flaw) && !errkind.DataLoss.Has(flaw) {
		return flaw
	}
	var stored *logstate.Summary
	if m != nil {
		stored = &logstate.Summary{
			BaseOffset: m.StartOffset, NextOffset: m.EndOffset + 1, Size: m.Size,
			MaxTimestamp: m.MaxTimestampMs, Epochs: m.LeaderEpochs,
		}
	}
	switch logstate.JudgeCopy(l.state().Summarize(segment), stored, flaw == nil) {
	case logstate.Release:
		return nil
	case logstate.Keep:
		return errkind.DataLoss.Errorf("%q is kept, because segment %s in the store holds other records: "+
			"if the store's are the right ones, stop the sidecar and move that file away", segment.LogPath, id)
	}
	if flaw == nil {
		flaw = fmt.Errorf("the manifest of segment %s has the wrong leader epochs", id)
	}
	// What is left in the bucket may be the only sound copy of the records.
	err := l.logs.slots.runLong(ctx, func(ctx context.Context) error {
		return l.logs.remote.verifySource(ctx, segment)
	})
	if err != nil {
		return fmt.Errorf("both copies of a segment are kept: %w, and %w", err, flaw)
	}
	l.logs.Log.Warn("a tiered segment is copied again", "partition", l.Partition.String(), "cause", flaw)
	if err := l.logs.remote.DeleteHosted(ctx, id); err != nil {
		return err
	}
	return l.copy(ctx, segment)
}
