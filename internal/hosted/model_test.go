package hosted

// The model runs this package's real code, the real series of states and the real
// claim file for two or three sidecars. It stands in for the local log and for the
// copying of segments. Every call runs as a coroutine that pauses before each
// request, file operation and change of a local log. A seeded scheduler picks what
// goes on next and what fails, and the invariants are checked after every step.
//
//	go test ./internal/hosted -run TestModel -model.schedules 100000
//	go test ./internal/hosted -run TestModel -model.schedules 1 -model.seed 1234

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"iter"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/localog"
)

var (
	modelSchedules = flag.Uint64("model.schedules", 1000, "how many schedules TestModel runs")
	modelSeed      = flag.Uint64("model.seed", 1, "the seed of TestModel's first schedule")
)

const (
	modelPartitions = 2
	modelEvents     = 70
	// modelRetention is the size limit of the schedules that have one. A record is one byte.
	modelRetention = 4
)

func TestModel(t *testing.T) {
	var variants []*config.Live
	for _, set := range [][]string{
		{"log.local.retention.bytes=0"}, {"log.local.retention.bytes=3"},
		{"log.local.retention.bytes=0", fmt.Sprint("log.retention.bytes=", modelRetention)},
	} {
		variants = append(variants, openSettings(t, t.TempDir(), set...))
	}
	happened := map[string]int{}
	for seed := *modelSeed; seed < *modelSeed+*modelSchedules; seed++ {
		w := newWorld(seed, variants, happened, false)
		// The real catalog syncs its metadata to the disk, which is too slow for every schedule.
		if seed <= 60 || seed%200 == 0 {
			w.openReader(t)
		}
		if w.run(); w.violation != "" {
			t.Fatalf("%s\nseed %d, schedule number %d: %s", w.schedule(), seed, seed-*modelSeed+1, w.violation)
		}
	}
	// These seeds once lost a record, and lie beyond the usual run.
	for _, seed := range []uint64{5508, 39280, 51729} {
		w := newWorld(seed, variants, happened, false)
		w.run()
		require.Empty(t, w.violation, "seed %d", seed)
	}
	t.Log(happened)
	if *modelSchedules >= 1000 {
		for _, event := range []string{"append", "adopt", "release", "trim", "repair", "delete log", "late write"} {
			require.Positive(t, happened[event], "no schedule got as far as: %s", event)
		}
	}
}

// world is one schedule.
type world struct {
	random   *rand.Rand
	settings *config.Live
	// The chances that a request to the store, or an operation on the claim file, fails.
	storeFailures, fileFailures float64
	// Which of the rarer mishaps this schedule may have.
	mayRestore, mayDamage bool

	bucket  *modelBucket
	catalog *catalog.Catalog
	nodes   []*node
	backups []*modelDisk
	tasks   []*task
	// running is nil between steps.
	running *task

	ledger
	tailLedger
	trace    []traced
	happened map[string]int
}

type traced struct {
	format string
	args   []any
}

// node is a machine, with a sidecar that is always running.
type node struct {
	name string
	disk *modelDisk
	logs *Logs
	// statesAtStart were the newest when the process started.
	statesAtStart [modelPartitions]*logstate.State
	sawFailure    bool
}

// task is a call, or a background pass, in progress.
type task struct {
	node  *node
	name  string
	yield func(struct{}) bool
	step  func() (struct{}, bool)
	stop  func()
	// deleting is the name of the log that the task was asked to delete, if any.
	deleting *ids.Partition
	// sawGroups is true once an adoption has read a former owner's offsets.
	sawGroups bool
}

var errKilled = errors.New("the process was killed")

