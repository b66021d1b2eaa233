package hosted

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/metadata"
)

// place is an offset of a log.
type place struct {
	log    ids.Partition
	offset int64
}

func (p place) String() string { return fmt.Sprintf("offset %d of %s", p.offset, p.log) }

// record has a value that no other has.
type record struct {
	place
	epoch int32
	value byte
}

func (r record) String() string { return fmt.Sprintf("%d (%v, epoch %d)", r.value, r.place, r.epoch) }

// ledger is what the clients of a schedule have been told, or have asked for.
type ledger struct {
	values  byte
	written map[byte]record
	// acknowledged has the records that must not be lost.
	acknowledged  []record
	deletedBefore map[ids.Partition]int64
	// read has what readers of the bucket have seen, and readEnd how far each log has reached.
	read    map[place]byte
	readEnd map[ids.Partition]int64
	// forked is true once a backup has been restored, and damaged once a segment has been.
	forked, damaged bool
	// changed is true if the bucket or a local log has changed since the last check.
	changed   bool
	violation string

	// reader is a real catalog, in the schedules that have one.
	reader      *catalog.Catalog
	closeReader func()
}

func newLedger() ledger {
	return ledger{
		written: map[byte]record{}, deletedBefore: map[ids.Partition]int64{},
		read: map[place]byte{}, readEnd: map[ids.Partition]int64{}, closeReader: func() {},
	}
}

func (w *world) violate(format string, args ...any) {
	if w.violation == "" {
		w.violation = fmt.Sprintf(format, args...)
	}
}

func (w *world) acknowledge(n *node, r record) {
	w.happened["append"]++
	w.acknowledged, w.changed = append(w.acknowledged, r), true
	s := n.statesAtStart[r.log.Number]
	if s.Live() && s.TopicID == r.log.TopicID && s.Epoch() > r.epoch && !n.sawFailure {
		w.violate("%s acknowledges %v, though the log was adopted before it started and the store works", n.name, r)
	}
}

func (w *world) check() {
	for _, t := range w.tasks {
		if t.deleting == nil {
			continue
		}
		if local := t.node.disk.logs[t.deleting.Number]; local != nil {
			w.acknowledged = slices.DeleteFunc(w.acknowledged, func(r record) bool {
				return r.log.TopicID == local.topicID && r.log.Name() == *t.deleting
			})
		}
	}
	if w.withTail {
		w.checkTails()
	}
	if !w.changed {
		return
	}
	w.changed = false
	w.acknowledged = slices.DeleteFunc(w.acknowledged, w.deletedOrGivenUp)
	for _, r := range w.acknowledged {
		if !w.safe(r) && !slices.Contains(w.promised, r) {
			w.violate("acknowledged record %v is lost", r)
		}
	}
	if w.bucket.changed {
		w.bucket.changed = false
		w.checkReaders()
	}
}

// checkIdentity is called when every owner has had a pass with no failure.
func (w *world) checkIdentity() {
	topic, err := w.catalog.Topic(context.Background(), "t")
	for _, n := range w.nodes {
		for _, l := range n.logs.All() {
			s := w.bucket.newest[l.Partition.Number]
			// A log that is given up over its journal keeps the newest state, and has no more passes.
			owner := l.state() != nil && s != nil && l.state().WriteID == s.WriteID && !l.gone()
			if owner && (err != nil || s.Identity != topic.ID || int64(l.Partition.Number) >= topic.Partitions) {
				w.violate("%s has identity %s, and its topic is %+v: %v", l.Partition, s.Identity, topic, err)
			}
		}
	}
}

func (w *world) deletedOrGivenUp(r record) bool {
	if s := w.bucket.newest[r.log.Number]; s != nil && s.TopicID == r.log.TopicID {
		if epoch, _ := s.Epochs.At(r.offset); epoch > r.epoch {
			return true
		}
	}
	fenced := w.fenced[tail.Log{Topic: r.log.Topic, TopicID: r.log.TopicID, Partition: r.log.Number, Epoch: r.epoch}]
	return r.offset < w.deletedBefore[r.log] || fenced
}

// safe reports whether a record can be read from the bucket or from a sidecar that
// takes itself for the owner. Files that are only kept for an operator count where
// the record could not stay in the log: two copies of a disk were written to, a
// segment was damaged, or the log's delete landed late.
func (w *world) safe(r record) bool {
	state := w.bucket.newest[r.log.Number]
	if state.Live() && state.TopicID == r.log.TopicID && r.offset >= state.StartOffset && r.offset < state.End() {
		if s := w.bucket.holder(r.log, state.Epochs, r.offset); s != nil && s.at(r.offset) == r {
			return true
		}
	}
	keptCounts := w.forked || w.damaged || state.HasDeleted(r.log.TopicID)
	for _, n := range w.nodes {
		local, l := n.disk.logs[r.log.Number], n.logs.find(r.log.Name())
		if local.has(r) && (keptCounts || l != nil && !l.claim.Load().Lost && r.offset >= l.Offsets().Start) {
			return true
		}
		if keptCounts && slices.ContainsFunc(n.disk.kept, func(kept *modelLog) bool { return kept.has(r) }) {
			return true
		}
	}
	return false
}

