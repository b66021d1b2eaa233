// Package envelope wraps each of Tiercel's JSON formats with a version and a checksum of the content.
package envelope

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"hash/crc32"
	"io"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/store"
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// Format is one kind of document.
type Format struct {
	Name string
	// Version is written, and is the newest that is read.
	Version  int
	MaxBytes int64
}

type envelope struct {
	Version int             `json:"version"`
	CRC32C  uint32          `json:"crc32c"`
	Content json.RawMessage `json:"content"`
}

// Encode returns content as JSON inside its envelope.
func (f Format) Encode(content any) ([]byte, error) {
	body, err := json.Marshal(content)
	if err != nil {
		return nil, err
	}
	text := fmt.Appendf(nil, `{"version":%d,"crc32c":%d,"content":%s}`+"\n", f.Version, crc32.Checksum(body, castagnoli), body)
	if int64(len(text)) > f.MaxBytes {
		return nil, errkind.Exhausted.Errorf("the %s would have %d bytes, and the limit is %d", f.Name, len(text), f.MaxBytes)
	}
	return text, nil
}

// Decode verifies text and fills content from it. where names the text's origin in errors.
func (f Format) Decode(where string, text []byte, content any) error {
	if int64(len(text)) > f.MaxBytes {
		return errkind.DataLoss.Errorf("%s is damaged: a %s has at most %d bytes", where, f.Name, f.MaxBytes)
	}
	var e envelope
	err := json.Unmarshal(text, &e)
	if e.Version > f.Version {
		return errkind.Precondition.Errorf("%s has %s version %d, and this release reads up to version %d: upgrade Tiercel", where, f.Name, e.Version, f.Version)
	}
	if err != nil || e.Version < 1 {
		return errkind.DataLoss.Errorf("%s is damaged: it is not a %s", where, f.Name)
	}
	var body bytes.Buffer
	if json.Compact(&body, e.Content) != nil || crc32.Checksum(body.Bytes(), castagnoli) != e.CRC32C {
		return errkind.DataLoss.Errorf("%s is damaged: its checksum does not match", where)
	}
	if err := json.Unmarshal(e.Content, content); err != nil {
		return errkind.DataLoss.Errorf("%s is damaged: %w", where, err)
	}
	return nil
}

// Get reads and decodes the object at key.
func (f Format) Get(ctx context.Context, bucket store.Bucket, key string, content any) error {
	body, err := bucket.Get(ctx, store.GetRequest{Key: key})
	if err != nil {
		return err
	}
	defer body.Close()
	text, err := io.ReadAll(io.LimitReader(body, f.MaxBytes+1))
	if err != nil {
		return err
	}
	return f.Decode(key, text, content)
}

// Put writes content at key. It returns store.ErrExists if the key exists.
func (f Format) Put(ctx context.Context, bucket store.Bucket, key string, content any) error {
	text, err := f.Encode(content)
	if err != nil {
		return err
	}
	return bucket.Put(ctx, store.PutRequest{
		Key:      key,
		Body:     io.NewSectionReader(bytes.NewReader(text), 0, int64(len(text))),
		CRC32C:   crc32.Checksum(text, castagnoli),
		IfAbsent: true,
	})
}
