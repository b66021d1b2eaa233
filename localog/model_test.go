package localog

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/index"
)

type modelBatch struct {
	batch.Header
	data []byte
}

// model is what a log should hold. Its slice is never changed in place.
type model struct {
	batches    []modelBatch // those that were released too
	start, end int64
	localStart int64 // no record from here on may be missing
	durable    int64 // no record below this may be lost
	epoch      int32
}

func (m model) from(offset int64) []modelBatch {
	i := slices.IndexFunc(m.batches, func(b modelBatch) bool { return b.LastOffset() >= offset })
	if i < 0 {
		return nil
	}
	return m.batches[i:]
}

func (m model) cutAt(offset int64) []modelBatch {
	return slices.Clip(m.batches[:len(m.batches)-len(m.from(offset))])
}

func join(batches []modelBatch) (content []byte) {
	for _, b := range batches {
		content = append(content, b.data...)
	}
	return content
}

// driver does the same to a log and to a model. pick returns a number from 0 to n-1.
type driver struct {
	t    require.TestingT
	pick func(n int) int
	fs   *crashfs.FS
	opts Options
	log  *Log
	model
}

func newDriver(t require.TestingT, pick func(int) int) *driver {
	d := &driver{t: t, pick: pick, fs: crashfs.New()}
	d.opts = inMemory(d.fs, d.someConfig())
	d.opts.limits, d.opts.MaxOpenFiles = smallLimits, []int{1, 3, 100}[pick(3)]
	return d
}

func (d *driver) someConfig() Config {
	return configWith(func(c *Config) {
		c.SegmentBytes = []int64{4000, 1200, 1500, 1501, 9000}[d.pick(5)]
		c.IndexIntervalBytes = []int64{100, 0, 4096}[d.pick(3)]
	})
}

func (d *driver) open() {
	var err error
	d.opts.fs = d.fs
	d.log, err = Open(memDir, d.opts)
	require.NoError(d.t, err)
	d.epoch = currentEpoch(d.log.Epochs())
}

func (d *driver) between(low, high int64) int64 {
	if len(d.batches) > 0 && high-low > 1000 { // aim near a record, not into a gap
		return min(max(d.batches[d.pick(len(d.batches))].BaseOffset+int64(d.pick(3)), low), high)
	}
	return low + int64(d.pick(int(high-low)+1))
}

func (d *driver) appendBatches(follower bool) {
	var data []byte
	batches, next := slices.Clip(d.batches), d.end
	if follower {
		next += []int64{0, 0, 3, math.MaxInt32}[d.pick(4)]
		d.epoch += int32(d.pick(5) / 4)
	}
	first := next
	for range 1 + d.pick(3) {
		b := makeBatch(int64(d.pick(1000)), 1+d.pick(3), d.pick(100))
		stored := stamped(b, next, d.epoch)
		h, _ := batch.ParseHeader(stored)
		batches, next = append(batches, modelBatch{h, stored}), h.LastOffset()+1
		if follower {
			b = stored
		}
		data = append(data, b...)
	}
	opts, add := AppendOptions{Buffered: d.pick(3) > 0}, d.log.Append
	if follower {
		add = d.log.AppendAsFollower
	}
	got, err := add(data, opts)
	require.NoError(d.t, err)
	require.Equal(d.t, Appended{first, next - 1}, got)
	d.batches, d.end = batches, next
	if !opts.Buffered {
		d.durable = next
	}
}

func (d *driver) truncate() {
	offset := d.between(max(d.localStart-1, 0), d.end)
	if d.pick(2) == 0 {
		offset = max(d.end-int64(d.pick(8)), 0)
	}
	require.NoError(d.t, d.log.Truncate(offset))
	o := d.log.Offsets()
	if offset < d.end {
		d.batches, d.durable = d.cutAt(offset), o.End
	}
	// In a gap, the log may end anywhere after the last batch.
	require.LessOrEqual(d.t, o.End, offset)
	if n := len(d.batches); n > 0 {
		require.Greater(d.t, o.End, d.batches[n-1].LastOffset())
	}
	d.end, d.start, d.localStart = o.End, min(d.start, o.End), min(d.localStart, o.End)
	d.epoch = currentEpoch(d.log.Epochs())
}