func newWorld(seed uint64, variants []*config.Live, happened map[string]int, withTail bool) *world {
	r := rand.New(rand.NewPCG(seed, 0))
	w := &world{
		random: r, settings: variants[r.IntN(len(variants))], happened: happened, ledger: newLedger(),
		storeFailures: []float64{0, 0.03, 0.12}[r.IntN(3)], fileFailures: []float64{0, 0, 0.02}[r.IntN(3)],
		mayRestore: r.IntN(2) == 0, mayDamage: r.IntN(4) == 0,
	}
	w.tailLedger = tailLedger{
		withTail: withTail, now: modelTime, fenced: map[tail.Log]bool{}, freed: map[string]bool{},
		hasGroups: map[ids.ID]bool{}, views: map[ids.ID]*tail.Reader{}, recoverable: map[ids.Partition][]record{},
	}
	w.bucket = newModelBucket(w)
	w.catalog = newCatalog(w.bucket, nil)
	_ = w.catalog.Ready(context.Background()) // The model's check cannot fail.
	for i := range 2 + r.IntN(2) {
		w.nodes = append(w.nodes, &node{name: string(rune('A' + i))})
		w.boot(w.nodes[i], newModelDisk())
	}
	return w
}

func (w *world) note(format string, args ...any) { w.trace = append(w.trace, traced{format, args}) }

func (w *world) schedule() string {
	var text strings.Builder
	for _, line := range w.trace {
		fmt.Fprintf(&text, "\n"+line.format, line.args...)
	}
	return text.String()
}

func (w *world) chance(p float64) bool { return w.random.Float64() < p }

// pause hands control back to the scheduler, and notes the step once it may go on.
func (w *world) pause(format string, args ...any) {
	if t := w.running; t != nil {
		if !t.yield(struct{}{}) {
			panic(errKilled)
		}
		w.note("    %s %s: "+format, append([]any{t.node.name, t.name}, args...)...)
	}
}

// boot kills a node's process, and starts another on the given disk.
func (w *world) boot(n *node, d *modelDisk) {
	w.tasks = slices.DeleteFunc(w.tasks, func(t *task) bool {
		if t.node == n {
			t.stop()
		}
		return t.node == n
	})
	d.attach(w)
	d.files.Before(func(op crashfs.Op) error {
		if w.running == nil {
			return nil
		}
		w.pause("%s %s", op.Kind, op.Path)
		w.changed = true
		if w.chance(w.fileFailures) {
			w.note("      fails")
			return errors.New("injected disk failure")
		}
		return nil
	})
	ls := newLogs(Options{Settings: w.settings, SidecarID: d.sidecarID, Log: slog.New(slog.DiscardHandler)}, w.tailOptions())
	if w.withTail {
		ls.Groups, ls.pieceBytes = modelGroups{d}, 3*modelBatchBytes
	}
	ls.work.Stop() // Passes run only as tasks.
	locked := map[ids.Partition]bool{}
	ls.catalog, ls.disk, ls.files, ls.remote = w.catalog, d, d.files, modelRemote{w}
	ls.lock = func(_ context.Context, name ids.Partition) (func(), error) {
		for locked[name] {
			if !w.running.yield(struct{}{}) {
				panic(errKilled)
			}
		}
		locked[name] = true
		return func() { locked[name] = false }, nil
	}
	ls.recoverLogs()
	*n = node{name: n.name, disk: d, logs: ls, statesAtStart: w.bucket.newest}
}

// start begins a task, unless the node is already running one of that name.
func (w *world) start(n *node, name string, call func(context.Context) error) *task {
	if i := slices.IndexFunc(w.tasks, func(t *task) bool { return t.node == n && t.name == name }); i >= 0 {
		return w.tasks[i]
	}
	t := &task{node: n, name: name}
	t.step, t.stop = iter.Pull(func(yield func(struct{}) bool) {
		defer func() {
			if cause := recover(); cause != nil && cause != any(errKilled) {
				w.violate("%s panics: %v", name, cause)
			}
		}()
		t.yield = yield
		w.note("%s starts %s", n.name, name)
		w.note("%s ends %s: %v", n.name, name, call(context.Background()))
	})
	w.tasks = append(w.tasks, t)
	return t
}

// advance runs a task for up to that many steps.
func (w *world) advance(t *task, steps int) {
	for more := true; more && steps > 0 && w.violation == ""; steps-- {
		w.running = t
		_, more = t.step()
		w.running = nil
		if w.check(); !more {
			w.tasks = slices.DeleteFunc(w.tasks, func(other *task) bool { return other == t })
		}
	}
}

