package tail

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"sync"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/store"
)

const (
	// readAheadBytes is about the most that one segment downloads at once.
	readAheadBytes = 16 << 20
	// sharedBytes is the most that a Reader keeps of small entries, which many logs usually share.
	sharedBytes      = 64 << 20
	sharedEntryBytes = 2 << 20
)

// Groups returns the offsets of consumer groups that were stored last, or nil.
func (j *Journal) Groups(ctx context.Context) ([]byte, error) {
	j.mu.Lock()
	e := j.newestGroups()
	j.mu.Unlock()
	if e == nil {
		return nil, nil
	}
	stored, err := j.get(ctx, j.key(e.number), e.Groups.Position, int64(e.Groups.Size))
	if err != nil {
		return nil, err
	}
	return j.decode(j.key(e.number), e.Encryption, e.Groups, stored)
}

// Reader reads tails from a journal that is loaded. It is safe for concurrent use. An error
// that matches store.ErrNotFound may only mean that the journal must be loaded again.
type Reader struct {
	*Journal
	mu     sync.Mutex
	shared map[*entry]func() ([]byte, error)
	held   int64
}

// NewReader returns a reader that keeps the entries which it downloads whole.
func (j *Journal) NewReader() *Reader {
	return &Reader{Journal: j, shared: map[*entry]func() ([]byte, error){}}
}

// Segment is the part of one of the owner's segments that a tail has.
type Segment struct {
	// Base is the first offset that is wanted. The first batch may begin before it.
	Base, Next int64
	// StoredBytes is about how much there is to download.
	StoredBytes int64

	ownerBase int64
	parts     []part
}

// part is a run in an entry, or else a piece.
type part struct {
	placedRun
	piece store.Object
}

func (p part) storedBytes() int64 { return max(int64(p.Block.Size), p.piece.Size) }

// Tail returns a log's records from an offset on. If some are missing from the bucket, it
// returns those before the gap, and a DataLoss error.
func (r *Reader) Tail(ctx context.Context, log Log, from int64) (segments []Segment, _ error) {
	r.Journal.mu.Lock()
	runs := slices.Clone(r.runs[log])
	r.Journal.mu.Unlock()
	runs = slices.DeleteFunc(runs, func(run placedRun) bool { return run.Next <= from || !holdsRecords(run.Run) })
	parts, err := r.partsOf(ctx, log, runs)
	if err != nil {
		return nil, err
	}
	for i := 0; ; {
		// Of the parts that hold the next offset, the one that reaches furthest saves requests.
		var best part
		for ; i < len(parts) && parts[i].Base <= from; i++ {
			if parts[i].Next > best.Next {
				best = parts[i]
			}
		}
		if best.Next <= from {
			break
		}
		if len(segments) == 0 || segments[len(segments)-1].ownerBase != best.Segment {
			segments = append(segments, Segment{Base: from, ownerBase: best.Segment})
		}
		s := &segments[len(segments)-1]
		s.parts, s.Next, s.StoredBytes, from = append(s.parts, best), best.Next, s.StoredBytes+best.storedBytes(), best.Next
	}
	if slices.ContainsFunc(runs, func(run placedRun) bool { return run.Next > from }) {
		return segments, errkind.DataLoss.Errorf("no entry or piece under %s holds offset %d of %s, though the tail goes on",
			r.Dir(), from, log.Name())
	}
	return segments, nil
}

// partsOf leaves out the pieces that no run names: those may come from a writer that was fenced.
func (r *Reader) partsOf(ctx context.Context, log Log, runs []placedRun) (parts []part, err error) {
	var named []Run
	for _, run := range runs {
		if run.inline() {
			parts = append(parts, part{placedRun: run})
		} else {
			named = append(named, run.Run)
		}
	}
	if len(named) > 0 {
		err = r.listPieces(ctx, r.piecesOf(log), func(p piece) {
			if slices.ContainsFunc(named, func(n Run) bool { return n.Pieces == p.writer && n.Base <= p.base && p.next <= n.Next }) {
				parts = append(parts, part{placedRun{Run: Run{Segment: p.segment, Base: p.base, Next: p.next}}, p.Object})
			}
		})
	}
	slices.SortStableFunc(parts, func(a, b part) int { return cmp.Compare(a.Base, b.Base) })
	return parts, err
}

// Copy writes a segment's batches, each once and verified. It returns the offset up to which it has written them.
func (r *Reader) Copy(ctx context.Context, w io.Writer, s Segment) (next int64, _ error) {
	next = s.Base
	for parts := s.parts; len(parts) > 0; {
		count := 1
		for size := parts[0].storedBytes(); count < len(parts) && size < readAheadBytes; count++ {
			size += parts[count].storedBytes()
		}
		contents, errs := make([][]byte, count), make([]error, count)
		err := r.InParallel(count, func(i int) error {
			contents[i], errs[i] = r.readPart(ctx, parts[i])
			return errs[i]
		})
		for i, content := range contents {
			if content == nil {
				return next, cmp.Or(errs[i], err)
			}
			if _, err := w.Write(skipBefore(content, next)); err != nil {
				return next, err
			}
			next = parts[i].Next
		}
		parts = parts[count:]
	}
	return next, nil
}

