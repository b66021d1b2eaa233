package localog

import (
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"slices"
	"sort"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/batch"
)

// EpochStart is the first offset of a leader epoch.
type EpochStart struct {
	Epoch  int32
	Offset int64
}

// Epochs returns the leader epochs from the log start offset on, oldest first.
func (l *Log) Epochs() []EpochStart {
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.Clone(l.epochs)
}

// StartEpoch begins a leader epoch at the end of the log. [Log.Append] stamps
// batches with the latest epoch, or with 0 if there is none. An epoch below the
// latest is [ErrInvalidArgument].
func (l *Log) StartEpoch(epoch int32) error {
	return l.exclusively(func() error {
		if current := currentEpoch(l.epochs); epoch < current {
			return fmt.Errorf("%w: leader epoch %d is below the latest, %d", ErrInvalidArgument, epoch, current)
		}
		// Sync first, so that a crash cannot keep the new epoch and lose the records before it.
		if err := l.Sync(); err != nil {
			return err
		}
		epochs, _ := withEpoch(l.epochs, epoch, l.active().Next)
		return l.writeFailed(l.setEpochs(epochs))
	})
}

// EndOfEpoch answers as Kafka's OffsetForLeaderEpoch does: the greatest known
// epoch that is at most the given one, and the offset after its last record.
// Both are -1 for an epoch later than all. They are also -1 for an epoch earlier
// than all, while the log lacks the epochs of records that are kept elsewhere: see
// [Log.RestoreEpochs].
func (l *Log) EndOfEpoch(epoch int32) (found int32, endOffset int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	later := sort.Search(len(l.epochs), func(i int) bool { return l.epochs[i].Epoch > epoch })
	switch {
	case epoch < 0 || len(l.epochs) == 0 || epoch > currentEpoch(l.epochs):
		return -1, -1
	case later == len(l.epochs):
		return epoch, l.offsets().End
	case later == 0 && l.lacksEpochs():
		return -1, -1
	case later == 0:
		return epoch, l.epochs[0].Offset
	}
	return l.epochs[later-1].Epoch, l.epochs[later].Offset
}

// lacksEpochs reports whether the history begins after records that are not on this disk. The caller holds mu.
func (l *Log) lacksEpochs() bool {
	start := l.saved.StartOffset
	return start < l.segments[0].base && (len(l.epochs) == 0 || l.epochs[0].Offset > start)
}

// RestoreEpochs adds the epochs of records that are kept elsewhere, to a log that lacks them because of
// [Log.RestartAt] or a lost leader-epoch-checkpoint. It takes only the entries that start before the first
// that the log knows. Epochs that do not ascend, or that are later than that one, are [ErrInvalidArgument].
func (l *Log) RestoreEpochs(earlier []EpochStart) error {
	return l.exclusively(func() error {
		o, known := l.Offsets(), l.epochs
		if err := checkAscending(earlier); err != nil || o.Start == o.LocalStart {
			return err
		}
		until := o.LocalStart
		if len(known) > 0 {
			until = min(until, known[0].Offset)
		}
		epochs := epochsBefore(epochsFrom(earlier, o.Start), until)
		if len(epochs) > 0 && len(known) > 0 && currentEpoch(epochs) == known[0].Epoch {
			known = known[1:]
		}
		epochs = slices.Concat(epochs, known)
		if err := checkAscending(epochs); err != nil {
			return err
		}
		return l.writeFailed(l.setEpochs(epochs))
	})
}

func checkAscending(epochs []EpochStart) error {
	before := EpochStart{-1, -1}
	for _, e := range epochs {
		if e.Epoch <= before.Epoch || e.Offset < max(before.Offset, 0) {
			return fmt.Errorf("%w: leader epoch %d at offset %d is negative or out of order",
				ErrInvalidArgument, e.Epoch, e.Offset)
		}
		before = e
	}
	return nil
}

// checkEpochOrder refuses a batch whose epoch is below that of a record before it. written has the epochs of the
// log's records. A batch with no epoch, as those of magic 0 and 1 are, may follow any.
func checkEpochOrder(written []EpochStart, headers []batch.Header) error {
	latest := currentEpoch(written)
	for i := range headers {
		h := &headers[i]
		if h.LeaderEpoch >= 0 && h.LeaderEpoch < latest {
			return fmt.Errorf("%w: the batch at offset %d has leader epoch %d, and follows records of epoch %d",
				ErrInvalidArgument, h.BaseOffset, h.LeaderEpoch, latest)
		}
		latest = max(latest, h.LeaderEpoch)
	}
	return nil
}

func currentEpoch(epochs []EpochStart) int32 {
	if len(epochs) == 0 {
		return 0
	}
	return epochs[len(epochs)-1].Epoch
}

