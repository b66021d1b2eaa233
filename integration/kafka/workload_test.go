package kafka_test

import (
	"cmp"
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
)

// workload writes to one topic at random, and remembers what became of each record.
type workload struct {
	cluster *cluster
	topic   string
	random  *rand.Rand
	keys    int

	// written has every acknowledged record, and visible those that are committed or in no transaction.
	written, visible []record
	// open has the records of each open transaction, by transactional id.
	open map[string][]record
}

func newWorkload(c *cluster, topic string, random *rand.Rand) *workload {
	return &workload{cluster: c, topic: topic, random: random, keys: 5 + random.IntN(60), open: map[string][]record{}}
}

// run takes random steps. Transactions overlap, and their ids return, so that one producer id both
// aborts and commits.
func (w *workload) run(steps int) {
	for range steps {
		id := fmt.Sprint(w.topic, "-", w.random.IntN(3))
		switch choice := w.random.IntN(10); {
		case choice < 2:
			w.produce("", 1+w.random.IntN(12))
		case choice < 5 || w.open[id] == nil:
			w.produce(id, 1+w.random.IntN(8))
		default:
			w.end(id, w.random.IntN(2) == 0)
		}
	}
}

// produce writes records in the transaction of that id, or in none if the id is empty.
func (w *workload) produce(id string, count int) {
	codecs := []string{"none", "none", "gzip", "snappy", "lz4", "zstd"}
	options := []string{"batch=2048", "codec=" + codecs[w.random.IntN(len(codecs))]}
	// Records with keys of their own outlive compaction.
	if w.random.IntN(4) > 0 {
		options = append(options, fmt.Sprint("keys=", w.keys))
	}
	if id != "" {
		options = append(options, "transaction="+id)
	}
	records := w.cluster.produce(w.topic, count, 200+w.random.IntN(1300), options...)
	w.written = append(w.written, records...)
	if id == "" {
		w.visible = append(w.visible, records...)
	} else {
		w.open[id] = append(w.open[id], records...)
	}
}

func (w *workload) end(id string, commit bool) {
	if commit {
		w.cluster.do("commit", id)
		w.visible = append(w.visible, w.open[id]...)
	} else {
		w.cluster.do("abort", id)
	}
	delete(w.open, id)
}

// endAll ends every transaction, because the cleaner stops at the first one that is open.
func (w *workload) endAll() {
	for _, id := range slices.Sorted(maps.Keys(w.open)) {
		w.end(id, w.random.IntN(2) == 0)
	}
}

// anchor writes a record that compaction keeps. If the offsets just before an open transaction were
// compacted away, Kafka's read_committed consumer would never reach the end that Kafka reports.
func (w *workload) anchor() {
	records := w.cluster.produce(w.topic, 1, 100)
	w.written, w.visible = append(w.written, records...), append(w.visible, records...)
}

// awaitMarkers waits until the log has the marker of every transaction that has ended.
func (w *workload) awaitMarkers() {
	await(w.cluster.t, "the markers of "+w.topic, func() error {
		producers := strings.Join(w.cluster.do("producers", w.topic, "1"), "\n")
		open := strings.Count(producers, "currentTransactionStartOffset=OptionalLong[")
		return errUnless(open == len(w.open), producers)
	})
}

// permitted returns every record that a reader may see, in order, as if nothing had been compacted.
func (w *workload) permitted(isolation string) []record {
	if isolation == uncommitted {
		return w.written
	}
	records := slices.Clone(w.visible)
	slices.SortFunc(records, func(a, b record) int { return cmp.Compare(a.offset, b.offset) })
	for _, open := range w.open {
		records = slices.DeleteFunc(records, func(r record) bool { return r.offset > open[0].offset })
	}
	return records
}
