package localog

import (
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"io/fs"
	"path/filepath"

	"github.com/tiercel/tiercel/internal/vfs"
)

// The checkpoint file has three blocks, which are overwritten in place so that writing works on a full disk.
// Checkpoints alternate between the first two. The third holds the sync mark.
const (
	blockBytes        = 4096
	markBlock         = 2
	checkpointBytes   = 3 * blockBytes
	checkpointMagic   = "TIERCCKP"
	checkpointVersion = 1
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// checkpoint is a log's durable state. Its fields, in order, are the stored format.
type checkpoint struct {
	Sequence      int64 // of two valid blocks, the one with the greater sequence is current
	Generation    int64 // raised by each truncation and restart
	Restarting    bool  // every segment is to be replaced by an empty one at Base
	Contiguous    bool  // up to Base, each segment starts where the one before ends
	StartOffset   int64
	HighWatermark int64
	// The recovery point: up to here, segments and their indexes are synced.
	Base int64
	Tip  tip
}

// syncMark says how far the log has been synced. It is written after each sync and is not itself synced, so a crash may
// leave an older mark, which is still true. Past the recovery point, recovery uses it to tell damage in synced data
// from a torn tail.
type syncMark struct {
	Generation int64
	Offset     int64  // every record below it was synced
	LastCRC    uint32 // of the batch that ends there
}

func encodeBlock(value any) []byte {
	b := binary.BigEndian.AppendUint32([]byte(checkpointMagic), checkpointVersion)
	b, _ = binary.Append(b, binary.BigEndian, value) // fails only for types without a fixed size
	return binary.BigEndian.AppendUint32(b, crc32.Checksum(b, castagnoli))
}

func blockVersion(block []byte) uint32 {
	if string(block[:len(checkpointMagic)]) != checkpointMagic {
		return 0
	}
	return binary.BigEndian.Uint32(block[len(checkpointMagic):])
}

func decodeBlock(block []byte, value any) (ok bool) {
	const start = len(checkpointMagic) + 4
	end := start + binary.Size(value)
	if blockVersion(block) != checkpointVersion || binary.BigEndian.Uint32(block[end:]) != crc32.Checksum(block[:end], castagnoli) {
		return false
	}
	_, err := binary.Decode(block[start:end], binary.BigEndian, value)
	return err == nil
}

// parseCheckpoint also returns the furthest point that is known to have been synced.
func parseCheckpoint(content []byte) (newest checkpoint, synced syncMark, err error) {
	if len(content) != checkpointBytes {
		return newest, synced, fmt.Errorf("it has %d bytes, not %d", len(content), checkpointBytes)
	}
	found := false
	for _, block := range [][]byte{content, content[blockBytes:]} {
		var c checkpoint
		if version := blockVersion(block); version > checkpointVersion {
			return newest, synced, fmt.Errorf("format version %d is newer than this release's %d", version, checkpointVersion)
		}
		if decodeBlock(block, &c) && c.plausible() && (!found || c.Sequence > newest.Sequence) {
			newest, found = c, true
		}
	}
	if !found {
		return newest, synced, errors.New("neither copy of the checkpoint is sound")
	}
	synced = syncMark{newest.Generation, newest.Tip.Next, newest.Tip.LastCRC}
	var mark syncMark
	if decodeBlock(content[markBlock*blockBytes:], &mark) && mark.Generation == newest.Generation && mark.Offset > synced.Offset {
		synced = mark
	}
	return newest, synced, nil
}

func (c checkpoint) plausible() bool {
	return min(c.Sequence, c.StartOffset, c.Base, c.Tip.Size, c.Tip.LastPosition, c.Tip.Offsets.Count, c.Tip.Times.Count) >= 0 &&
		c.Tip.Next >= c.Base
}

// readCheckpoint returns nil if the directory has none.
func (e *env) readCheckpoint(dir string) (c *checkpoint, synced syncMark, err error) {
	path := filepath.Join(dir, checkpointFile)
	content, err := e.pool.ReadFile(path, maxTextBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, synced, nil
	} else if err != nil {
		return nil, synced, err
	}
	newest, synced, err := parseCheckpoint(content)
	if err != nil {
		return nil, synced, &CorruptError{Path: path, Reason: err.Error()}
	}
	return &newest, synced, nil
}

func (e *env) createCheckpoint(dir string, c checkpoint, synced syncMark) error {
	content := make([]byte, checkpointBytes)
	copy(content, encodeBlock(c))
	copy(content[blockBytes:], encodeBlock(c))
	copy(content[markBlock*blockBytes:], encodeBlock(synced))
	return e.pool.ReplaceFile(filepath.Join(dir, checkpointFile), content)
}

// save makes c the durable checkpoint. The caller holds maintainMu.
func (l *Log) save(c checkpoint) error {
	c.Sequence = l.saved.Sequence
	if c == l.saved {
		return nil
	}
	// If one block is damaged, an older recovery point is harmless, but an older start offset, generation or restart
	// flag is not. A change to those is written to both blocks.
	copies := 1
	if c.StartOffset != l.saved.StartOffset || c.Generation != l.saved.Generation || c.Restarting != l.saved.Restarting {
		copies = 2
	}
	for range copies {
		c.Sequence++
		if err := l.checkpointFile.WriteAt(c.Sequence%2*blockBytes, encodeBlock(c)); err != nil {
			return err
		}
		if err := l.checkpointFile.Sync(); err != nil {
			return err
		}
		l.mu.Lock()
		l.saved = c
		l.mu.Unlock()
	}
	return nil
}

func (l *Log) writeSyncMark(mark syncMark) {
	// A failure is ignored: recovery then uses an older mark, which is still true.
	_ = l.checkpointFile.Use(func(f vfs.File) error {
		return f.WriteAt([][]byte{encodeBlock(mark)}, markBlock*blockBytes)
	})
}
