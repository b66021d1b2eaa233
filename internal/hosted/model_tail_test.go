package hosted

// TestModelWithTail adds the journal to the model: its entries, pieces, fences and trimming are the real ones.
//
//	go test ./internal/hosted -run TestModelWithTail -model.schedules 100000

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog"
)

func TestModelWithTail(t *testing.T) {
	var variants []*config.Live
	for _, set := range [][]string{
		{"log.remote.tail.ms=60000", "log.local.retention.bytes=0"},
		{"log.remote.tail.ms=60000", "log.local.retention.bytes=3", fmt.Sprint("log.retention.bytes=", modelRetention)},
		{"log.remote.tail.ack=true", "log.local.retention.bytes=0"},
		{"log.remote.tail.ms=-1", "log.local.retention.bytes=3"},
	} {
		variants = append(variants, openSettings(t, t.TempDir(), set...))
	}
	// A schedule here takes several times as long as one without the tail.
	happened, schedules := map[string]int{}, (*modelSchedules+9)/10
	for seed := *modelSeed; seed < *modelSeed+schedules; seed++ {
		w := newWorld(seed, variants, happened, true)
		if w.run(); w.violation != "" {
			t.Fatalf("%s\nseed %d, schedule number %d: %s", w.schedule(), seed, seed-*modelSeed+1, w.violation)
		}
	}
	t.Log(happened)
	if *modelSchedules >= 1000 {
		for _, event := range []string{
			"remote append", "recover", "piece", "trim entry", "trim piece", "fence", "write to a freed number",
			"fenced owner gives up", "groups adopted",
		} {
			require.Positive(t, happened[event], "no schedule got as far as: %s", event)
		}
	}
}

// tailLedger is the part of a schedule that concerns the tail.
type tailLedger struct {
	withTail bool
	now      time.Time
	// promised has the records that must survive the loss of every disk.
	promised []record
	fenced   map[tail.Log]bool
	// freed has the keys of the entries that have been deleted.
	freed map[string]bool
	// hasGroups has the journals to which groups' offsets have been written.
	hasGroups map[ids.ID]bool
	commits   byte
	// views are the journals as a new process would load them, until the bucket changes.
	views       map[ids.ID]*tail.Reader
	recoverable map[ids.Partition][]record
	// mayHaveLost is true if an object has been deleted, or a state or a segment written, since the last check.
	mayHaveLost bool
}

func (w *world) tailOptions() tail.Options {
	return tail.Options{
		Bucket: w.bucket, Now: func() time.Time { return w.now },
		InParallel: func(count int, work func(int) error) (err error) {
			for i := 0; i < count && err == nil; i++ {
				err = work(i)
			}
			return err
		},
	}
}

// tailEvent returns false to leave the event to the rest of the model.
func (w *world) tailEvent(n, anyNode *node, p ids.Partition) (_ *task, chosen bool) {
	var s *shipper
	if all := n.logs.allShippers(); len(all) > 0 {
		s = all[0]
	}
	w.now = w.now.Add(time.Second)
	switch pick := w.random.IntN(100); {
	case pick < 18:
		return w.appendRemotely(n, p), true
	case pick < 23 && s != nil:
		w.now = w.now.Add(time.Minute)
		return w.start(n, "write of the journal", s.write), true
	case pick < 27 && s != nil:
		return w.start(n, "write of pieces", s.writePieces), true
	case pick < 30 && s != nil:
		return w.start(n, "check of the journal", s.refresh), true
	case pick < 38 && s != nil:
		return w.start(n, "trim of the journal", s.tidy), true
	case pick < 40:
		w.note("an hour goes by")
		w.now = w.now.Add(tail.MaxAge)
	case pick < 42:
		w.commits++
		w.note("%s takes commit %d", n.name, w.commits)
		n.disk.commit = w.commits
		n.logs.groupsChanged()
	case pick < 45:
		return w.adopt(anyNode, p), true
	case pick < 46:
		w.note("%s loses its disk", n.name)
		w.boot(n, newModelDisk())
		w.excuseLostRecords()
	case pick < 52 && len(w.tasks) > 0:
		// A few steps of one task let an adopter and an owner take turns.
		w.advance(w.tasks[w.random.IntN(len(w.tasks))], 1+w.random.IntN(3))
	default:
		return nil, false
	}
	return nil, true
}

