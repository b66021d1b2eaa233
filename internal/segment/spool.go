package segment

import (
	"bytes"
	"errors"
	"io"
	"os"
)

const spoolMemoryBytes = 128 << 10

// Spool holds bytes until they are sent. A small amount stays in memory. More goes
// to a file that is unlinked at once, so that a crash leaves nothing behind.
type Spool struct {
	dir    string
	memory []byte
	file   *os.File
	size   int64
}

// NewSpool returns an empty spool that overflows into dir.
func NewSpool(dir string) *Spool { return &Spool{dir: dir} }

func (s *Spool) Write(p []byte) (int, error) {
	if s.file == nil && len(s.memory)+len(p) > spoolMemoryBytes {
		file, err := os.CreateTemp(s.dir, "spool-")
		if err != nil {
			return 0, err
		}
		_, err = file.Write(s.memory)
		s.file, s.memory = file, nil
		if err := errors.Join(err, os.Remove(file.Name())); err != nil {
			return 0, err
		}
	}
	s.size += int64(len(p))
	if s.file != nil {
		return s.file.Write(p)
	}
	s.memory = append(s.memory, p...)
	return len(p), nil
}

// Content returns what has been written.
func (s *Spool) Content() *io.SectionReader {
	if s.file != nil {
		return io.NewSectionReader(s.file, 0, s.size)
	}
	return InMemory(s.memory)
}

// Close frees the disk space. A nil Spool may be closed.
func (s *Spool) Close() {
	if s != nil && s.file != nil {
		_ = s.file.Close()
	}
}

// InMemory returns b as the content of an index or an object.
func InMemory(b []byte) *io.SectionReader {
	return io.NewSectionReader(bytes.NewReader(b), 0, int64(len(b)))
}
