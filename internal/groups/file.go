package groups

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/vfs"
)

// offsetsFile is a log of changes. It is read once, when it is opened. One goroutine at a time may use it.
//
// It is not a bbolt file because it is the only copy, and bbolt has no checksums on its pages: damage can silently
// undo its last transaction, or make its own check loop for hours.
type offsetsFile struct {
	disk vfs.FS
	path string
	// file is nil until the first rewrite, and again after a failure. A write that failed, or that a killed process
	// left unsynced, may or may not be on the disk, so nothing is appended to it.
	file   vfs.File
	header header
}

// readOffsetsFile passes each stored change to load. It writes nothing, so a sidecar starts on a full disk.
func readOffsetsFile(disk vfs.FS, path string, load func(change)) (*offsetsFile, error) {
	f := &offsetsFile{disk: disk, path: path}
	info, err := disk.Stat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return f, nil
	} else if err != nil {
		return nil, err
	}
	file, err := disk.Open(path, os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content := make([]byte, info.Size())
	_, err = io.ReadFull(io.NewSectionReader(file, 0, info.Size()), content)
	if err == nil {
		err = decodeFile(content, load)
	}
	if errors.Is(err, ErrDamaged) {
		err = fmt.Errorf("%w; put a copy in its place, or move it away to start every group without offsets", err)
	}
	return f, err
}

// canAppend reports whether the file is in a known state, and smaller than maxSize.
func (f *offsetsFile) canAppend(maxSize int64) bool { return f.file != nil && f.header.size < maxSize }

// append syncs the changes before the header that takes them into use. So a crash leaves all of them or none, and
// whatever fails a checksum is damage. The header lies in one sector, which a disk writes whole or not at all.
func (f *offsetsFile) append(changes []change) error {
	encoded := appendChanges(nil, changes)
	extended := f.header.extended(encoded)
	err := f.writeAndSync(encoded, f.header.size)
	if err == nil {
		err = f.writeAndSync(extended.encode(), 0)
	}
	if err != nil {
		return errors.Join(err, f.close())
	}
	f.header = extended
	return nil
}

func (f *offsetsFile) writeAndSync(content []byte, position int64) error {
	err := f.file.WriteAt([][]byte{content}, position)
	if err != nil {
		return err
	}
	return f.file.Sync()
}

// rewrite replaces the file with one that holds only these changes.
func (f *offsetsFile) rewrite(changes []change) error {
	err := f.close()
	if err != nil {
		return err
	}
	var content []byte
	content, f.header = encodeFile(changes)
	err = durable.WriteFileIn(f.disk, f.path, content)
	if err != nil {
		return err
	}
	file, err := f.disk.Open(f.path, os.O_RDWR)
	if err == nil {
		f.file = file
	}
	return err
}

func (f *offsetsFile) close() error {
	file := f.file
	if file == nil {
		return nil
	}
	f.file = nil
	return file.Close()
}