func (d *driver) step() {
	switch n := d.pick(26); {
	case n < 12:
		d.appendBatches(false)
	case n < 15:
		d.appendBatches(true)
	case n < 17:
		d.truncate()
	case n == 17:
		base, err := d.log.Roll()
		require.NoError(d.t, err)
		require.Equal(d.t, d.end, base)
		d.durable = d.end
	case n == 18:
		require.NoError(d.t, d.log.Sync())
		d.durable = d.end
	case n == 19:
		require.NoError(d.t, d.log.Close())
		d.open()
		d.durable = d.end
	case n == 20:
		d.opts.Config = d.someConfig()
		require.NoError(d.t, d.log.SetConfig(d.opts.Config))
	case n == 21:
		offset := d.between(d.start, d.end)
		require.NoError(d.t, d.log.AdvanceStartOffset(offset))
		d.start, d.localStart = offset, max(d.localStart, offset)
	case n == 22:
		offset := d.between(d.localStart, d.end)
		require.NoError(d.t, d.log.Release(offset))
		d.localStart = offset
	case n == 23:
		d.epoch++
		require.NoError(d.t, d.log.StartEpoch(d.epoch))
	case n == 24 && d.pick(3) == 0:
		first := int64(d.pick(200))
		start := first / int64(1+d.pick(2))
		require.NoError(d.t, d.log.RestartAt(first, start))
		d.model = model{start: start, end: first, localStart: first, durable: first}
	}
}

// holds reports whether the log is the model, or a prefix of it that reaches durable.
func (m model) holds(l *Log, durable, localStart int64) error {
	o := l.Offsets()
	content, err := readFrom(l, o.LocalStart)
	m.batches = m.cutAt(o.End)
	switch {
	case err != nil:
		return err
	case o.End < durable || o.End > m.end:
		return fmt.Errorf("the log ends at %d, not from %d to %d", o.End, durable, m.end)
	case len(m.from(o.LocalStart)) < len(m.from(localStart)):
		return fmt.Errorf("the log starts at %d, after %d", o.LocalStart, localStart)
	case !bytes.Equal(content, join(m.from(o.LocalStart))):
		return fmt.Errorf("the batches from %d to %d differ", o.LocalStart, o.End)
	}
	epochs := l.Epochs()
	for _, b := range m.from(o.Start) {
		if got := currentEpoch(epochsBefore(epochs, b.LastOffset()+1)); got != b.LeaderEpoch {
			return fmt.Errorf("offset %d has epoch %d, and the history %v says %d", b.BaseOffset, b.LeaderEpoch, epochs, got)
		}
	}
	return nil
}

func (d *driver) checkRead() {
	o := d.log.Offsets()
	offset, opts := d.between(o.LocalStart, o.End), ReadOptions{MaxBytes: int64(d.pick(1500)), AtLeastOne: d.pick(2) == 0}
	want, wantNext := []byte(nil), offset
	segments := baseOffsets(d.log)
	segmentOf := func(b modelBatch) int { i, _ := slices.BinarySearch(segments, b.BaseOffset+1); return i }
	for i, b := range d.from(offset) {
		if segmentOf(b) != segmentOf(d.from(offset)[0]) || int64(len(want))+b.Size > opts.MaxBytes && (i > 0 || !opts.AtLeastOne) {
			break
		}
		want, wantNext = append(want, b.data...), b.LastOffset()+1
	}
	got, next, err := readOnce(d.log, offset, opts)
	require.NoError(d.t, err)
	require.True(d.t, bytes.Equal(want, got), "read at %d with %+v: %d bytes, want %d", offset, opts, len(got), len(want))
	require.Equal(d.t, wantNext, next)

	_, _, err = readOnce(d.log, []int64{o.LocalStart - 1, o.End + 1}[d.pick(2)], opts)
	require.ErrorIs(d.t, err, ErrOutOfRange)
}

