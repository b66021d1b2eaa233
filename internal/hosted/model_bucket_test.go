package hosted

import (
	"bytes"
	"cmp"
	"context"
	"io"
	"log/slog"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

// newCatalog needs no metadata store to read and write states. With one, it only reads.
func newCatalog(bucket store.Bucket, meta *metadata.Store) *catalog.Catalog {
	return catalog.New(catalog.Options{
		Uploader: segment.Uploader{Bucket: bucket}, Metadata: meta, ReadOnly: meta != nil,
		Health: new(storeclient.Health), Log: slog.New(slog.DiscardHandler),
		Check: func(context.Context) (bool, error) { return true, nil }, Interval: func() time.Duration { return 0 },
	})
}

// modelBucket is a store whose writes may fail, lose their reply, or land late.
type modelBucket struct {
	store.Bucket
	world    *world
	objects  map[string][]byte
	segments []*modelSegment
	newest   [modelPartitions]*logstate.State
	late     []func() error
	changed  bool
}

func newModelBucket(w *world) *modelBucket {
	return &modelBucket{world: w, objects: map[string][]byte{}}
}

// request pauses, and decides whether a request reaches the store.
func (b *modelBucket) request(format string, args ...any) error {
	w := b.world
	if w.pause(format, args...); w.running == nil || !w.chance(w.storeFailures) {
		return nil
	}
	w.note("      fails")
	w.running.node.sawFailure = true
	return errOutage
}

// create is a request that may take effect although it fails.
func (b *modelBucket) create(apply func() error, format string, args ...any) error {
	w := b.world
	write := func() error {
		b.noteChange()
		return apply()
	}
	if w.pause(format, args...); !w.chance(2 * w.storeFailures) {
		return write()
	}
	w.running.node.sawFailure = true
	switch w.random.IntN(3) {
	case 0:
		w.note("      fails")
	case 1:
		w.note("      loses its reply: %v", write())
	default:
		w.note("      fails, and is still on its way")
		b.late = append(b.late, func() error {
			w.note("a late write arrives: "+format, args...)
			return write()
		})
	}
	return errOutage
}

func (b *modelBucket) noteChange() {
	b.changed, b.world.changed = true, true
	clear(b.world.recoverable)
}

func (b *modelBucket) landLateWrite() {
	if len(b.late) > 0 {
		i := b.world.random.IntN(len(b.late))
		if b.late[i]() == nil {
			b.world.happened["late write"]++
		}
		b.late = slices.Delete(b.late, i, i+1)
		b.world.check()
	}
}

func (b *modelBucket) Put(_ context.Context, r store.PutRequest) error {
	text, _ := io.ReadAll(r.Body)
	state, what := new(logstate.State), any("")
	number, err := strconv.Atoi(strings.Split(r.Key, "/")[2])
	isState, isTail := err == nil, strings.HasPrefix(r.Key, tail.Prefix)
	if isTail && len(text) > 16 {
		what = string(text[max(bytes.Index(text, []byte(`"written_ms`)), 0) : len(text)-16])
	}
	if isState {
		if err := catalog.StateFormat.Decode(r.Key, text, state); err != nil {
			return err
		}
		b.world.checkProposal(ids.Partition{Topic: "t", Number: int32(number)}, state)
		what = []any{"live", state.Live(), "offsets", state.StartOffset, state.End(), "epochs", state.Epochs}
	}
	return b.create(func() error {
		if b.objects[r.Key] != nil && r.IfAbsent {
			return store.ErrExists
		}
		if b.objects[r.Key] = text; isTail {
			b.world.noteTailObject(r.Key, text)
		}
		if isState && (b.newest[number] == nil || state.Number > b.newest[number].Number) {
			b.newest[number], b.world.mayHaveLost = state, true
		}
		return nil
	}, "put %s %v", r.Key, what)
}

func (b *modelBucket) Get(_ context.Context, r store.GetRequest) (io.ReadCloser, error) {
	if err := b.request("get %s", r.Key); err != nil {
		return nil, err
	} else if b.objects[r.Key] == nil {
		return nil, store.ErrNotFound
	}
	object := b.objects[r.Key]
	end := cmp.Or(r.Offset+r.Length, int64(len(object)))
	if end > int64(len(object)) {
		return nil, store.ErrRange
	}
	return io.NopCloser(bytes.NewReader(object[r.Offset:end])), nil
}

func (b *modelBucket) Delete(_ context.Context, r store.DeleteRequest) error {
	if strings.HasPrefix(r.Key, tail.Prefix) {
		return b.create(func() error {
			delete(b.objects, r.Key)
			b.world.noteTailDelete(r.Key)
			return nil
		}, "delete %s", r.Key)
	}
	err := b.request("delete %s", r.Key)
	if err == nil {
		delete(b.objects, r.Key)
	}
	return err
}

func (b *modelBucket) List(_ context.Context, r store.ListRequest) (listing store.Listing, _ error) {
	if err := b.request("list %s", r.Prefix); err != nil {
		return listing, err
	}
	for _, key := range slices.Sorted(maps.Keys(b.objects)) {
		rest, ok := strings.CutPrefix(key, r.Prefix)
		if dir, _, deeper := strings.Cut(rest, "/"); ok && deeper && r.Shallow {
			listing.Prefixes = append(listing.Prefixes, r.Prefix+dir+"/")
		} else if ok {
			listing.Objects = append(listing.Objects, store.Object{Key: key, Size: int64(len(b.objects[key]))})
		}
	}
	listing.Prefixes = slices.Compact(listing.Prefixes)
	return listing, nil
}

// modelSegment is a segment in the bucket.
type modelSegment struct {
	id ids.SegmentID
	logstate.Summary
	records []record
	// broken means that its indexes are lost. Its records could still be got out by hand.
	broken bool
}

func (s *modelSegment) whole() bool            { return !s.broken }
func (s *modelSegment) at(offset int64) record { return s.records[offset-s.BaseOffset] }

func (s *modelSegment) manifest() *segment.Manifest {
	return &segment.Manifest{
		Topic: s.id.Topic, TopicID: s.id.TopicID, Partition: s.id.Number, ID: s.id.ID, Owner: segment.OwnerHosted,
		StartOffset: s.BaseOffset, EndOffset: s.NextOffset - 1, MaxTimestampMs: s.MaxTimestamp, LeaderEpochs: s.Epochs,
		Size: s.Size, MaxBatchBytes: 1, Pages: []segment.PageRef{{Block: segment.Block{Size: 1}}},
		Layout: segment.Layout{CopyID: s.id.ID, ChunkBytes: 1024, PageChunks: 1, Compression: segment.CompressionNone},
	}
}

func (b *modelBucket) segment(id ids.SegmentID) *modelSegment {
	if i := slices.IndexFunc(b.segments, func(s *modelSegment) bool { return s.id == id }); i >= 0 {
		return b.segments[i]
	}
	return nil
}

// holder is the catalog's lookup by offset.
func (b *modelBucket) holder(log ids.Partition, history ids.History, offset int64) (found *modelSegment) {
	epoch, _ := history.At(offset)
	for _, s := range b.segments {
		stored, ok := s.Epochs.At(offset)
		if s.id.Partition == log && ok && stored == epoch && offset < s.NextOffset &&
			(found == nil || logstate.Supersedes(s.BaseOffset, found.BaseOffset) ||
				s.BaseOffset == found.BaseOffset && s.NextOffset > found.NextOffset) {
			found = s
		}
	}
	return found
}

// remove deletes the segments that match, one request each.
func (b *modelBucket) remove(event string, match func(*modelSegment) bool) error {
	for _, s := range slices.Clone(b.segments) {
		if !match(s) {
			continue
		}
		if err := b.request("delete segment %d", s.BaseOffset); err != nil {
			return err
		}
		if s = b.segment(s.id); s != nil {
			b.world.checkRemoval(s)
			b.world.happened[event]++
			b.segments = slices.DeleteFunc(b.segments, func(other *modelSegment) bool { return other == s })
			delete(b.objects, s.id.Dir()+segment.ManifestName)
			b.noteChange()
			b.world.mayHaveLost = true
		}
	}
	return nil
}

// modelRemote keeps the promises of package remote, whose own tests crash it.
type modelRemote struct{ *world }

func (modelRemote) down() bool                                         { return false }
func (modelRemote) EnsureIndexed(context.Context, ids.Partition) error { return nil }

func (modelRemote) View(context.Context, ids.Partition, bool) (catalog.View, error) {
	return catalog.View{}, nil
}

func (modelRemote) Recorded(ids.Partition, bool) (catalog.Description, error) {
	return catalog.Description{Summary: &metadata.Summary{Bytes: 1 << 20}}, nil
}

func (r modelRemote) Survey(ctx context.Context, name ids.Partition) (*logstate.State, int64, error) {
	state, err := r.catalog.ReadState(ctx, name)
	if err != nil || !state.Live() {
		return state, 0, err
	}
	if err := r.bucket.request("list the segments"); err != nil {
		return nil, 0, err
	}
	return state, r.bucket.salvage(name, state), nil
}

func (b *modelBucket) salvage(name ids.Partition, state *logstate.State) int64 {
	name.TopicID = state.TopicID
	end, _ := state.Salvage(func(offset int64) (*logstate.Summary, error) {
		if s := b.holder(name, state.Epochs, offset); s != nil {
			return &s.Summary, nil
		}
		return nil, nil
	})
	return end
}

func (r modelRemote) Locate(_ context.Context, v catalog.View, offset int64) (catalog.Place, error) {
	// The metadata may have been set aside a moment ago.
	s := r.bucket.holder(v.Partition, v.History, offset)
	if s == nil || r.chance(r.storeFailures) {
		return catalog.Place{}, errkind.DataLoss.Errorf("no segment holds offset %d", offset)
	}
	until := min(s.NextOffset, v.History.End(len(v.History.Until(offset))-1))
	return catalog.Place{Segment: catalog.RecordOf(s.manifest()), ID: s.id, From: offset, Until: until}, nil
}

func (r modelRemote) Confirm(_ context.Context, id ids.SegmentID) (*segment.Manifest, error) {
	if err := r.bucket.request("confirm a segment"); err != nil {
		return nil, err
	}
	switch s := r.bucket.segment(id); {
	case s == nil:
		return nil, errkind.NotFound.Errorf("the segment does not exist")
	case s.broken:
		return s.manifest(), errkind.DataLoss.Errorf("its indexes are missing")
	default:
		return s.manifest(), nil
	}
}

func (r modelRemote) DeleteHosted(_ context.Context, id ids.SegmentID) error {
	return r.bucket.remove("repair", func(s *modelSegment) bool { return s.id == id })
}

func (r modelRemote) Trim(_ context.Context, p ids.Partition, start int64) error {
	return r.bucket.remove("trim", func(s *modelSegment) bool { return s.id.Partition == p && s.NextOffset <= start })
}

func (r modelRemote) DeletePartition(_ context.Context, p ids.Partition, _ bool) error {
	return r.bucket.remove("delete log", func(s *modelSegment) bool { return s.id.Partition == p })
}

func (r modelRemote) source(info localog.SegmentInfo) (*localSegment, error) {
	for _, log := range r.running.node.disk.logs {
		if log == nil || log.dir != info.LogPath {
			continue
		}
		for _, s := range log.segments {
			if s.base == info.BaseOffset && !s.broken {
				return s, nil
			}
		}
	}
	return nil, errkind.DataLoss.Errorf("local segment %d is damaged or gone", info.BaseOffset)
}

func (r modelRemote) verifySource(_ context.Context, info localog.SegmentInfo) error {
	_, err := r.source(info)
	return err
}

func (r modelRemote) upload(
	_ context.Context, id ids.SegmentID, info localog.SegmentInfo, want logstate.Summary,
) error {
	local, err := r.source(info)
	if err != nil {
		return err
	}
	return r.store(&modelSegment{id: id, Summary: want, records: slices.Clone(local.records)})
}

func (r modelRemote) store(s *modelSegment) error {
	id := s.id
	return r.bucket.create(func() (err error) {
		switch old := r.bucket.segment(id); {
		case old != nil && !slices.Equal(old.records, s.records):
			return errkind.Exists.Errorf("the segment is already stored, with other content")
		case old != nil && old.broken:
			return errkind.DataLoss.Errorf("its indexes are missing")
		case old != nil:
			return nil
		}
		r.bucket.segments, r.mayHaveLost = append(r.bucket.segments, s), true
		if r.reader != nil {
			r.bucket.objects[id.Dir()+segment.ManifestName], err = segment.Format.Encode(s.manifest())
		}
		return err
	}, "copy segment %d to %d", s.BaseOffset, s.NextOffset)
}
