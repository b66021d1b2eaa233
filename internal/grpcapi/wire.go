package grpcapi

import (
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/tiercel/tiercel/internal/errkind"
)

const (
	// maxElements bounds the entries of all of a request's lists and maps. The
	// largest real request has the 100,000 leader epochs that a segment may hold.
	maxElements = 200_000
	// An entry can take two bytes to send. Once decoded it takes up to this much.
	listEntryBytes = 256
	mapEntryBytes  = 96
)

// field is one field of an encoded protobuf message. Its slices point into the message.
type field struct {
	number protowire.Number
	kind   protowire.Type
	// value is the content of a length-delimited field, and otherwise the encoded value.
	value []byte
}

func (f field) isBytes(number protowire.Number) bool {
	return f.number == number && f.kind == protowire.BytesType
}

// cutField splits the first field from an encoded message.
func cutField(wire []byte) (f field, rest []byte, err error) {
	var n int
	f.number, f.kind, n = protowire.ConsumeTag(wire)
	if n < 0 {
		return f, nil, malformed(protowire.ParseError(n))
	}
	wire = wire[n:]
	if f.kind == protowire.BytesType {
		f.value, n = protowire.ConsumeBytes(wire)
	} else {
		n = protowire.ConsumeFieldValue(f.number, f.kind, wire)
		f.value = wire[:max(n, 0)]
	}
	if n < 0 {
		return f, nil, malformed(protowire.ParseError(n))
	}
	return f, wire[n:], nil
}

func malformed(cause error) error {
	return errkind.Invalid.Errorf("the request is not a valid protobuf message: %v", cause)
}

// decodedSize estimates the memory that a message takes once decoded, without
// decoding it. It refuses a message with too many elements.
func decodedSize(wire []byte, message protoreflect.MessageDescriptor) (int64, error) {
	var c elementCount
	err := c.add(wire, message)
	return int64(len(wire)) + c.bytes, err
}

type elementCount struct{ elements, bytes int64 }

func (c *elementCount) add(wire []byte, message protoreflect.MessageDescriptor) error {
	for len(wire) > 0 {
		f, rest, err := cutField(wire)
		if err != nil {
			return err
		}
		wire = rest
		declared := message.Fields().ByNumber(f.number)
		switch {
		case declared == nil || !declared.IsList() && declared.Message() == nil:
			continue
		case declared.IsMap():
			c.elements, c.bytes = c.elements+1, c.bytes+mapEntryBytes
		case declared.IsPacked():
			c.elements, c.bytes = c.elements+int64(len(f.value)), c.bytes+8*int64(len(f.value))
		case declared.IsList():
			c.elements, c.bytes = c.elements+1, c.bytes+listEntryBytes
		default:
			c.elements++ // A single message that is sent again is merged into the first.
		}
		if c.elements > maxElements {
			return errkind.Invalid.Errorf("%s has too many entries: the limit for a whole request is %d",
				declared.Name(), maxElements)
		}
		if nested := declared.Message(); nested != nil && f.kind == protowire.BytesType {
			if err := c.add(f.value, nested); err != nil {
				return err
			}
		}
	}
	return nil
}