func (w *world) appendRemotely(n *node, p ids.Partition) *task {
	w.values++
	value := w.values
	return w.start(n, fmt.Sprintf("remote append of %d to %s", value, p), func(ctx context.Context) error {
		written, err := n.logs.BeginAppend(ctx, p, []byte{value}, localog.AppendOptions{}, true)
		if err != nil {
			return err
		}
		if _, err = written.Wait(ctx); err == nil {
			w.happened["remote append"]++
			w.promise(w.written[value])
		} else if written.log.claim.Load().Lost && w.fenced[tailOf(p, written.log.state())] {
			w.happened["fenced owner gives up"]++
		}
		return err
	})
}

func (w *world) promise(r record) {
	if !slices.Contains(w.promised, r) {
		w.promised = append(w.promised, r)
		w.checkPromise(r)
	}
}

// checkTails runs after each step.
func (w *world) checkTails() {
	// With remote.tail.ack, whatever a reader may see is promised.
	for _, n := range w.nodes {
		for _, l := range n.logs.All() {
			if !l.tail.hides || !l.claim.Load().Owning() || l.removed() {
				continue
			}
			for _, s := range l.local.(*modelLog).segments {
				for _, r := range s.records {
					if offsets := l.Offsets(); r.offset >= offsets.Start && r.offset < offsets.HighWatermark {
						w.promise(r)
					}
				}
			}
		}
	}
	if !w.mayHaveLost {
		return
	}
	w.mayHaveLost = false
	for _, r := range w.promised {
		w.checkPromise(r)
	}
	for id := range w.hasGroups {
		w.unobserved(func() {
			offsets, err := w.view(id).Groups(context.Background())
			if err != nil || len(offsets) == 0 {
				w.violate("a journal has lost its groups' offsets: %v", err)
			}
		})
	}
}

// unobserved makes requests that neither pause nor fail.
func (w *world) unobserved(look func()) {
	running := w.running
	w.running = nil
	look()
	w.running = running
}

func (w *world) view(id ids.ID) *tail.Reader {
	if w.views[id] == nil {
		w.views[id] = tail.Open(id, w.tailOptions()).NewReader()
		if err := w.views[id].Load(context.Background()); err != nil {
			w.violate("a journal cannot be loaded: %v", err)
		}
	}
	return w.views[id]
}

// checkPromise reads a record as a sidecar with an empty disk would.
func (w *world) checkPromise(r record) {
	state := w.bucket.newest[r.log.Number]
	if w.damaged || !state.Live() || state.TopicID != r.log.TopicID || r.offset < state.StartOffset {
		return
	}
	if w.recoverable[r.log] == nil {
		w.unobserved(func() { w.recoverable[r.log] = w.readAsAdopter(r.log, state) })
	}
	if !slices.Contains(w.recoverable[r.log], r) {
		w.violate("promised record %v is not among those that an adopter would get: %v", r, w.recoverable[r.log])
	}
}

func (w *world) readAsAdopter(log ids.Partition, state *logstate.State) (records []record) {
	end := w.bucket.salvage(log, state)
	for offset := state.StartOffset; offset < end; offset++ {
		if s := w.bucket.holder(log, state.Epochs, offset); s != nil {
			records = append(records, s.at(offset))
		}
	}
	var batches bytes.Buffer
	journal := w.view(state.Journal)
	segments, err := journal.Tail(context.Background(), tailOf(log, state), end)
	for i := 0; i < len(segments) && err == nil; i++ {
		_, err = journal.Copy(context.Background(), &batches, segments[i])
	}
	if err != nil {
		w.violate("the tail of %s cannot be read: %v", log, err)
	}
	return append(records, w.decode(batches.Bytes())...)
}

func (w *world) decode(batches []byte) (records []record) {
	decoded, err := testlog.Decode(batches)
	for _, d := range decoded {
		if records = append(records, w.written[d.Value[0]]); w.written[d.Value[0]].offset != d.Offset {
			err = fmt.Errorf("%v is at offset %d", w.written[d.Value[0]], d.Offset)
		}
	}
	if err != nil {
		w.violate("a tail is misread: %v", err)
	}
	return records
}

