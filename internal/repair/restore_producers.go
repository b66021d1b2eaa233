package repair

import (
	"bufio"
	"cmp"
	"context"
	"io"
	"os"
	"slices"
	"strings"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/pack"
	"github.com/tiercel/tiercel/localog/batch"
)

// retiredProducers is added to each producer id that goes into a new cluster. That cluster counts its
// ids from 0 again, and would take a new producer for an old one, and refuse or drop its records.
const retiredProducers = 1 << 62

// retireProducers renames the files' producers, and returns the markers that abort their open transactions.
func retireProducers(ctx context.Context, work *workspace, files []*logFile, result Restored) (markers []byte, _ error) {
	epochs, newestMs := map[int64]int16{}, int64(0)
	for _, f := range files {
		if f.hasProducers {
			if err := renameProducers(ctx, work.path(f.names[0]), f.size(), epochs); err != nil {
				return nil, err
			}
		}
		// Snapshots and transaction indexes have the old ids. Kafka rebuilds them for a segment without an offset index.
		f.names = slices.DeleteFunc(f.names, func(name string) bool {
			return strings.HasSuffix(name, kafkafile.Snapshot) || f.open != nil && !strings.HasSuffix(name, kafkafile.Log)
		})
		newestMs = max(newestMs, f.maxTimestamp)
	}
	for i, open := range result.OpenTransactions {
		markers = append(markers, pack.AbortMarker(result.LogEndOffset+int64(i),
			open.ProducerID|retiredProducers, epochs[open.ProducerID], newestMs)...)
	}
	return markers, nil
}

// renameProducers rewrites a log file's headers in place, and notes the last epoch of each transactional producer.
func renameProducers(ctx context.Context, path string, size int64, epochs map[int64]int16) (err error) {
	log, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer func() { err = cmp.Or(err, log.Close()) }()
	const windowBytes = 1 << 20
	in := bufio.NewReaderSize(io.NewSectionReader(log, 0, size), windowBytes)
	out := bufio.NewWriterSize(io.NewOffsetWriter(log, 0), windowBytes)
	var one []byte
	for position := int64(0); position < size; position += int64(len(one)) {
		head, _ := in.Peek(batch.HeaderSize)
		h, err := batch.ParseHeader(head)
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		one = slices.Grow(one[:0], int(h.Size))[:h.Size]
		if _, err := io.ReadFull(in, one); err != nil {
			return err
		}
		// A new CRC must not cover up damage.
		if _, err := batch.Verify(one); err != nil {
			return err
		}
		if h.ProducerID >= 0 {
			pack.SetProducer(one, h.ProducerID|retiredProducers)
		}
		if h.IsTransactional() {
			epochs[h.ProducerID] = h.ProducerEpoch
		}
		_, _ = out.Write(one) // Flush returns any error again.
	}
	return cmp.Or(out.Flush(), log.Sync())
}
