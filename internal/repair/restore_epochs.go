package repair

import (
	"cmp"
	"context"
	"errors"
	"io"
	"os"

	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog/batch"
)

// A batch's leader epoch is outside its CRC.
const epochStart, epochEnd = 12, 16

// resetEpochs gives every batch of a sound log file the leader epoch 0. A topic
// created anew counts its epochs from there, and Kafka's followers refuse a batch
// from an epoch later than their leader's.
func resetEpochs(ctx context.Context, path string) (err error) {
	log, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, log.Close()) }()
	buffer := segment.NewBuffer()
	defer buffer.Free()
	for at := int64(0); ctx.Err() == nil; {
		n, err := log.ReadAt(buffer[:], at)
		if err != nil && !errors.Is(err, io.EOF) {
			return err
		} else if n == 0 {
			return log.Sync()
		}
		next, changed, err := resetEpochsIn(buffer[:n])
		if err == nil && changed > 0 {
			_, err = log.WriteAt(buffer[:changed], at)
		}
		if err != nil {
			return err
		}
		at += next
	}
	return ctx.Err()
}

// resetEpochsIn returns where the first batch with no whole header in window
// starts, and where its changes end.
func resetEpochsIn(window []byte) (next, changed int64, err error) {
	for next < int64(len(window)) {
		h, err := batch.ParseHeader(window[next:])
		if errors.Is(err, io.ErrUnexpectedEOF) && next > 0 {
			break
		} else if err != nil {
			return 0, 0, err
		}
		// An older message reads as epoch -1, and has its CRC in that place.
		if h.LeaderEpoch > 0 {
			clear(window[next+epochStart : next+epochEnd])
			changed = next + epochEnd
		}
		next += h.Size
	}
	return next, changed, nil
}
