package repair

import (
	"bufio"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
)

var (
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
	errEnough  = errors.New("the rest is not needed")
)

// logFile is a restored segment: the whole batches of one run.
type logFile struct {
	id ids.SegmentID
	// base is the offset in its name, and next follows its last batch.
	base, next int64
	// start and end are its positions in the stored segment.
	start, end   int64
	keptBytes    int64
	maxTimestamp int64
	maxEpoch     int32
	hasProducers bool
	// ended has the producers that have a commit or abort marker in the file. open has, by producer, the first offset
	// of each transaction that is still open at the file's end.
	ended map[int64]bool
	open  map[int64]int64
	// names are those of its files, indexes too.
	names []string
}

func (f *logFile) size() int64 { return f.end - f.start }

// restoreRun writes one run's log file and indexes. It returns nil if compaction has removed all of the run's batches.
func (s *Store) restoreRun(ctx context.Context, work *workspace, r run, first bool, done *meter) (*logFile, error) {
	m, err := segment.ReadManifest(ctx, s.bucket, r.id)
	if err != nil {
		return nil, err
	}
	if m.Empty {
		return nil, nil
	}
	stored, err := s.reader(m)
	if err != nil {
		return nil, err
	}
	f, err := cut(ctx, stored, r)
	if err != nil {
		return nil, err
	}
	done.add(m.Size - f.size())
	if f.size() == 0 {
		return nil, nil
	}
	if f.base < r.from && !first {
		return nil, disagreement(r.id, r.from)
	}
	if err := f.write(ctx, work, stored, done); err != nil {
		return nil, err
	}
	return f, f.writeIndexes(ctx, work, stored, r.until > m.EndOffset)
}

// cut finds the batches that hold a run's offsets.
func cut(ctx context.Context, stored *segment.Reader, r run) (_ *logFile, err error) {
	f := &logFile{id: r.id, base: r.from, end: stored.Size, maxTimestamp: -1}
	var h batch.Header
	if r.from > stored.StartOffset {
		if f.start, h, err = findBatch(ctx, stored, r.from); err != nil {
			return nil, err
		} else if h.Size > 0 {
			f.base = min(r.from, h.BaseOffset)
		}
	}
	if r.until <= stored.EndOffset {
		f.end, h, err = findBatch(ctx, stored, r.until)
		if h.BaseOffset < r.until {
			f.end += h.Size
		}
	}
	return f, err
}

// findBatch returns the first batch that reaches an offset, or else the log's
// size and a zero header.
func findBatch(ctx context.Context, stored *segment.Reader, offset int64) (position int64, found batch.Header, err error) {
	start, err := stored.Seek(ctx, segment.Offset(offset))
	if err != nil {
		return 0, found, err
	}
	position = stored.Size
	scanner := stored.ScanBatches(start, func(at int64, h batch.Header) error {
		switch {
		case found.Size > 0:
			return errEnough
		case h.LastOffset() < offset:
			return nil
		}
		position, found = at, h
		// A foreign batch's offsets have no checksum, so the next batch must confirm them.
		if stored.Foreign != nil {
			return nil
		}
		return errEnough
	})
	err = readRange(ctx, stored, start, stored.Size, func(data []byte) error {
		_, err := scanner.Write(data)
		return err
	})
	return position, found, err
}

// readRange calls each with the stored log's bytes from start up to end, a chunk at a time. each may return errEnough
// to stop early.
func readRange(ctx context.Context, stored *segment.Reader, start, end int64, each func([]byte) error) error {
	if start >= end {
		return nil
	}
	at := start - start%stored.ChunkBytes
	err := stored.CopyLog(ctx, segment.WriterFunc(func(chunk []byte) error {
		err := each(chunk[max(start-at, 0):min(end-at, int64(len(chunk)))])
		at += int64(len(chunk))
		if err == nil && at >= end {
			return errEnough
		}
		return err
	}), start/stored.ChunkBytes)
	if errors.Is(err, errEnough) {
		return nil
	}
	return err
}

func (f *logFile) onBatch(_ int64, h batch.Header) error {
	f.next, f.maxTimestamp, f.maxEpoch = h.LastOffset()+1, max(f.maxTimestamp, h.MaxTimestamp), max(f.maxEpoch, h.LeaderEpoch)
	f.hasProducers = f.hasProducers || h.ProducerID >= 0
	if !h.IsTransactional() {
		return nil
	}
	if f.open == nil {
		f.open, f.ended = map[int64]int64{}, map[int64]bool{}
	}
	if _, begun := f.open[h.ProducerID]; h.IsControl() {
		delete(f.open, h.ProducerID)
		f.ended[h.ProducerID] = true
	} else if !begun {
		f.open[h.ProducerID] = h.BaseOffset
	}
	return nil
}

// write downloads the log file. It records each chunk's checksum in a second file, so that an interrupted restore can
// tell which chunks to keep. Neither file needs a sync for that, since both are checked.
func (f *logFile) write(ctx context.Context, work *workspace, stored *segment.Reader, done *meter) (err error) {
	f.names = []string{kafkafile.Name(f.base, kafkafile.Log)}
	log, err := os.OpenFile(work.path(f.names[0]), os.O_RDWR|os.O_CREATE|os.O_APPEND, fileMode)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, log.Close()) }()
	sums, err := os.OpenFile(work.sumsPath(stored.CopyID, f.start), os.O_RDWR|os.O_CREATE|os.O_APPEND, fileMode)
	if err != nil {
		return err
	}
	defer sums.Close()

	scanner := stored.ScanBatches(f.start, f.onBatch)
	take := func(data []byte) error {
		done.add(int64(len(data)))
		_, err := scanner.Write(data)
		return cmp.Or(ctx.Err(), err)
	}
	if err := f.resume(log, sums, stored.ChunkBytes, take); err != nil {
		return err
	}
	err = readRange(ctx, stored, f.start+f.keptBytes, f.end, func(data []byte) error {
		_, err := log.Write(data)
		if err == nil {
			_, err = sums.Write(binary.BigEndian.AppendUint32(nil, crc32.Checksum(data, castagnoli)))
		}
		if err != nil {
			return err
		}
		return take(data)
	})
	if err != nil {
		return err
	}
	if err := scanner.Close(); err != nil {
		return err
	}
	return log.Sync()
}

// resume passes to take the leading chunks of log that match their checksums, and truncates both files after them.
func (f *logFile) resume(log, sums *os.File, chunkBytes int64, take func([]byte) error) error {
	buffer := segment.NewBuffer()
	defer buffer.Free()
	noted, chunks := bufio.NewReader(sums), int64(0)
	for ; f.keptBytes < f.size(); chunks++ {
		at := f.start + f.keptBytes
		data := buffer[:min(chunkBytes-at%chunkBytes, f.end-at)]
		var sum uint32
		_, err := io.ReadFull(log, data)
		if err != nil || binary.Read(noted, binary.BigEndian, &sum) != nil || sum != crc32.Checksum(data, castagnoli) {
			break
		}
		if err := take(data); err != nil {
			return err
		}
		f.keptBytes += int64(len(data))
	}
	return errors.Join(log.Truncate(f.keptBytes), sums.Truncate(chunks*crc32.Size))
}