func (d *driver) checkTimestamp() {
	timestamp, localStart := int64(d.pick(1010)), d.log.Offsets().LocalStart
	want := batch.Record{Offset: -1, Timestamp: -1}
	for _, b := range d.from(localStart) {
		for r := range batch.Records(b.data) {
			if want.Offset < 0 && r.Offset >= localStart && r.Timestamp >= timestamp {
				want = r
			}
		}
	}
	offset, found, err := d.log.OffsetForTimestamp(timestamp)
	require.NoError(d.t, err)
	require.Equal(d.t, [2]int64{want.Offset, want.Timestamp}, [2]int64{offset, found})
}

// checkFiles closes the log, and checks that each segment has the files that belong to its size and no others.
func checkFiles(t require.TestingT, l *Log) {
	require.NoError(t, l.Close())
	var want []string
	for _, s := range l.segments {
		require.False(t, s.indexDamaged.Load(), "an index of %s was wrong", s.stem)
		wide := l.isWide(s.Size)
		want = append(want, s.stem+logSuffix, s.stem+index.Format{Wide: wide}.Suffix(), s.stem+index.Format{Time: true, Wide: wide}.Suffix())
	}
	names, err := l.fs.List(l.dir)
	require.NoError(t, err)
	var got []string
	for _, name := range names {
		if name != checkpointFile && name != epochsFile && name != metadataFile {
			got = append(got, l.dir+"/"+name)
		}
	}
	require.ElementsMatch(t, want, got)
	require.Zero(t, l.Stats().OpenFiles)
}

func TestLogBehavesAsItsModel(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		random := rand.New(rand.NewPCG(rapid.Uint64().Draw(t, "crash seed"), 0))
		d := newDriver(t, func(n int) int { return rapid.IntRange(0, n-1).Draw(t, "pick") })
		d.open()
		defer func() { d.log.abandon() }()
		crash := func(lose func() *crashfs.FS, durable int64) {
			_, most := d.fs.OpenFiles()
			require.LessOrEqual(t, most, d.opts.MaxOpenFiles)
			d.fs = lose()
			d.log.abandon()
			d.open()
			require.NoError(t, d.holds(d.log, durable, d.localStart))
			d.end = d.log.Offsets().End
			d.batches, d.durable, d.localStart = d.cutAt(d.end), d.end, min(d.localStart, d.end)
		}
		t.Repeat(map[string]func(*rapid.T){
			"work": func(*rapid.T) {
				for range 1 + d.pick(6) {
					d.step()
				}
			},
			"kill":       func(*rapid.T) { crash(d.fs.Kill, d.end) },
			"power loss": func(*rapid.T) { crash(func() *crashfs.FS { return d.fs.PowerLoss(0.8, random) }, d.durable) },
			"": func(t *rapid.T) {
				require.NoError(t, d.holds(d.log, d.end, d.localStart))
				require.Equal(t, d.start, d.log.Offsets().Start)
				d.checkRead()
				d.checkTimestamp()
			},
		})
		checkFiles(t, d.log)
	})
}

// survives checks a log that crashed between two states of the model.
func survives(l *Log, before, after model) error {
	if start := l.Offsets().Start; start != before.start && start != after.start {
		return fmt.Errorf("the start offset is %d, neither %d nor %d", start, before.start, after.start)
	}
	durable, localStart := min(before.durable, after.durable), max(before.localStart, after.localStart)
	asBefore, asAfter := before.holds(l, durable, localStart), after.holds(l, durable, localStart)
	if asBefore != nil && asAfter != nil {
		return errors.Join(asBefore, asAfter)
	}
	return nil
}
