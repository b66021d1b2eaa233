package localog

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/tiercel/tiercel/internal/kafkafile"
)

// maxTextBytes bounds the small text files that are read whole.
const maxTextBytes = 64 << 20

func formatTopicID(id [16]byte) []byte {
	return kafkafile.FormatTopicID(base64.RawURLEncoding.EncodeToString(id[:]))
}

func parseTopicID(content []byte) (id [16]byte, err error) {
	text, err := kafkafile.ParseTopicID(content)
	if text == "" {
		return id, err
	}
	raw, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || len(raw) != len(id) {
		return id, fmt.Errorf("topic id %.40q is not 22 characters of URL-safe base64", text)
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
