package hosted

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/localog"
)

// modelDisk keeps the promises of package localog, whose own tests crash it.
// The claims are real files, on a filesystem that loses what was not synced.
type modelDisk struct {
	world     *world
	sidecarID string
	files     *crashfs.FS
	logs      [modelPartitions]*modelLog
	createdBy [modelPartitions]*task
	kept      []*modelLog
	created   int
	commit    byte
}

func newModelDisk() *modelDisk {
	return &modelDisk{sidecarID: ids.NewID().String(), files: crashfs.New()}
}

func (d *modelDisk) attach(w *world) {
	d.world, w.changed = w, true
	for _, log := range d.logs {
		if log != nil {
			log.world = w
		}
	}
}

func (d *modelDisk) clone() *modelDisk {
	c := *d
	c.files, c.kept = d.files.Kill(), slices.Clone(d.kept)
	for i, log := range d.logs {
		c.logs[i] = log.clone()
	}
	return &c
}

func (d *modelDisk) afterPowerLoss(random *rand.Rand) *modelDisk {
	c := d.clone()
	c.files = d.files.PowerLoss(0.5, random)
	for _, log := range c.logs {
		if log != nil {
			active := log.active()
			active.records = active.records[:log.synced-active.base]
		}
	}
	return c
}

func (d *modelDisk) Partitions() (all []localog.Partition) {
	for _, log := range d.logs {
		if log != nil {
			all = append(all, log.partition)
		}
	}
	return all
}

func (d *modelDisk) open(p localog.Partition) (localLog, error) {
	if d.logs[p.Index] == nil {
		return nil, localog.ErrNotFound
	}
	return d.logs[p.Index], nil
}

func (d *modelDisk) create(p localog.Partition, origin localog.Origin) (localLog, error) {
	d.world.pause("create %s at %d", p, origin.FirstOffset)
	if d.logs[p.Index] != nil {
		return nil, localog.ErrExists
	}
	d.created++
	log := &modelLog{
		world: d.world, partition: p, topicID: origin.TopicID, dir: fmt.Sprintf("/%s.%d", p, d.created),
		start: origin.StartOffset, synced: origin.FirstOffset, segments: []*localSegment{{base: origin.FirstOffset}},
	}
	// The directory appears in one step, which cannot fail.
	running := d.world.running
	d.world.running = nil
	_ = d.files.Mkdir(log.dir)
	root, _ := d.files.Open("/", 0)
	_ = root.Sync()
	d.world.running, d.logs[p.Index], d.createdBy[p.Index] = running, log, running
	return log, nil
}

func (d *modelDisk) Delete(p localog.Partition) error {
	if log := d.logs[p.Index]; log != nil {
		d.world.pause("remove %s", log.dir)
		log.closed, d.logs[p.Index], d.world.changed = true, nil, true
	}
	return nil
}

func (d *modelDisk) keepFiles(p localog.Partition) error {
	if log := d.logs[p.Index]; log != nil {
		d.world.pause("keep the files of %s", log.dir)
		d.kept = append(d.kept, log.clone())
	}
	return nil
}

type localSegment struct {
	base    int64
	records []record
	broken  bool
}

func (s *localSegment) next() int64 { return s.base + int64(len(s.records)) }

type modelLog struct {
	world     *world
	partition localog.Partition
	topicID   ids.ID
	dir       string
	closed    bool
	// synced is the offset up to which a power loss leaves the log.
	start, synced int64
	epochs        []localog.EpochStart
	segments      []*localSegment
}

func (l *modelLog) clone() *modelLog {
	if l == nil {
		return nil
	}
	c := *l
	c.epochs, c.segments = slices.Clone(l.epochs), nil
	for _, s := range l.segments {
		c.segments = append(c.segments, &localSegment{s.base, slices.Clone(s.records), s.broken})
	}
	return &c
}

func (l *modelLog) has(r record) bool {
	holds := func(s *localSegment) bool { return slices.Contains(s.records, r) }
	return l != nil && slices.ContainsFunc(l.segments, holds)
}