// excuseLostRecords forgets the records whose only copy went with a disk.
func (w *world) excuseLostRecords() {
	w.acknowledged = slices.DeleteFunc(w.acknowledged, func(r record) bool { return !w.safe(r) })
}

// checkReaders reads every log from the bucket. It must have no hole, must never
// get shorter, and must never show two records at one offset.
func (w *world) checkReaders() {
	for number, state := range w.bucket.newest {
		if !state.Live() {
			continue
		}
		v := catalog.HostedView(ids.Partition{Topic: "t", Number: int32(number)}, state)
		w.readLog(v, func(offset int64) *modelSegment { return w.bucket.holder(v.Partition, v.History, offset) })
		if w.reader != nil {
			w.readThroughCatalog(v.Partition)
		}
	}
}

func (w *world) readLog(v catalog.View, holder func(offset int64) *modelSegment) {
	for offset := v.Start; offset < v.End; offset++ {
		s, at := holder(offset), place{v.Partition, offset}
		if s == nil {
			if !w.damaged {
				w.violate("the bucket has a hole at %v", at)
			}
			continue
		}
		if before, ok := w.read[at]; ok && before != s.at(offset).value {
			w.violate("readers see both %d and %d at %v", before, s.at(offset).value, at)
		}
		w.read[at] = s.at(offset).value
	}
	if v.End < w.readEnd[v.Partition] {
		w.violate("readers saw %s end at %d, and now it ends at %d", v.Partition, w.readEnd[v.Partition], v.End)
	}
	w.readEnd[v.Partition] = v.End
}

func (w *world) openReader(t *testing.T) {
	dir := t.TempDir()
	meta, err := metadata.Open(metadata.Options{Path: filepath.Join(dir, "metadata.db")})
	require.NoError(t, err)
	w.reader = newCatalog(w.bucket, meta)
	w.closeReader = func() {
		w.reader.Close()
		require.NoError(t, meta.Close())
		require.NoError(t, os.RemoveAll(dir))
	}
}

func (w *world) readThroughCatalog(p ids.Partition) {
	v, err := w.reader.View(context.Background(), p.Name(), true)
	if err != nil || v.Partition != p {
		w.violate("the catalog finds %v in place of %v: %v", v.Partition, p, err)
		return
	}
	w.readLog(v, func(offset int64) *modelSegment {
		found, err := w.reader.Locate(context.Background(), v, offset)
		if err != nil {
			return nil
		}
		return w.bucket.segment(found.ID)
	})
}

// wanted reports whether the newest state still has a segment's offsets in the log.
func (w *world) wanted(last record) bool {
	state := w.bucket.newest[last.log.Number]
	return state.Live() && state.TopicID == last.log.TopicID && !w.deletedOrGivenUp(last) && last.offset < state.End()
}

// checkRelease is called before a local segment goes for another reason than a delete.
func (w *world) checkRelease(local *localSegment) {
	w.happened["release"]++
	last := local.records[len(local.records)-1]
	sound := func(s *modelSegment) bool { return s.whole() && slices.Equal(s.records, local.records) }
	// After damage, a second holder of the segment may be copying it again at this moment.
	repairing := w.damaged && w.onSomeDisk(local)
	if w.wanted(last) && !slices.ContainsFunc(w.bucket.segments, sound) && !repairing {
		w.violate("local segment %d goes, and the bucket has no sound copy of %v", local.base, local.records)
	}
}

// checkRemoval is called before a segment goes from the bucket.
func (w *world) checkRemoval(s *modelSegment) {
	last := s.records[len(s.records)-1]
	if w.wanted(last) && w.read[last.place] == last.value && !w.onSomeDisk(&localSegment{records: s.records}) {
		w.violate("segment %d goes from the bucket, and no disk has a sound copy of %v", s.BaseOffset, s.records)
	}
}

// onSomeDisk reports whether there is another sound local segment with the same records.
func (w *world) onSomeDisk(segment *localSegment) bool {
	for _, n := range w.nodes {
		for _, log := range slices.Concat(n.disk.logs[:], n.disk.kept) {
			if log != nil && slices.ContainsFunc(log.segments, func(s *localSegment) bool {
				return s != segment && !s.broken && slices.Equal(s.records, segment.records)
			}) {
				return true
			}
		}
	}
	return false
}

// checkProposal is called when a sidecar tries to write a state.
func (w *world) checkProposal(name ids.Partition, state *logstate.State) {
	name.TopicID = state.TopicID
	w.checkGroupsFollow(state)
	if state.StartOffset > w.deletedBefore[name] {
		// Nobody has asked for this, so it must be retention.
		end, limit := w.running.node.disk.logs[name.Number].Offsets().End, w.settings.Topic("t").RetentionBytes
		if limit < 0 || end-state.StartOffset < limit {
			w.violate("a log that ends at %d is made to start at %d", end, state.StartOffset)
		}
		w.deletedBefore[name] = state.StartOffset
	}
}
