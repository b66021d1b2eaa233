package localog

import (
	"crypto/rand"
	"encoding/base64"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"

	"github.com/tiercel/tiercel/internal/kafkafile"
)

// TopicID tells apart topics that have had the same name. All replicas of all
// partitions of a topic share one, and a topic that is created again gets a new
// one. Without it, a sidecar cannot tell the old topic's segments from the new one's.
type TopicID [16]byte

// NewTopicID returns a random id.
func NewTopicID() (id TopicID) {
	_, _ = rand.Read(id[:])
	id[0] &= 0x7f // Its text must not start with a dash, which a command line would take for a flag.
	return id
}

// ParseTopicID reads what [TopicID.String] returns.
func ParseTopicID(text string) (TopicID, error) {
	raw, err := base64.RawURLEncoding.DecodeString(text)
	if err != nil || len(raw) != len(TopicID{}) {
		return TopicID{}, fmt.Errorf("%w: topic id %.40q is not 22 characters of URL-safe base64", ErrInvalidArgument, text)
	}
	return TopicID(raw), nil
}

// String returns the id as Kafka prints it, and as gRPC's topic_id takes it.
func (id TopicID) String() string { return base64.RawURLEncoding.EncodeToString(id[:]) }

func formatTopicID(id [16]byte) []byte {
	return kafkafile.FormatTopicID(TopicID(id).String())
}

func parseTopicID(content []byte) (id [16]byte, err error) {
	text, err := kafkafile.ParseTopicID(content)
	if text == "" {
		return id, err
	}
	return ParseTopicID(text)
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

func (e *env) assignTopicID(dir string, id TopicID) error {
	stored, err := e.readTopicID(dir)
	switch {
	case err != nil || stored == id:
		return err
	case stored != TopicID{}:
		return fmt.Errorf("%w: %s has topic id %s, not %s", ErrExists, dir, TopicID(stored), id)
	}
	return e.pool.ReplaceFile(filepath.Join(dir, metadataFile), formatTopicID(id))
}
