// Package downgrade finds what keeps software with 32-bit sizes from taking over
// a set of logs: large segments, and settings. It only reads; localog splits the segments.
package downgrade

import (
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog"
)

// Partitions returns dir if it is a partition directory, or else the partition directories in it.
func Partitions(dir string) (dirs []string, err error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	if holdsSegments(entries) {
		return []string{dir}, nil
	}
	for _, entry := range entries {
		path := filepath.Join(dir, entry.Name())
		index := entry.Name()[strings.LastIndexByte(entry.Name(), '-')+1:]
		if _, err := strconv.ParseUint(index, 10, 31); err != nil || entry.Type().IsRegular() {
			continue
		}
		inner, err := os.ReadDir(path)
		if err != nil {
			return nil, err
		}
		if holdsSegments(inner) {
			dirs = append(dirs, path)
		}
	}
	if len(dirs) == 0 {
		return nil, fmt.Errorf("%s holds no segments: give a partition directory, or one of log.dirs", dir)
	}
	return dirs, nil
}

func holdsSegments(entries []os.DirEntry) bool {
	return slices.ContainsFunc(entries, func(entry os.DirEntry) bool {
		_, suffix, _ := kafkafile.ParseName(entry.Name())
		return suffix == kafkafile.Log
	})
}

// kafkaSizes are the sizes that Kafka and Tiercel share, with the most that Kafka takes.
var kafkaSizes = map[string]int64{
	"log.segment.bytes": math.MaxInt32, "segment.bytes": math.MaxInt32,
	"fetch.max.bytes":          math.MaxInt32,
	"log.index.size.max.bytes": math.MaxInt32, "segment.index.bytes": math.MaxInt32,
	"log.index.interval.bytes": math.MaxInt32, "index.interval.bytes": math.MaxInt32,
	"message.max.bytes": math.MaxInt32, "max.message.bytes": math.MaxInt32,
	"log.retention.bytes": math.MaxInt64, "retention.bytes": math.MaxInt64,
	"log.local.retention.bytes": math.MaxInt64, "local.retention.bytes": math.MaxInt64,
}

// SettingBlockers returns the settings that Kafka would refuse: in the file as
// it is written, in the other sources, and among those altered at run time.
func SettingBlockers(sources config.Sources) (blockers []localog.Blocker, err error) {
	check := func(where, key, value string) {
		if reason := objection(key, strings.TrimSpace(value)); reason != "" {
			blockers = append(blockers, localog.Blocker{Path: where, Reason: reason})
		}
	}
	inFile := map[string]config.Property{}
	if sources.File != "" {
		properties, err := config.ReadProperties(sources.File)
		if err != nil {
			return nil, err
		}
		for _, p := range properties {
			inFile[p.Key] = p
		}
		for _, p := range properties {
			if inFile[p.Key] == p {
				check(fmt.Sprintf("%s:%d", sources.File, p.Line), p.Key, p.Value)
			}
		}
	}

	static, err := config.Load(sources)
	if err != nil {
		return blockers, err
	}
	live, err := config.OpenLive(static)
	if err != nil {
		return blockers, err
	}
	for _, e := range live.Describe("") {
		if size, _ := config.ParseSize(strings.TrimSpace(inFile[e.Name].Value)); e.Source == config.SourceBroker {
			check("altered settings", e.Name, e.Value)
		} else if strconv.FormatInt(size, 10) != e.Value {
			check("settings", e.Name, e.Value)
		}
	}
	for _, topic := range live.AlteredTopics() {
		for _, e := range live.Describe(topic) {
			if e.Source == config.SourceTopic {
				check("settings of topic "+topic, e.Name, e.Value)
			}
		}
	}
	return blockers, nil
}

// objection says why Kafka would refuse a value, or returns "".
func objection(key, value string) string {
	limit, shared := kafkaSizes[key]
	if !shared {
		return ""
	}
	size, sizeErr := config.ParseSize(value)
	_, plainErr := strconv.ParseInt(value, 10, 64)
	switch {
	case sizeErr == nil && size > limit:
		return fmt.Sprintf("%s=%s is above Kafka's limit of %d", key, value, limit)
	case plainErr != nil && sizeErr == nil:
		return fmt.Sprintf("%s=%s is not a plain number, which Kafka needs: write %d", key, value, size)
	case plainErr != nil:
		return fmt.Sprintf("%s=%s is not a number that Kafka reads", key, value)
	}
	return ""
}
