package localog

import "sort"

// NextCommit returns a channel that is closed by the time another segment is
// committed, or the log stops working. It may be closed earlier. Take it before
// calling [Log.CommittedSegments], so that no change is missed.
func (l *Log) NextCommit() <-chan struct{} {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.committed == nil {
		l.committed = make(chan struct{})
	}
	next := l.committed
	if l.err != nil {
		l.signalCommit()
	}
	return next
}

// countCommitted counts the oldest segments that are synced and below the high watermark. The caller holds mu.
func (l *Log) countCommitted() int {
	highWatermark := l.offsets().HighWatermark
	return sort.Search(len(l.segments), func(i int) bool {
		return !l.segments[i].synced || l.segments[i].Next > highWatermark
	})
}

// announceSegments says that segments have become synced or committed. The caller holds mu.
func (l *Log) announceSegments() {
	l.signalCommit()
	if l.onSealed != nil {
		go l.onSealed(l)
	}
}

func (l *Log) signalCommit() {
	if l.committed != nil {
		close(l.committed)
		l.committed = nil
	}
}
