//go:build !linux

package vfs

import "os"

func (f osFile) WriteAt(buffers [][]byte, position int64) error {
	for _, b := range buffers {
		if _, err := f.File.WriteAt(b, position); err != nil {
			return err
		}
		position += int64(len(b))
	}
	return nil
}

func (osFile) StartWriteback(_, _ int64) {}

func lockFile(f *os.File, exclusive bool) error { return flock(f, exclusive) }