// skipBefore drops the leading batches that end before an offset. The batches have been verified.
func skipBefore(batches []byte, offset int64) []byte {
	for len(batches) > 0 {
		h, _ := batch.ParseHeader(batches)
		if h.LastOffset() >= offset {
			break
		}
		batches = batches[h.Size:]
	}
	return batches
}

func (r *Reader) readPart(ctx context.Context, p part) ([]byte, error) {
	if p.entry == nil {
		x, whole, err := r.readWhole(ctx, p.piece)
		if err != nil {
			return nil, err
		}
		if len(x.Runs) != 1 || x.Runs[0].Base != p.Base || x.Runs[0].Next != p.Next {
			return nil, damaged(p.piece.Key, "it holds other offsets than its key says")
		}
		return r.batchesOf(p.piece.Key, x, x.Runs[0].Run, x.Runs[0].Block.in(whole))
	}
	stored, err := r.readBlock(ctx, p.entry, p.Block)
	if err != nil {
		return nil, err
	}
	return r.batchesOf(r.key(p.entry.number), p.entry.index, p.Run, stored)
}

func (b block) in(object []byte) []byte { return object[b.Position : b.Position+int64(b.Size)] }

func (r *Reader) readBlock(ctx context.Context, e *entry, b block) ([]byte, error) {
	r.mu.Lock()
	whole := r.shared[e]
	// An entry that is mostly this block is not worth keeping.
	if whole == nil && e.size <= sharedEntryBytes && e.size > 4*int64(b.Size) && r.held+e.size <= sharedBytes {
		whole = sync.OnceValues(func() ([]byte, error) { return r.get(ctx, r.key(e.number), 0, e.size) })
		r.shared[e], r.held = whole, r.held+e.size
	}
	r.mu.Unlock()
	if whole != nil {
		if content, err := whole(); err == nil {
			return b.in(content), nil
		}
	}
	return r.get(ctx, r.key(e.number), b.Position, int64(b.Size))
}

func (j *Journal) readWhole(ctx context.Context, object store.Object) (x index, whole []byte, err error) {
	if object.Size > 0 {
		if whole, err = j.get(ctx, object.Key, 0, object.Size); err != nil {
			return x, nil, err
		}
	}
	x, err = readIndex(object, func(length int64) ([]byte, error) { return whole[object.Size-length:], nil })
	return x, whole, err
}

// batchesOf decodes a run's block, and checks each batch.
func (j *Journal) batchesOf(key string, x index, run Run, stored []byte) ([]byte, error) {
	content, err := j.decode(key, x.Encryption, run.Block, stored)
	if err != nil {
		return nil, err
	}
	last := int64(-1)
	err = eachBatch(content, func(h batch.Header, one []byte) error {
		last = h.LastOffset()
		_, err := batch.Verify(one)
		return err
	})
	if err == nil && last != run.Next-1 {
		err = errors.New("its batches do not end where its index says")
	}
	if err != nil {
		return nil, damaged(key, err)
	}
	return content, nil
}

// Check reads the entries and pieces that hold records of the wanted logs, and reports the outcome for each.
// Without deep, it reads only indexes. Calls of report may overlap.
func (j *Journal) Check(ctx context.Context, deep bool, wanted func(Log) bool, report func(store.Object, error)) error {
	var objects []store.Object
	j.mu.Lock()
	chosen := map[int64]*entry{}
	for log, runs := range j.runs {
		for _, r := range runs {
			if wanted(log) {
				chosen[r.entry.number] = r.entry
			}
		}
	}
	for number, e := range j.entries {
		if e.damage != nil || e.Groups.Size > 0 && wanted(Log{}) {
			chosen[number] = e
		}
	}
	j.mu.Unlock()
	for _, number := range slices.Sorted(maps.Keys(chosen)) {
		objects = append(objects, store.Object{Key: j.key(number), Size: chosen[number].size})
	}
	err := j.listPieces(ctx, j.Dir()+"pieces/", func(p piece) {
		if wanted(p.log) {
			objects = append(objects, p.Object)
		}
	})
	const atOnce = 4
	for some := range slices.Chunk(objects, atOnce) {
		err = cmp.Or(err, ctx.Err(), j.InParallel(len(some), func(i int) error {
			// An object that has gone was trimmed, or shows as a gap in a tail.
			if err := j.checkObject(ctx, some[i], deep); !errors.Is(err, store.ErrNotFound) {
				report(some[i], err)
			}
			return nil
		}))
	}
	return err
}

func (j *Journal) checkObject(ctx context.Context, object store.Object, deep bool) error {
	if !deep {
		_, err := readIndex(object, func(length int64) ([]byte, error) {
			return j.get(ctx, object.Key, object.Size-length, length)
		})
		return err
	}
	x, whole, err := j.readWhole(ctx, object)
	if err == nil && x.Groups.Size > 0 {
		_, err = j.decode(object.Key, x.Encryption, x.Groups, x.Groups.in(whole))
	}
	for _, r := range x.Runs {
		if err == nil && r.inline() {
			_, err = j.batchesOf(object.Key, x, r.Run, r.Block.in(whole))
		}
	}
	return err
}
