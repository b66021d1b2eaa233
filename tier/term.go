package tier

import (
	"fmt"
	"slices"
	"sync"

	"github.com/tiercel/tiercel/localog"
)

// term is what a leader has done since it was last told to lead. It only saves calls: a new term finds out the same
// from the bucket.
type term struct {
	epoch int32

	// These belong to the pass.
	deletedBelow int64 // the start offset for which the bucket has been cleared
	caughtUp     bool  // this leader made the last copy, so no other has what follows

	mu sync.Mutex
	// The bucket has the local records below copiedUntil, if the last of them is still of copiedEpoch.
	copiedUntil int64
	copiedEpoch int32
}

// Lead makes this replica the leader, and starts a leader epoch at the end of the log. Call it again after each
// restart, with a higher epoch.
func (l *Log) Lead(epoch int32) error {
	epochs, t := l.local.Epochs(), l.currentTerm()
	if len(epochs) > 0 && epochs[len(epochs)-1].Epoch == epoch && (t == nil || t.epoch != epoch) {
		return fmt.Errorf("%w: epoch %d has been used, and each leadership needs a new one", localog.ErrInvalidArgument, epoch)
	}
	if err := l.local.StartEpoch(epoch); err != nil {
		return err
	}
	l.setTerm(&term{epoch: epoch})
	l.kick()
	return nil
}

// Resign stops this replica from copying and deleting remote segments. A copy that
// has begun is finished. [Log.Follow] resigns too.
func (l *Log) Resign() { l.setTerm(nil) }

func (l *Log) setTerm(t *term) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.term, l.followed = t, nil
}

func (l *Log) currentTerm() *term {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.term
}

func (t *term) setCopied(until int64, epoch int32) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.copiedUntil, t.copiedEpoch = until, epoch
}

// uncopied returns the committed segments that the bucket is not known to have.
func (t *term) uncopied(s snapshot) []segment {
	t.mu.Lock()
	defer t.mu.Unlock()
	if !s.has(t.copiedUntil-1, t.copiedEpoch) {
		return s.committed
	}
	return slices.DeleteFunc(slices.Clone(s.committed), func(c segment) bool { return c.until <= t.copiedUntil })
}
