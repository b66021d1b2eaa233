package localog

import (
	"fmt"
	"math"
)

// Limits on the size of a segment.
const (
	MinSegmentBytes int64 = 14
	MaxSegmentBytes int64 = 1 << 40
	// MaxKafkaSegmentBytes is the largest segment that Kafka can open.
	MaxKafkaSegmentBytes int64 = math.MaxInt32
)

// Config holds a log's settings, which have the meaning of the Kafka topic
// settings of the same names. Start from [DefaultConfig].
type Config struct {
	SegmentBytes    int64
	SegmentMs       int64
	SegmentJitterMs int64
	// SegmentIndexBytes is allowed once for each GiB of SegmentBytes, if SegmentBytes exceeds MaxKafkaSegmentBytes.
	SegmentIndexBytes  int64
	IndexIntervalBytes int64
	MaxMessageBytes    int64
	FlushMessages      int64
	FlushMs            int64
	// Replicated makes the high watermark move only by [Log.AdvanceHighWatermark].
	// Otherwise it is the end of the log, though the stored one stays as it was
	// until the first append.
	Replicated bool
}

// DefaultConfig returns Kafka's defaults.
func DefaultConfig() Config {
	return Config{
		SegmentBytes:       1 << 30,
		SegmentMs:          7 * 24 * 60 * 60 * 1000,
		SegmentIndexBytes:  10 << 20,
		IndexIntervalBytes: 4096,
		MaxMessageBytes:    1048588,
		FlushMessages:      math.MaxInt64,
		FlushMs:            math.MaxInt64,
	}
}

// Validate returns an [ErrInvalidArgument] that names the first setting out of range.
func (c Config) Validate() error {
	for _, s := range []struct {
		key             string
		value, min, max int64
	}{
		{"segment.bytes", c.SegmentBytes, MinSegmentBytes, MaxSegmentBytes},
		{"segment.ms", c.SegmentMs, 1, math.MaxInt64},
		{"segment.jitter.ms", c.SegmentJitterMs, 0, math.MaxInt64},
		{"segment.index.bytes", c.SegmentIndexBytes, 4, math.MaxInt32},
		{"index.interval.bytes", c.IndexIntervalBytes, 0, math.MaxInt32},
		{"max.message.bytes", c.MaxMessageBytes, 0, math.MaxInt32},
		{"flush.messages", c.FlushMessages, 1, math.MaxInt64},
		{"flush.ms", c.FlushMs, 0, math.MaxInt64},
	} {
		if s.value < s.min || s.value > s.max {
			return fmt.Errorf("%w: %s is %d, and must be from %d to %d", ErrInvalidArgument, s.key, s.value, s.min, s.max)
		}
	}
	return nil
}

// Config returns the settings in force.
func (l *Log) Config() Config {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.config
}

// SetConfig changes the settings from the next append on. It rewrites nothing, and is not stored.
func (l *Log) SetConfig(c Config) error {
	if err := c.Validate(); err != nil {
		return err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	before, wasReplicated := l.countCommitted(), l.config.Replicated
	l.highWatermark = l.knownHighWatermark()
	if c.FlushMs != l.config.FlushMs {
		l.cancelFlush()
	}
	l.config = c
	if wasReplicated && !c.Replicated {
		l.highWatermark = l.offsets().End
	}
	l.scheduleFlush()
	l.notify()
	if l.countCommitted() > before {
		l.announceSegments()
	}
	return nil
}
