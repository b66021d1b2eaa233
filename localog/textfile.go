package localog

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"strconv"
	"strings"
)

// maxTextBytes bounds the small text files that are read whole.
const maxTextBytes = 64 << 20

// formatList writes Kafka's checkpoint format: a version, a count, and the lines.
func formatList(lines []string) []byte {
	text := fmt.Appendf(nil, "0\n%d\n", len(lines))
	for _, line := range lines {
		text = append(append(text, line...), '\n')
	}
	return text
}

func splitLines(text []byte) []string {
	return strings.FieldsFunc(strings.TrimPrefix(string(text), "\ufeff"), func(r rune) bool { return r == '\n' || r == '\r' })
}

// parseList reads what formatList writes. An empty file, which Kafka creates, is an empty list.
func parseList(text []byte) ([]string, error) {
	lines := splitLines(text)
	switch {
	case len(lines) == 0:
		return nil, nil
	case lines[0] != "0":
		return nil, fmt.Errorf("version %.20q is not 0", lines[0])
	case len(lines) < 2 || lines[1] != strconv.Itoa(len(lines)-2):
		return nil, errors.New("the count does not match the lines")
	}
	return lines[2:], nil
}

func formatTopicID(id [16]byte) []byte {
	return base64.RawURLEncoding.AppendEncode([]byte("version: 0\ntopic_id: "), id[:])
}

func parseTopicID(text []byte) (id [16]byte, err error) {
	words := strings.Fields(strings.Join(splitLines(text), " "))
	if len(words) == 0 {
		return id, nil
	}
	if len(words) != 4 || words[0] != "version:" || words[1] != "0" || words[2] != "topic_id:" {
		return id, errors.New(`expected the lines "version: 0" and "topic_id: <id>"`)
	}
	raw, err := base64.RawURLEncoding.DecodeString(words[3])
	if err != nil || len(raw) != len(id) {
		return id, fmt.Errorf("topic id %.40q is not 22 characters of URL-safe base64", words[3])
	}
	return [16]byte(raw), nil
}

func (e *env) readTopicID(dir string) (id [16]byte, err error) {
	path := filepath.Join(dir, metadataFile)
	text, err := e.pool.ReadFile(path, maxTextBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return id, nil
	} else if err != nil {
		return id, err
	}
	if id, err = parseTopicID(text); err != nil {
		return id, &CorruptError{Path: path, Reason: err.Error()}
	}
	return id, nil
}
