package hosted

import (
	"context"
	"errors"
	"slices"

	"github.com/tiercel/tiercel/internal/tail"
)

// parallelPieces bounds the memory of pieces, each of which is held whole while it is written.
const parallelPieces = 4

// askForPieces has all that the log now has put in pieces.
func (l *Log) askForPieces() {
	t, end := &l.tail, l.local.Offsets().End
	var s *shipper
	t.update(func() { t.pieceUntil, t.bytesSincePiece, s = max(t.pieceUntil, end), 0, t.shipper })
	if s != nil {
		s.schedule(l)
	}
}

// pieceJob is one piece to write.
type pieceJob struct {
	log     *Log
	key     tail.Log
	batches located
	run     tail.Run
	err     error
}

// writePieces writes the pieces that are asked for. The logs take turns, so that a backlog holds up no other log.
func (s *shipper) writePieces(ctx context.Context) (failures error) {
	failed := map[*Log]bool{}
	for {
		logs := slices.DeleteFunc(s.survey(), func(w waiting) bool { return !w.needsPieces || failed[w.log] })
		if len(logs) == 0 {
			return failures
		}
		for some := range slices.Chunk(logs, parallelPieces) {
			var jobs []pieceJob
			for _, w := range some {
				jobs = append(jobs, w.log.nextPieces(parallelPieces/len(some))...)
			}
			err := s.InParallel(len(jobs), func(i int) error {
				if job := &jobs[i]; job.err == nil {
					defer job.batches.Close()
					job.run, job.err = s.PutPiece(ctx, job.key, job.batches.Batches)
				}
				return nil
			})
			if err != nil {
				return err
			}
			for _, job := range jobs {
				if job.err != nil && !job.log.gone() {
					failures = errors.Join(failures, job.err)
					job.log.failTail(job.err, s.Now())
				}
				if failed[job.log] = failed[job.log] || job.err != nil; !failed[job.log] {
					job.log.notePiece(job.run)
				}
			}
			for _, w := range some {
				s.wake(w.log.waiting().dueAt)
			}
			if failures != nil && (ctx.Err() != nil || s.logs.remote.down()) {
				for _, w := range logs {
					w.log.failTail(failures, s.Now())
				}
				return failures
			}
		}
	}
}

// nextPieces locates up to that many pieces, which follow each other.
func (l *Log) nextPieces(most int) (jobs []pieceJob) {
	t := &l.tail
	t.mu.Lock()
	t.inPieces = max(t.inPieces, l.state().End())
	key, from, until := t.log, t.inPieces, t.pieceUntil
	t.mu.Unlock()
	for len(jobs) < most && from < until {
		batches, err := l.locate(from)
		if err != nil || batches.Size > 0 {
			jobs = append(jobs, pieceJob{log: l, key: key, batches: batches, err: err})
		}
		if batches.Size == 0 {
			break
		}
		from = batches.Next
	}
	return jobs
}

// notePiece joins a piece with those before it, so that one run in an entry names them all.
func (l *Log) notePiece(run tail.Run) {
	t := &l.tail
	t.update(func() {
		if run.Base > t.inPieces || run.Next <= t.inPieces {
			return // The log has joined again, or the records have been tiered.
		}
		if t.pieces.Next == run.Base && t.pieces.Pieces == run.Pieces {
			run.Base = t.pieces.Base
		}
		t.pieces, t.inPieces = run, run.Next
	})
}
