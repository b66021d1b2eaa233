// Package kafkafile knows the names of the files in a Kafka partition directory,
// and the formats of the small ones. It does no I/O, and imports nothing of
// Tiercel's, so that localog can use it.
package kafkafile

import (
	"fmt"
	"regexp"
	"strconv"
)

// The files of which a partition directory has only one.
const (
	PartitionMetadata = "partition.metadata"
	LeaderEpochs      = "leader-epoch-checkpoint"
	// Tiered is Tiercel's own. It is empty, and marks a log whose oldest records may be only in the bucket.
	Tiered = "tiercel.tiered"
)

// The suffixes that follow the base offset in the names of a segment's files.
const (
	Log         = ".log"
	OffsetIndex = ".index"
	TimeIndex   = ".timeindex"
	TxnIndex    = ".txnindex"
	Snapshot    = ".snapshot"
)

// The suffixes that Kafka adds to those names while it replaces or removes a segment.
const (
	// Cleaned marks the output of a compaction that is still running.
	Cleaned = ".cleaned"
	// Swap marks finished output, which is about to replace the segments that it covers.
	Swap = ".swap"
	// Deleted marks a file that is no longer part of the log.
	Deleted = ".deleted"
)

const (
	offsetDigits = 20
	// MaxNameBytes is the longest name that a directory can have.
	MaxNameBytes = 255
)

// Name returns the name of a segment's file.
func Name(baseOffset int64, suffix string) string {
	return fmt.Sprintf("%0*d%s", offsetDigits, baseOffset, suffix)
}

// ParseName splits the name of any file that belongs to a segment.
func ParseName(name string) (baseOffset int64, suffix string, ok bool) {
	if len(name) <= offsetDigits || name[offsetDigits] != '.' {
		return 0, "", false
	}
	n, err := strconv.ParseUint(name[:offsetDigits], 10, 63)
	return int64(n), name[offsetDigits:], err == nil
}

// The kinds of partition directory that Kafka does not serve.
const (
	// DeleteDir is removed at start-up.
	DeleteDir = "delete"
	// StrayDir is left alone.
	StrayDir = "stray"
)

// SideDirName returns the name of a DeleteDir or a StrayDir. id makes it unique.
func SideDirName(topic string, partition int32, id [16]byte, kind string) string {
	suffix := fmt.Sprintf("-%d.%x-%s", partition, id, kind)
	return topic[:min(len(topic), MaxNameBytes-len(suffix))] + suffix
}

var dirPattern = regexp.MustCompile(`^(.+)-(\d+)(?:\.[0-9a-f]{32}-(delete|future|stray))?$`)

// ParseDirName splits the name of a partition directory. kind is "" for one that
// Kafka serves. The topic is not checked.
func ParseDirName(name string) (topic string, partition int32, kind string, ok bool) {
	match := dirPattern.FindStringSubmatch(name)
	if match == nil {
		return "", 0, "", false
	}
	number, err := strconv.ParseInt(match[2], 10, 32)
	return match[1], int32(number), match[3], err == nil
}
