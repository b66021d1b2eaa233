package keyring

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"github.com/gofrs/flock"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/ids"
)

// Version is the version of the keyring file.
const Version = 1

const (
	keyBytes     = 32
	maxFileBytes = 4 << 20
)

type file struct {
	Version int         `json:"version"`
	Active  string      `json:"active"`
	Keys    []masterKey `json:"keys"`
}

type masterKey struct {
	ID      string    `json:"id"`
	Created time.Time `json:"created"`
	Key     []byte    `json:"key"`
}

// Init writes a keyring with one key. It never replaces a file.
func Init(path string) error {
	return change(path, func(path string) (*file, error) {
		if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
			return nil, errors.Join(fmt.Errorf("%q exists, and replacing a keyring would lose its segments: rotate it instead", path), err)
		}
		return &file{Version: Version}, nil
	})
}

// Rotate adds a key for new segments, and keeps the old ones for reading.
func Rotate(path string) error { return change(path, read) }

// change adds a key to the keyring that start returns. It holds a lock, so that concurrent rotations cannot lose a key.
func change(path string, start func(path string) (*file, error)) error {
	if target, err := filepath.EvalSymlinks(path); err == nil {
		path = target
	}
	lock := flock.New(filepath.Dir(path), flock.SetFlag(os.O_RDONLY))
	if err := lock.Lock(); err != nil {
		return fmt.Errorf("keyring %q: %w", path, err)
	}
	defer lock.Close()
	f, err := start(path)
	if err != nil {
		return err
	}
	key := masterKey{ID: ids.NewID().String(), Created: time.Now().UTC().Truncate(time.Second), Key: newKey()}
	f.Keys, f.Active = append(f.Keys, key), key.ID
	text, err := json.MarshalIndent(f, "", "  ")
	if err != nil {
		return err
	}
	return durable.WriteFile(path, append(text, '\n'))
}

func newKey() []byte {
	key := make([]byte, keyBytes)
	_, _ = rand.Read(key)
	return key
}

func read(path string) (*file, error) {
	in, err := os.Open(path)
	if err != nil {
		return nil, fmt.Errorf("keyring: %w; `tiercel keyring init` makes one", err)
	}
	defer in.Close()
	text, err := io.ReadAll(io.LimitReader(in, maxFileBytes))
	if err != nil {
		return nil, fmt.Errorf("keyring: %w", err)
	}
	f, err := parse(text)
	if err != nil {
		return nil, fmt.Errorf("keyring %q: %w", path, err)
	}
	return f, nil
}

// parse quotes nothing of the text in its errors, since it holds keys.
func parse(text []byte) (*file, error) {
	var f file
	text, _, _ = transform.Bytes(unicode.BOMOverride(transform.Nop), text) // What does not decode is not JSON either.
	err := json.Unmarshal(text, &f)
	if f.Version > Version {
		return nil, fmt.Errorf("it has version %d, and this release reads up to %d", f.Version, Version)
	}
	if err != nil || f.Version < 1 {
		return nil, fmt.Errorf("not a keyring: want at most %d bytes of JSON, as `tiercel keyring init` writes it", maxFileBytes)
	}
	for i, key := range f.Keys {
		if len(key.Key) != keyBytes {
			return nil, fmt.Errorf("key number %d has %d bytes, want %d", i+1, len(key.Key), keyBytes)
		}
	}
	if f.key(f.Active) == nil {
		return nil, errors.New("its active key is not among its keys")
	}
	return &f, nil
}

func (f *file) key(id string) []byte {
	for _, key := range f.Keys {
		if key.ID == id {
			return key.Key
		}
	}
	return nil
}
