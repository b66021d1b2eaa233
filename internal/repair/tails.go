package repair

import (
	"cmp"
	"context"
	"errors"
	"io"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/store"
)

// tailAttempts is how often a tail is read again, since its owner may be tiering and trimming it.
const tailAttempts = 3

func (s *Store) loadJournal(ctx context.Context, bucket store.Bucket, id ids.ID) (*tail.Reader, error) {
	keys, _ := s.keys() // Whatever needs a key says that it has none.
	journal := tail.Open(id, tail.Options{Bucket: bucket, Keyring: keys, Encrypt: keys != nil})
	return journal.NewReader(), journal.Load(ctx)
}

func tailOf(name ids.Partition, state *catalog.LogState) tail.Log {
	return tail.Log{Topic: name.Topic, TopicID: state.TopicID, Partition: name.Number, Epoch: state.Epoch()}
}

// storedTail is what a hosted log has in the bucket after its segments.
type storedTail struct {
	reader   *tail.Reader
	segments []tail.Segment
	// damage is why the tail may go on past its segments.
	damage error
}

// lineageWithTail is lineage, whose End also covers a hosted log's tail.
func (s *Store) lineageWithTail(ctx context.Context, p ids.Partition) (l lineage, t storedTail, err error) {
	for attempt := 1; ; attempt++ {
		if l, _, err = s.lineage(ctx, p); err != nil || !l.Hosted {
			return l, storedTail{}, err
		}
		var current bool
		err = s.withCatalog(func(known *catalog.Catalog) (err error) {
			t, current, err = s.readTail(ctx, known, l.View)
			return err
		})
		// A log that is tiered faster than this is restored as far as its segments went.
		if err != nil || current && t.damage == nil || attempt == tailAttempts {
			break
		}
	}
	if len(t.segments) > 0 {
		l.End = t.segments[len(t.segments)-1].Next
	}
	return l, t, err
}

// readTail returns no tail, and false, if the log's state has moved on from the view.
func (s *Store) readTail(ctx context.Context, known *catalog.Catalog, v catalog.View) (t storedTail, current bool, _ error) {
	isCurrent := func(state *catalog.LogState) bool {
		return state.Live() && state.TopicID == v.Partition.TopicID && state.End() == v.End &&
			state.Epoch() == v.History[len(v.History)-1].Epoch
	}
	state, err := known.ReadState(ctx, v.Partition)
	if err != nil || !isCurrent(state) || state.Journal.IsZero() {
		return t, !state.Live() || state.Journal.IsZero(), err
	}
	if t.reader, err = s.loadJournal(ctx, s.bucket, state.Journal); err != nil {
		return t, false, err
	}
	t.segments, err = t.reader.Tail(ctx, tailOf(v.Partition, state), v.End)
	if err != nil && !errkind.DataLoss.Has(err) {
		return t, false, err
	}
	t.damage = cmp.Or(err, t.reader.Damage())
	if state, err = known.ReadState(ctx, v.Partition); !isCurrent(state) {
		return storedTail{}, false, err
	}
	return t, true, nil
}

// restore writes a log file, with no indexes, for each segment that has wanted offsets.
func (t storedTail) restore(ctx context.Context, work *workspace, wanted span) (files []*logFile, _ error) {
	for _, s := range t.segments {
		part := span{s.Base, s.Next}.within(wanted)
		if part.empty() {
			continue
		}
		f := &logFile{base: part.from, maxTimestamp: -1}
		const unnamed = "tail"
		err := work.write(unnamed, func(file io.Writer) error {
			_, err := t.reader.Copy(ctx, segment.WriterFunc(func(batches []byte) error {
				return f.takeBatches(file, batches, part)
			}), s)
			return err
		})
		if errors.Is(err, store.ErrNotFound) {
			return nil, errkind.Unavailable.Errorf("the tail was tiered or trimmed during the restore: run it again: %w", err)
		} else if err != nil {
			return nil, err
		}
		if f.names = []string{kafkafile.Name(f.base, kafkafile.Log)}; f.size() > 0 {
			if err := work.rename(unnamed, f.names[0]); err != nil {
				return nil, err
			}
			files = append(files, f)
		}
	}
	return files, nil
}

// takeBatches writes those of some verified batches that have wanted offsets.
func (f *logFile) takeBatches(file io.Writer, batches []byte, wanted span) error {
	for len(batches) > 0 {
		h, err := batch.ParseHeader(batches)
		if err == nil && h.LastOffset() >= wanted.from && h.BaseOffset < wanted.until {
			f.base, f.end = min(f.base, h.BaseOffset), f.end+h.Size
			_, err = file.Write(batches[:h.Size])
			err = cmp.Or(err, f.onBatch(0, h))
		}
		if err != nil {
			return err
		}
		batches = batches[h.Size:]
	}
	return nil
}

