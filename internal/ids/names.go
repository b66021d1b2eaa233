// Package ids holds Kafka's names for things: topics, ids, partitions,
// segments and leader epochs.
package ids

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"strconv"

	"github.com/google/uuid"

	"github.com/tiercel/tiercel/internal/errkind"
)

const maxTopicLength = 249

// CheckTopic refuses a name that Kafka would. A name that passes is safe in
// keys, paths and logs.
func CheckTopic(name string) error {
	legal := name != "" && name != "." && name != ".." && len(name) <= maxTopicLength
	for i := 0; legal && i < len(name); i++ {
		c := name[i]
		legal = c >= 'a' && c <= 'z' || c >= 'A' && c <= 'Z' || c >= '0' && c <= '9' || c == '.' || c == '_' || c == '-'
	}
	if !legal {
		return errkind.Invalid.Errorf(`topic %.260q: want 1 to %d of the characters a-z A-Z 0-9 . _ - and not "." or ".."`, name, maxTopicLength)
	}
	return nil
}

// ID is a topic id or a segment id. The zero ID means "not given".
type ID [16]byte

// NewID returns a random ID.
func NewID() ID {
	var id ID
	_, _ = rand.Read(id[:])
	return id.withoutLeadingDash()
}

// HashID returns an ID that depends only on seed.
func HashID(seed []byte) ID {
	sum := sha256.Sum256(seed)
	return ID(sum[:16]).withoutLeadingDash()
}

// withoutLeadingDash keeps the id's text from starting with a dash, which a command line would take for a flag.
func (id ID) withoutLeadingDash() ID {
	id[0] &= 0x7f
	return id
}

// ParseID reads Kafka's 22-character form, or the 36-character UUID form.
func ParseID(text string) (ID, error) {
	var id ID
	switch len(text) {
	case 22:
		if raw, err := base64.RawURLEncoding.DecodeString(text); err == nil && len(raw) == len(id) {
			id = ID(raw)
		}
	case 36:
		if parsed, err := uuid.Parse(text); err == nil {
			id = ID(parsed)
		}
	}
	if id.IsZero() {
		return id, errkind.Invalid.Errorf("%.64q is not an id: want 22 characters of URL-safe base64 or a 36-character UUID, not all zero", text)
	}
	return id, nil
}

// IsZero reports whether the ID was not given.
func (id ID) IsZero() bool { return id == ID{} }

func (id ID) String() string { return base64.RawURLEncoding.EncodeToString(id[:]) }

// MarshalText writes the 22-character form.
func (id ID) MarshalText() ([]byte, error) { return []byte(id.String()), nil }

// UnmarshalText is ParseID.
func (id *ID) UnmarshalText(text []byte) (err error) {
	*id, err = ParseID(string(text))
	return err
}

// Partition names a partition of one incarnation of a topic.
type Partition struct {
	Topic   string
	TopicID ID
	Number  int32
}

// ParsePartition checks a request's fields. An empty topicID stays zero.
func ParsePartition(topic, topicID string, number int32) (Partition, error) {
	p := Partition{Topic: topic, Number: number}
	if err := CheckTopic(topic); err != nil {
		return p, err
	}
	if number < 0 {
		return p, errkind.Invalid.Errorf("partition %d: want 0 or more", number)
	}
	if topicID != "" {
		if err := p.TopicID.UnmarshalText([]byte(topicID)); err != nil {
			return p, fmt.Errorf("topic_id: %w", err)
		}
	}
	return p, nil
}

// String is also the name of the partition's directory.
func (p Partition) String() string { return p.Topic + "-" + strconv.Itoa(int(p.Number)) }

// Name returns the partition without its topic id.
func (p Partition) Name() Partition { return Partition{Topic: p.Topic, Number: p.Number} }
