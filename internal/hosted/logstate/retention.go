package logstate

import (
	"iter"
	"strconv"
	"time"

	"github.com/tiercel/tiercel/localog"
)

// Retention is a limit on age and one on size; -1 is unlimited.
type Retention struct {
	Ms    int64 `json:"ms"`
	Bytes int64 `json:"bytes"`
}

func (r Retention) tooOld(timestampMs int64, now time.Time) bool {
	return r.Ms >= 0 && now.UnixMilli()-timestampMs > r.Ms
}

// ShorterThan returns the settings by which r would delete what before kept, with
// the values that they had before.
func (r Retention) ShorterThan(before Retention) map[string]string {
	keys := map[string]string{}
	compare := func(key string, now, before int64) {
		if now >= 0 && (before < 0 || now < before) {
			keys[key] = strconv.FormatInt(before, 10)
		}
	}
	compare("retention.ms", r.Ms, before.Ms)
	compare("retention.bytes", r.Bytes, before.Bytes)
	return keys
}

// Extent is a segment in whichever tier, as total retention sees it.
type Extent struct {
	NextOffset, Size int64
	// TimestampMs is that of its newest record, or failing that when it was written.
	TimestampMs int64
	Active      bool
}

// Expire applies r as total retention. It returns the offset before which records
// go, and whether the active segment has expired and must be sealed.
//
// extents yields every segment once, oldest first, or an error if it cannot show
// the next one. Then nothing goes, since a start offset beyond a segment that was
// never seen would delete that one too. sizeAtMost is an upper bound on the log's
// size, which lets us skip the exact count.
func (r Retention) Expire(
	extents iter.Seq2[Extent, error], sizeAtMost int64, now time.Time,
) (start int64, roll bool, _ error) {
	excess, err := r.excess(extents, sizeAtMost)
	if err != nil {
		return 0, false, err
	}
	for e, err := range extents {
		if err != nil {
			return 0, false, err
		}
		expired := r.tooOld(e.TimestampMs, now)
		if e.Active || !expired && e.Size > excess {
			return start, e.Active && e.Size > 0 && expired, nil
		}
		start, excess = e.NextOffset, excess-e.Size
	}
	return start, false, nil
}

// excess is how many bytes the log is over its limit, or -1 if that is too little
// for its oldest segment to go.
func (r Retention) excess(extents iter.Seq2[Extent, error], sizeAtMost int64) (int64, error) {
	if r.Bytes < 0 {
		return -1, nil
	}
	var total int64
	for e, err := range extents {
		if err != nil || total == 0 && sizeAtMost-r.Bytes < e.Size {
			return -1, err
		}
		total += e.Size
	}
	return total - r.Bytes, nil
}

// Releasable applies r as local retention. It returns the oldest segments that
// are due to leave the disk, and that the state shows to be tiered.
func (r Retention) Releasable(state State, segments []localog.SegmentInfo, now time.Time) []localog.SegmentInfo {
	var rest int64
	for _, s := range segments {
		rest += s.Size
	}
	for i, s := range segments {
		// A record dated in the future must not keep its segment on the disk.
		written := s.LastWritten.UnixMilli()
		if s.MaxTimestamp >= 0 {
			written = min(written, s.MaxTimestamp)
		}
		rest -= s.Size
		due := r.tooOld(written, now) || r.Bytes >= 0 && rest >= r.Bytes
		if !due || !s.Synced || state.Lacks(s) {
			return segments[:i]
		}
	}
	return segments
}