// eachJournal calls work with each journal, and the floor of each of its logs that is wanted.
func (s *Store) eachJournal(
	ctx context.Context, bucket store.Bucket, wanted func(tail.Log) bool, failed func(key string, err error),
	work func(*tail.Reader, map[tail.Log]int64) error,
) error {
	journals, err := tail.List(ctx, bucket)
	if err != nil || len(journals) == 0 {
		return err
	}
	return s.withCatalog(func(known *catalog.Catalog) error {
		for _, id := range journals {
			journal, err := s.loadJournal(ctx, bucket, id)
			var floors map[tail.Log]int64
			if err == nil {
				floors, err = floorsOf(ctx, known, journal, wanted)
			}
			if err == nil {
				err = work(journal, floors)
			}
			if err != nil {
				failed(journal.Dir(), err)
			}
		}
		return ctx.Err()
	})
}

// floorsOf leaves out a log whose state cannot be read, which therefore keeps its tail.
func floorsOf(
	ctx context.Context, known *catalog.Catalog, journal *tail.Reader, wanted func(tail.Log) bool,
) (map[tail.Log]int64, error) {
	logs, err := journal.Logs(ctx)
	floors, found := map[tail.Log]int64{}, make([]*int64, len(logs))
	err = cmp.Or(err, journal.InParallel(len(logs), func(i int) error {
		if !wanted(logs[i]) {
			return nil
		}
		state, err := known.ReadState(ctx, logs[i].Name())
		if err == nil {
			found[i] = new(state.TailFloor(logs[i].TopicID, logs[i].Epoch))
		} else if !catalog.Unusable(err) {
			return err
		}
		return nil
	}))
	for i, floor := range found {
		if floor != nil {
			floors[logs[i]] = *floor
		}
	}
	return floors, err
}

// checkTails checks the entries and pieces, and that no tail has a gap.
func (v *verifier) checkTails(ctx context.Context) {
	wanted := func(log tail.Log) bool {
		return v.Topic == "" || log.Topic == v.Topic && (v.Partition == nil || log.Partition == *v.Partition)
	}
	failed := func(key string, err error) { v.note(ctx, problem{key, err}) }
	err := v.eachJournal(ctx, v.bucket, wanted, failed, func(journal *tail.Reader, floors map[tail.Log]int64) error {
		for log, floor := range floors {
			if _, err := journal.Tail(ctx, log, floor); err != nil {
				v.recheckTail(ctx, log)
			}
		}
		return journal.Check(ctx, v.Deep, wanted, func(object store.Object, err error) {
			if err != nil {
				failed(object.Key, err)
			}
		})
	})
	if err != nil {
		failed(tail.Prefix, err)
	}
}

// recheckTail reports a gap only if it lasts. A tail that is trimmed while it is read can show one that never existed.
func (v *verifier) recheckTail(ctx context.Context, log tail.Log) {
	_, t, err := v.lineageWithTail(ctx, log.Name())
	if errkind.NotFound.Has(err) {
		return
	}
	// A damaged entry has a finding of its own.
	if err == nil && t.damage != nil && !errors.Is(t.damage, t.reader.Damage()) {
		err = t.damage
	}
	if err != nil {
		v.note(ctx, problem{log.Name().Prefix(), err})
	}
}

// collectTails finds the entries and pieces whose records are all tiered, deleted or adopted.
// A running owner removes its own, so these are mostly a lost sidecar's.
func (c *collector) collectTails(ctx context.Context) error {
	bucket, all := c.bucket, func(tail.Log) bool { return true }
	if c.Delete {
		bucket = c.writable
	}
	failed := func(key string, err error) { c.failed(ctx, key, err) }
	return c.eachJournal(ctx, bucket, all, failed, func(journal *tail.Reader, floors map[tail.Log]int64) error {
		var objects []store.Object
		if !c.Delete {
			objects = journal.Plan(floors).Replaceable
		} else if c.Grace == 0 || time.Since(journal.LastWrite()) >= c.Grace {
			if err := journal.Replace(ctx, floors); err != nil {
				return err
			}
		}
		dead, err := journal.Dead(ctx, floors)
		objects = append(objects, dead...)
		return cmp.Or(err, journal.InParallel(len(objects), func(i int) error {
			o := objects[i]
			l := Leftover{Key: o.Key, Kind: Tail, Objects: 1, Bytes: o.Size, TouchedMs: o.Modified.UnixMilli()}
			return c.reportOrRemove(l, func() (bool, error) {
				return true, bucket.Delete(ctx, store.DeleteRequest{Key: o.Key})
			})
		}))
	})
}