func (l *modelLog) active() *localSegment { return l.segments[len(l.segments)-1] }

// change pauses, and then makes a change unless the log has been deleted.
func (l *modelLog) change(what string, offset int64, change func()) error {
	if l.world.pause("%s %s %d", l.dir, what, offset); l.closed {
		return localog.ErrClosed
	}
	change()
	l.world.changed = true
	return nil
}

func (l *modelLog) Partition() localog.Partition   { return l.partition }
func (l *modelLog) TopicID() [16]byte              { return l.topicID }
func (l *modelLog) Dir() string                    { return l.dir }
func (l *modelLog) Epochs() []localog.EpochStart   { return slices.Clone(l.epochs) }
func (l *modelLog) SetConfig(localog.Config) error { return nil }
func (l *modelLog) RollIfDue() (bool, error)       { return false, nil }

func (l *modelLog) Err() error {
	if l.closed {
		return localog.ErrClosed
	}
	return nil
}

func (l *modelLog) Offsets() localog.Offsets {
	end := l.active().next()
	return localog.Offsets{Start: l.start, LocalStart: max(l.start, l.segments[0].base), HighWatermark: end, End: end}
}

var modelTime = time.Now()

func (l *modelLog) Segments() []localog.SegmentInfo {
	infos := make([]localog.SegmentInfo, len(l.segments))
	for i, s := range l.segments {
		infos[i] = localog.SegmentInfo{
			BaseOffset: s.base, NextOffset: s.next(), Size: int64(len(s.records)), MaxTimestamp: -1,
			LastWritten: modelTime, Sealed: s != l.active(), Synced: s != l.active(), LogPath: l.dir,
		}
	}
	return infos
}

func (l *modelLog) Append(value []byte, options localog.AppendOptions) (appended localog.Appended, err error) {
	err = l.change("append", int64(value[0]), func() {
		log := nameOf(l.partition)
		log.TopicID = l.topicID
		r := record{place: place{log, l.active().next()}, value: value[0]}
		if len(l.epochs) > 0 {
			r.epoch = l.epochs[len(l.epochs)-1].Epoch
		}
		l.active().records, l.world.written[r.value] = append(l.active().records, r), r
		if !options.Buffered {
			l.synced = r.offset + 1
		}
		appended = localog.Appended{BaseOffset: r.offset, LastOffset: r.offset}
	})
	return appended, err
}

func (l *modelLog) Sync() error {
	return l.change("sync to", l.active().next(), func() { l.synced = l.active().next() })
}

func (l *modelLog) Roll() (int64, error) {
	return 0, l.change("roll at", l.active().next(), func() {
		if l.synced = l.active().next(); len(l.active().records) > 0 {
			l.segments = append(l.segments, &localSegment{base: l.synced})
		}
	})
}

func (l *modelLog) StartEpoch(epoch int32) error {
	return l.change("start epoch", int64(epoch), func() {
		l.epochs = append(l.epochs, localog.EpochStart{Epoch: epoch, Offset: l.active().next()})
	})
}

func (l *modelLog) Truncate(offset int64) error { return l.RestartAt(offset, l.start) }

func (l *modelLog) RestartAt(first, start int64) error {
	return l.change("restart at", first, func() {
		l.start, l.synced, l.epochs, l.segments = start, first, nil, []*localSegment{{base: first}}
	})
}

func (l *modelLog) AdvanceStartOffset(offset int64) error {
	if offset > l.active().next() {
		return localog.ErrOutOfRange
	} else if offset <= l.start {
		return l.Err()
	}
	return l.change("start at", offset, func() {
		l.start, l.synced = offset, l.active().next()
		l.dropBefore(offset, func(*localSegment) {})
	})
}

func (l *modelLog) Release(offset int64) error {
	return l.change("release before", offset, func() { l.dropBefore(offset, l.world.checkRelease) })
}

func (l *modelLog) dropBefore(offset int64, check func(*localSegment)) {
	for len(l.segments) > 1 && l.segments[0].next() <= offset {
		check(l.segments[0])
		l.segments = l.segments[1:]
	}
}