// noteTailObject is called when an object of a journal is written.
func (w *world) noteTailObject(key string, body []byte) {
	delete(w.views, journalID(strings.Split(key, "/")[1]))
	var fence struct{ Fenced []tail.Log }
	_ = json.NewDecoder(bytes.NewReader(body)).Decode(&fence)
	for _, log := range fence.Fenced {
		w.fenced[log] = true
		w.happened["fence"]++
	}
	if w.freed[key] && !strings.Contains(key, "/pieces/") {
		w.happened["write to a freed number"]++
	}
	if strings.Contains(key, "/pieces/") {
		w.happened["piece"]++
	}
	if bytes.Contains(body, []byte(`"groups":`)) {
		w.hasGroups[journalID(strings.Split(key, "/")[1])] = true
	}
}

func (w *world) noteTailDelete(key string) {
	w.freed[key], w.mayHaveLost = true, true
	clear(w.views)
	w.happened[map[bool]string{true: "trim piece", false: "trim entry"}[strings.Contains(key, "/pieces/")]]++
}

// modelGroups has one offset, which is the number of its commit. Of two, the later one wins.
type modelGroups struct{ *modelDisk }

func (g modelGroups) OnChange(func())        {}
func (g modelGroups) Export() ([]byte, bool) { return []byte{g.commit}, g.commit > 0 }

func (g modelGroups) Import(offsets []byte, _ map[ids.Partition]int64, _ bool) (bool, error) {
	g.world.running.sawGroups = len(offsets) > 0
	if len(offsets) == 0 || offsets[0] <= g.commit {
		return false, nil
	}
	g.world.happened["groups adopted"]++
	g.commit = offsets[0]
	g.world.running.node.logs.groupsChanged()
	return true, nil
}

// checkGroupsFollow is called when a sidecar tries to write a state.
func (w *world) checkGroupsFollow(state *logstate.State) {
	if w.running.sawGroups && !state.Journal.IsZero() && !w.hasGroups[journalID(state.Owner)] {
		w.violate("an adopter's state is written before its journal has the groups' offsets")
	}
}

var modelBatchBytes = int64(len(testlog.Batch(0, 0, 0, []byte{0})))

type modelRange struct {
	*bytes.Reader
	next int64
	log  *modelLog
}

// Read is how batches get into an entry or a piece.
func (r modelRange) Read(p []byte) (int, error) {
	if r.next > r.log.synced && !r.log.closed {
		r.log.world.violate("offset %d of %s is shipped before it is synced", r.next-1, r.log.dir)
	}
	return r.Reader.Read(p)
}

func (r modelRange) NextOffset() int64 { return r.next }
func (modelRange) Close() error        { return nil }

func (d *modelDisk) read(local localLog, offset, maxBytes int64) (batchRange, error) {
	log := local.(*modelLog)
	if offsets := log.Offsets(); log.closed {
		return nil, localog.ErrClosed
	} else if offset < offsets.LocalStart || offset > offsets.End {
		return nil, localog.ErrOutOfRange
	}
	var batches []byte
	s := log.segments[slices.IndexFunc(log.segments, func(s *localSegment) bool { return offset < s.next() || s == log.active() })]
	for ; offset < s.next() && (batches == nil || int64(len(batches))+modelBatchBytes <= maxBytes); offset++ {
		r := s.records[offset-s.base]
		batches = append(batches, testlog.Batch(offset, r.epoch, 0, []byte{r.value})...)
	}
	return modelRange{bytes.NewReader(batches), offset, log}, nil
}

func (modelRemote) producersAt(context.Context, ids.Partition, logstate.State) ([]byte, error) {
	return nil, nil
}

func (r modelRemote) storeRecovered(
	_ context.Context, p ids.Partition, state logstate.State, download func(io.Writer) (int64, error),
) (int64, error) {
	var batches bytes.Buffer
	base := state.End()
	next, err := download(&batches)
	if err != nil {
		return base, err
	}
	s := &modelSegment{id: state.RecoveredSegmentID(p, base, next, nil), records: r.decode(batches.Bytes())}
	s.Summary = state.Summarize(localog.SegmentInfo{BaseOffset: base, NextOffset: next, Size: next - base, MaxTimestamp: -1})
	if err := r.store(s); err != nil {
		return base, err
	}
	r.happened["recover"]++
	return next, nil
}
