package kafkafile

import (
	"errors"
	"fmt"
	"strconv"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// lines returns the lines that are not blank, without the space around them.
func lines(content []byte) (found []string) {
	text, _, _ := transform.String(unicode.BOMOverride(transform.Nop), string(content))
	for line := range strings.FieldsFuncSeq(text, func(r rune) bool { return r == '\n' || r == '\r' }) {
		line = strings.TrimSpace(line)
		if line != "" {
			found = append(found, line)
		}
	}
	return found
}

// FormatList writes Kafka's checkpoint format: a version, a count, and the entries.
func FormatList(entries []string) []byte {
	text := fmt.Appendf(nil, "0\n%d\n", len(entries))
	for _, entry := range entries {
		text = append(append(text, entry...), '\n')
	}
	return text
}

// ParseList reads what FormatList writes. An empty file, which Kafka creates, is an empty list.
func ParseList(content []byte) ([]string, error) {
	switch found := lines(content); {
	case len(found) == 0:
		return nil, nil
	case found[0] != "0":
		return nil, fmt.Errorf("version %.20q is not 0", found[0])
	case len(found) < 2 || found[1] != strconv.Itoa(len(found)-2):
		return nil, errors.New("the count does not match the lines")
	default:
		return found[2:], nil
	}
}

// EpochStart is the first offset written in a leader epoch.
type EpochStart struct {
	Epoch  int32 `json:"epoch"`
	Offset int64 `json:"start_offset"`
}

// FormatEpochs returns the content of a LeaderEpochs file.
func FormatEpochs(epochs []EpochStart) []byte {
	entries := make([]string, len(epochs))
	for i, e := range epochs {
		entries[i] = fmt.Sprintf("%d %d", e.Epoch, e.Offset)
	}
	return FormatList(entries)
}

// ParseEpochs reads a LeaderEpochs file.
func ParseEpochs(content []byte) ([]EpochStart, error) {
	entries, err := ParseList(content)
	var epochs []EpochStart
	last := EpochStart{Epoch: -1}
	for _, entry := range entries {
		first, second, _ := strings.Cut(strings.Join(strings.Fields(entry), " "), " ")
		epoch, epochErr := strconv.ParseUint(first, 10, 31)
		offset, offsetErr := strconv.ParseUint(second, 10, 63)
		e := EpochStart{int32(epoch), int64(offset)}
		if epochErr != nil || offsetErr != nil || e.Epoch <= last.Epoch || e.Offset < last.Offset {
			return nil, fmt.Errorf("line %.60q is not an epoch and an offset, in ascending order", entry)
		}
		epochs, last = append(epochs, e), e
	}
	return epochs, err
}

// FormatTopicID returns the content of a PartitionMetadata file.
func FormatTopicID(id string) []byte { return []byte("version: 0\ntopic_id: " + id) }

// ParseTopicID returns the id in a PartitionMetadata file, unchecked, or "" for an empty file.
func ParseTopicID(content []byte) (string, error) {
	words := strings.Fields(strings.ReplaceAll(strings.Join(lines(content), " "), ":", " "))
	if len(words) == 0 {
		return "", nil
	}
	if len(words) != 4 || words[0] != "version" || words[1] != "0" || words[2] != "topic_id" {
		return "", errors.New(`want the lines "version: 0" and "topic_id: <id>"`)
	}
	return words[3], nil
}
