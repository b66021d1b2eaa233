package config

import (
	"maps"
	"slices"
	"strings"
)

// fixedSetting is a topic setting of Kafka's for which Tiercel has only one behaviour.
type fixedSetting struct {
	kind  Kind
	value string
	// reason says why no other value is accepted.
	reason string
}

const (
	oneReplica    = "a hosted log has one replica"
	anyTimestamps = "Tiercel accepts records of any time"
)

var fixedSettings = map[string]fixedSetting{
	"cleanup.policy":                      {List, "delete", "Tiercel never compacts a hosted log"},
	"compression.type":                    {Text, "producer", "Tiercel keeps batches as they were produced"},
	"message.downconversion.enable":       {Boolean, "false", "Tiercel never converts batches"},
	"message.timestamp.type":              {Text, "CreateTime", "Tiercel keeps the producer's timestamps"},
	"message.timestamp.after.max.ms":      {Number, never, anyTimestamps},
	"message.timestamp.before.max.ms":     {Number, never, anyTimestamps},
	"message.timestamp.difference.max.ms": {Number, never, anyTimestamps},
	"min.insync.replicas":                 {Number, "1", oneReplica},
	"preallocate":                         {Boolean, "false", "Tiercel does not preallocate segments"},
	"remote.log.copy.disable":             {Boolean, "false", "remote.storage.enable=false is what stops copies"},
	"remote.log.delete.on.disable":        {Boolean, "false", "only retention and deletes remove tiered records"},
	"unclean.leader.election.enable":      {Boolean, "false", oneReplica + ", and adoption is never automatic"},
}

// idleSettings may have any value. In Kafka too they do nothing without compaction, replicas or
// recompression, or they only tune how files are removed.
var idleSettings = []string{
	"compression.gzip.level", "compression.lz4.level", "compression.zstd.level",
	"delete.retention.ms", "max.compaction.lag.ms", "min.cleanable.dirty.ratio", "min.compaction.lag.ms",
	"follower.replication.throttled.replicas", "leader.replication.throttled.replicas",
	"file.delete.delay.ms", "message.format.version",
}

// isFixed reports whether a key is a topic setting of Kafka's that is never stored.
func isFixed(key string) bool {
	_, fixed := fixedSettings[key]
	return fixed || slices.Contains(idleSettings, key)
}

// checkFixed refuses a value that Tiercel would have to ignore.
func checkFixed(key, value string) error {
	if f, fixed := fixedSettings[key]; fixed && !strings.EqualFold(strings.TrimSpace(value), f.value) {
		return invalidf("%s=%.200q is not supported, since %s: the only value is %s", key, value, f.reason, f.value)
	}
	return nil
}

// FixedEntries describes the topic settings of Kafka's that can have only one value.
func FixedEntries() (entries []Entry) {
	for _, key := range slices.Sorted(maps.Keys(fixedSettings)) {
		f := fixedSettings[key]
		entries = append(entries, Entry{Name: key, Value: f.value, Kind: f.kind, Source: SourceDefault})
	}
	return entries
}