func (w *world) run() {
	defer w.close()
	events := modelEvents
	if w.withTail {
		events *= 2
	}
	for i := 0; i < events && w.violation == ""; i++ {
		t := w.event()
		if t != nil && w.chance(0.7) {
			w.advance(t, 200)
		} else if t != nil {
			w.advance(t, 1+w.random.IntN(12))
		}
		w.check()
	}
	w.settle()
}

func (w *world) close() {
	for _, t := range w.tasks {
		t.stop()
	}
	w.catalog.Close()
	w.closeReader()
}

// event lets one thing happen, and returns the task that is to run, if any.
func (w *world) event() *task {
	p := ids.Partition{Topic: "t"}
	if w.chance(0.1) {
		p.Number = 1
	}
	// Most events happen where the log is.
	n := w.nodes[w.random.IntN(len(w.nodes))]
	for tries := 3; tries > 0 && !n.owns(p); tries-- {
		n = w.nodes[w.random.IntN(len(w.nodes))]
	}
	anyNode, l := w.nodes[w.random.IntN(len(w.nodes))], n.logs.find(p)
	// A backup is at its most dangerous while a write is unresolved.
	if w.mayRestore && l != nil && !l.claim.Load().Proposed.IsZero() && w.chance(0.3) {
		w.backUp(n)
	}
	if w.withTail {
		if t, chosen := w.tailEvent(n, anyNode, p); chosen {
			return t
		}
	}
	switch pick := w.random.IntN(100); {
	case pick < 26:
		return w.append(n, p, w.chance(0.15))
	case pick < 39:
		return w.roll(n, p)
	case pick < 57 && l != nil:
		return w.start(n, "pass of "+l.local.Dir(), l.pass)
	case pick < 59 && l != nil:
		return w.start(n, "watch of "+l.local.Dir(), l.watch)
	case pick < 73 && len(w.tasks) > 0:
		return w.tasks[w.random.IntN(len(w.tasks))]
	case pick < 73:
	case pick < 78:
		return w.deleteRecords(n, p)
	case pick < 80:
		return w.deleteLog(n, p)
	case pick < 84:
		return w.adopt(anyNode, p)
	case pick < 88:
		w.bucket.landLateWrite()
	default:
		w.mishap(n, anyNode)
	}
	return nil
}

func (n *node) owns(p ids.Partition) bool {
	l, _ := n.logs.Hosted(p)
	return l != nil
}

func (w *world) mishap(n, other *node) {
	switch pick := w.random.IntN(12); {
	case pick < 2:
		w.note("%s is killed", n.name)
		w.boot(n, n.disk.clone())
	case pick < 4:
		w.note("%s loses power", n.name)
		w.boot(n, n.disk.afterPowerLoss(w.random))
	case pick < 5 && w.chance(0.5):
		w.note("%s loses its disk", other.name)
		w.boot(other, newModelDisk())
		w.excuseLostRecords()
	case pick < 6 && w.mayRestore:
		w.backUp(n)
	case pick < 10 && len(w.backups) > 0:
		i := max(w.random.IntN(len(w.backups)), w.random.IntN(len(w.backups)))
		w.note("%s gets backup %d", other.name, i)
		w.forked = true
		w.boot(other, w.backups[i].clone())
		w.excuseLostRecords()
	case w.mayDamage:
		w.damage(n)
	}
}

func (w *world) backUp(n *node) {
	w.note("backup %d is taken of %s", len(w.backups), n.name)
	w.backups = append(w.backups, n.disk.clone())
}

// damage breaks the bucket's copy of a segment that is also on a disk, and perhaps that one too.
func (w *world) damage(n *node) {
	local := n.disk.logs[0]
	if local == nil || slices.ContainsFunc(w.tasks, func(t *task) bool { return t.node == n }) {
		return
	}
	for _, s := range w.bucket.segments {
		if s.id.TopicID == local.topicID && s.id.Number == 0 && s.BaseOffset == local.segments[0].base {
			w.damaged, s.broken, local.segments[0].broken = true, true, w.chance(0.5)
			w.note("the indexes of segment %d are lost; on %s it is damaged: %v",
				s.BaseOffset, n.name, local.segments[0].broken)
		}
	}
}

