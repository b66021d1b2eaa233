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

// The place of the leader epoch in a batch's header. The batch's CRC does not cover it.
const epochStart, epochEnd = 12, 16

// resetEpochs sets the leader epoch of every batch in a verified log file to 0. A newly created topic counts its epochs
// from 0, and Kafka's followers refuse a batch from an epoch later than their leader's.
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

// resetEpochsIn resets the batches whose headers lie wholly in window. next is the position of the first batch that it
// did not reach, and changed is the end of the last byte that it changed.
func resetEpochsIn(window []byte) (next, changed int64, err error) {
	for next < int64(len(window)) {
		h, err := batch.ParseHeader(window[next:])
		if errors.Is(err, io.ErrUnexpectedEOF) && next > 0 {
			break
		} else if err != nil {
			return 0, 0, err
		}
		// A message of magic 0 or 1 has its CRC in this place. It reads as epoch -1, and so is left alone.
		if h.LeaderEpoch > 0 {
			clear(window[next+epochStart : next+epochEnd])
			changed = next + epochEnd
		}
		next += h.Size
	}
	return next, changed, nil
}
