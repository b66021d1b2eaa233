package tail

import (
	"context"
	"fmt"
	"maps"
	"strings"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/store"
)

// piece is what a piece's key says.
type piece struct {
	store.Object
	log                 Log
	segment, base, next int64
	writer              ids.ID
}

func (j *Journal) piecesOf(log Log) string {
	return fmt.Sprintf("%spieces/%s%d/", j.Dir(), log.Name().Prefix(), log.Epoch)
}

func (j *Journal) pieceKey(p piece) string {
	return fmt.Sprintf("%s%020d.%d.%d.%s", j.piecesOf(p.log), p.base, p.next, p.segment, p.writer)
}

// parsePiece accepts only what pieceKey would write.
func (j *Journal) parsePiece(object store.Object) (piece, bool) {
	p := piece{Object: object}
	names := strings.Split(strings.TrimPrefix(object.Key, j.Dir()+"pieces/"), "/")
	if len(names) != 5 || ids.CheckTopic(names[0]) != nil {
		return p, false
	}
	var writer string
	_, err := fmt.Sscanf(strings.Join(names[2:], "/"), "%d/%d/%d.%d.%d.%s",
		&p.log.Partition, &p.log.Epoch, &p.base, &p.next, &p.segment, &writer)
	p.log.Topic = names[0]
	p.log.TopicID, _ = ids.ParseID(names[1])
	p.writer, _ = ids.ParseID(writer)
	return p, err == nil && j.pieceKey(p) == object.Key
}

func (j *Journal) listPieces(ctx context.Context, prefix string, each func(piece)) error {
	return list(ctx, j.Bucket, store.ListRequest{Prefix: prefix}, func(listing store.Listing) {
		for _, object := range listing.Objects {
			if p, ok := j.parsePiece(object); ok {
				each(p)
			}
		}
	})
}

// PutPiece stores batches in an object of their own. They count once an entry has the run that
// is returned, which may first be joined with this process's runs just before it.
func (j *Journal) PutPiece(ctx context.Context, log Log, b Batches) (Run, error) {
	d := j.newDraft(j.pieceKey(piece{log: log, segment: b.Segment, base: b.Base, next: b.Next, writer: j.writer}))
	defer d.free()
	run, err := d.AddBatches(log, b)
	if err == nil {
		err = d.finish()
	}
	if err != nil {
		return Run{}, err
	}
	// A trim may list the log's pieces just before this one lands, so it is noted afterwards, whatever the outcome.
	defer j.notePiece(log, b.Next)
	return Run{Base: run.Base, Next: run.Next, LastCRC: run.LastCRC, Pieces: j.writer}, j.put(ctx, d.key, d.body, false)
}

func (j *Journal) notePiece(log Log, next int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if oldest, ok := j.oldestPiece[log]; !ok || next < oldest {
		j.oldestPiece[log] = next
	}
}

// findPieces learns, once, which logs have pieces that earlier processes wrote.
func (j *Journal) findPieces(ctx context.Context) error {
	j.mu.Lock()
	listed := j.piecesListed
	j.mu.Unlock()
	if listed {
		return nil
	}
	err := j.listPieces(ctx, j.Dir()+"pieces/", func(p piece) { j.notePiece(p.log, p.next) })
	j.mu.Lock()
	defer j.mu.Unlock()
	j.piecesListed = err == nil
	return err
}

// deadPieces lists the pieces that end at or before their logs' floors. It makes no request for a log that has none.
func (j *Journal) deadPieces(ctx context.Context, floors map[Log]int64) (dead []piece, _ error) {
	j.mu.Lock()
	due := maps.Clone(j.oldestPiece)
	maps.DeleteFunc(due, func(log Log, oldest int64) bool { return oldest > floors[log] })
	for log := range due {
		delete(j.oldestPiece, log)
	}
	j.mu.Unlock()
	logs := sortedLogs(due)
	found := make([][]piece, len(logs))
	err := j.InParallel(len(logs), func(i int) error {
		return j.listPieces(ctx, j.piecesOf(logs[i]), func(p piece) {
			if p.next <= floors[p.log] {
				found[i] = append(found[i], p)
			} else {
				j.notePiece(p.log, p.next)
			}
		})
	})
	for i, log := range logs {
		if dead = append(dead, found[i]...); err != nil {
			j.notePiece(log, due[log])
		}
	}
	return dead, err
}