func (w *world) append(n *node, p ids.Partition, buffered bool) *task {
	w.values++
	value := w.values
	return w.start(n, fmt.Sprintf("append of %d to %s", value, p), func(ctx context.Context) error {
		_, err := n.logs.Append(ctx, p, []byte{value}, localog.AppendOptions{Buffered: buffered})
		if err == nil && !buffered {
			w.acknowledge(n, w.written[value])
			if waitsForBucket(w.settings.Topic(p.Topic)) {
				w.promise(w.written[value])
			}
		}
		return err
	})
}

func (w *world) roll(n *node, p ids.Partition) *task {
	return w.start(n, "roll of "+p.String(), func(ctx context.Context) error {
		_, err := n.logs.Roll(ctx, p)
		return err
	})
}

func (w *world) deleteRecords(n *node, p ids.Partition) *task {
	l, _ := n.logs.Hosted(p)
	if l == nil {
		return nil
	}
	offsets := l.Offsets()
	before := offsets.Start + w.random.Int64N(offsets.End-offsets.Start+1)
	return w.start(n, fmt.Sprintf("delete of %s before %d", p, before), func(ctx context.Context) error {
		w.deletedBefore[l.Partition] = max(w.deletedBefore[l.Partition], before)
		_, err := n.logs.DeleteRecords(ctx, p, before)
		return err
	})
}

func (w *world) deleteLog(n *node, p ids.Partition) *task {
	t := w.start(n, "delete of "+p.String(), func(ctx context.Context) error { return n.logs.Delete(ctx, p) })
	t.deleting = &p
	return t
}

func (w *world) adopt(n *node, p ids.Partition) *task {
	return w.start(n, "adoption of "+p.String(), func(ctx context.Context) error {
		before := n.logs.find(p)
		offsets, err := n.logs.Adopt(ctx, p, AdoptOptions{})
		if l := n.logs.find(p); err == nil && l != before && w.running.node.disk.createdBy[p.Number] == w.running {
			w.happened["adopt"]++
			if epochs := l.state().Epochs; offsets.End < epochs[len(epochs)-1].Offset {
				w.violate("the adoption reports end %d, and its epochs are %v", offsets.End, epochs)
			}
		}
		return err
	})
}

// settle ends the failures, and checks that the log then works again.
func (w *world) settle() {
	w.storeFailures, w.fileFailures = 0, 0
	for len(w.bucket.late) > 0 {
		w.bucket.landLateWrite()
	}
	for i := 0; len(w.tasks) > 0 && w.violation == ""; i++ {
		if w.advance(w.tasks[i%len(w.tasks)], 200); i > 1000 {
			w.violate("the tasks are deadlocked")
		}
	}
	n, p := w.nodes[0], ids.Partition{Topic: "t"}
	w.note("the failures end, and %s takes the log", n.name)
	w.boot(n, n.disk.clone())
	w.advance(w.adopt(n, p), 2000)
	w.advance(w.append(n, p, false), 200)
	w.advance(w.roll(n, p), 200)
	for _, n := range w.nodes {
		for number := range int32(modelPartitions) {
			if l := n.logs.find(ids.Partition{Topic: "t", Number: number}); l != nil {
				w.advance(w.start(n, "last pass", l.pass), 2000)
			}
		}
	}
	w.checkIdentity()
	// A restored disk or a damaged segment may need an operator. So does a directory
	// whose creation was cut short, and whose id has since been deleted.
	last, state, l := w.written[w.values], w.bucket.newest[0], n.logs.find(p)
	leftAlone := l != nil && l.state() == nil && state.HasDeleted(l.Partition.TopicID)
	if !w.forked && !w.damaged && !leftAlone && (last.value == 0 || !state.Live() || state.End() != last.offset+1) {
		w.violate("the last record has not been tiered")
	}
}