// withEpoch returns the history after a batch with this epoch and base offset. It drops entries that contradict it.
func withEpoch(epochs []EpochStart, epoch int32, offset int64) (_ []EpochStart, changed bool) {
	n := len(epochs)
	if epoch < 0 || n > 0 && epochs[n-1].Epoch == epoch && epochs[n-1].Offset <= offset {
		return epochs, false
	}
	for n > 0 && (epochs[n-1].Epoch > epoch || epochs[n-1].Offset >= offset) {
		n--
	}
	if n > 0 && epochs[n-1].Epoch == epoch {
		return epochs[:n:n], true
	}
	return append(epochs[:n:n], EpochStart{epoch, offset}), true
}

// epochsBefore drops the epochs that start at or after an offset.
func epochsBefore(epochs []EpochStart, offset int64) []EpochStart {
	return epochs[:sort.Search(len(epochs), func(i int) bool { return epochs[i].Offset >= offset })]
}

// epochsFrom returns a copy of the history as it looks from an offset on.
func epochsFrom(epochs []EpochStart, offset int64) []EpochStart {
	later := sort.Search(len(epochs), func(i int) bool { return epochs[i].Offset > offset })
	epochs = slices.Clone(epochs[max(later-1, 0):])
	if later > 0 {
		epochs[0].Offset = offset
	}
	return epochs
}

// noteEpochs stores any new epoch before its first batch is written. The caller holds appendMu.
func (l *Log) noteEpochs(known []EpochStart, headers []batch.Header) error {
	after := func(epochs []EpochStart) (_ []EpochStart, changed bool) {
		for i := range headers {
			var now bool
			epochs, now = withEpoch(epochs, headers[i].LeaderEpoch, headers[i].BaseOffset)
			changed = changed || now
		}
		return epochs, changed
	}
	if _, changed := after(known); !changed {
		return nil
	}
	return l.maintaining(func() error {
		epochs, _ := after(l.epochs)
		return l.writeFailed(l.setEpochs(epochs))
	})
}

// setEpochs durably replaces the history. The caller holds maintainMu.
func (l *Log) setEpochs(epochs []EpochStart) error {
	if slices.Equal(epochs, l.epochs) {
		return nil
	}
	if err := l.pool.ReplaceFile(filepath.Join(l.dir, epochsFile), formatEpochs(epochs)); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.epochs = epochs
	return nil
}

func formatEpochs(epochs []EpochStart) []byte {
	entries := make([]kafkafile.EpochStart, len(epochs))
	for i, e := range epochs {
		entries[i] = kafkafile.EpochStart(e)
	}
	return kafkafile.FormatEpochs(entries)
}

func parseEpochs(text []byte) ([]EpochStart, error) {
	entries, err := kafkafile.ParseEpochs(text)
	var epochs []EpochStart
	for _, e := range entries {
		epochs = append(epochs, EpochStart(e))
	}
	return epochs, err
}

// loadEpochs reads the history and makes it agree with the log.
func (r *recovery) loadEpochs() error {
	path := filepath.Join(r.dir, epochsFile)
	text, err := r.pool.ReadFile(path, maxTextBytes)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if r.epochs, err = parseEpochs(text); err != nil {
		r.logger.Warn("rebuilding leader epochs", "file", path, "cause", err)
	}
	epochs := r.epochs
	if len(epochs) == 0 {
		if epochs, err = r.findEpochs(); err != nil {
			return err
		}
	}
	// Kafka writes its epoch file after the batches, so the file may lack the newest epochs.
	for _, e := range r.seenEpochs {
		if len(epochs) == 0 || e.Epoch > currentEpoch(epochs) {
			epochs, _ = withEpoch(epochs, e.Epoch, e.Offset)
		}
	}
	end := r.active().Next
	epochs = epochsFrom(epochsBefore(epochs, end+1), min(r.saved.StartOffset, end))
	if err := r.setEpochs(epochs); !isFull(err) || len(epochsBefore(r.epochs, end+1)) < len(r.epochs) {
		return err
	}
	r.epochs = epochs // The disk is full, but the next open derives the same history from the old file.
	return nil
}

// findEpochs reads the history from the batch headers.
func (l *Log) findEpochs() (epochs []EpochStart, err error) {
	for _, s := range l.segments {
		c := s.cursor()
		if s.Size == 0 {
			continue
		}
		if err := c.moveTo(s.LastPosition); err != nil {
			return nil, err
		}
		last := c.header.LeaderEpoch
		if err := c.rewind(); err != nil {
			return nil, err
		}
		err := c.stepWhile(func() bool {
			epochs, _ = withEpoch(epochs, c.header.LeaderEpoch, c.header.BaseOffset)
			return c.header.LeaderEpoch != last
		})
		if err != nil {
			return nil, err
		}
		s.file.CloseIfIdle()
	}
	return epochs, nil
}
