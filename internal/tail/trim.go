package tail

import (
	"cmp"
	"context"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/tiercel/tiercel/store"
)

const (
	// MaxAge is how long records stay in the journal before they move to a piece.
	MaxAge = time.Hour
	// Appends that wait for the bucket make many small entries, which a restart and an adoption must read.
	// Beyond these limits the oldest move to pieces, which adds at most one PUT for every four entries.
	maxEntries       = 1024
	maxEntriesPerLog = 4
)

func sortedLogs[V any](byLog map[Log]V) []Log {
	return slices.SortedFunc(maps.Keys(byLog), func(a, b Log) int {
		return cmp.Or(cmp.Compare(a.Topic, b.Topic), cmp.Compare(a.Partition, b.Partition), cmp.Compare(a.Epoch, b.Epoch),
			slices.Compare(a.TopicID[:], b.TopicID[:]))
	})
}

// Logs returns the logs of which the journal has entries or pieces.
func (j *Journal) Logs(ctx context.Context) ([]Log, error) {
	if err := j.findPieces(ctx); err != nil {
		return nil, err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	logs := maps.Clone(j.oldestPiece)
	for log := range j.runs {
		logs[log] = 0
	}
	return sortedLogs(logs), nil
}

// Plan says how the journal can be made shorter.
type Plan struct {
	// ForPieces has the logs whose records in the journal should move to pieces.
	ForPieces []Log
	// NeedsEntry is true if an entry with Carry would let others go.
	NeedsEntry bool
	// Replaceable has those others, once every log's tail is tiered, deleted or adopted.
	Replaceable []store.Object

	dead        []*entry
	carry       []logRun
	carryGroups bool
}

// use is what still depends on an entry.
type use struct {
	// logs have records that are nowhere else. spent are those whose records here are no longer needed.
	logs, spent []Log
	// runs name pieces or announce copies, and no later entry does.
	runs []logRun
}

// Plan makes no request. floors has, for each log, the offset before which the bucket's state shows
// every record as tiered or given up. A log that it lacks keeps everything.
func (j *Journal) Plan(floors map[Log]int64) (p Plan) {
	j.mu.Lock()
	defer j.mu.Unlock()
	uses := map[*entry]*use{}
	for _, e := range j.entries {
		if !e.permanent && e.damage == nil {
			uses[e] = new(use)
		}
	}
	holdsRecords := false
	for _, log := range sortedLogs(j.runs) {
		holdsRecords = noteUses(uses, log, j.runs[log], floors[log]) || holdsRecords
	}
	groups, forPieces := j.newestGroups(), map[Log]bool{}
	room, oldMs := max(maxEntries, maxEntriesPerLog*len(j.runs)), j.Now().Add(-MaxAge).UnixMilli()
	newestFirst := func(a, b *entry) int { return cmp.Compare(b.number, a.number) }
	for _, e := range slices.SortedFunc(maps.Keys(uses), newestFirst) {
		switch u := uses[e]; {
		case len(u.logs) > 0:
			// An entry that a log has to itself does not keep that log's tiered records for an hour.
			alone := len(u.spent) > 0 && len(slices.Compact(slices.Concat(u.logs, u.spent))) == 1
			if room--; room < 0 || e.WrittenMs <= oldMs || alone {
				for _, log := range u.logs {
					forPieces[log] = true
				}
			}
		case len(u.runs) == 0 && e != groups && e != j.newest:
			p.dead = append(p.dead, e)
		case len(u.spent) > 0:
			p.NeedsEntry, p.carry, p.carryGroups = true, append(p.carry, u.runs...), p.carryGroups || e == groups
			if !holdsRecords {
				p.Replaceable = append(p.Replaceable, j.objectOf(e))
			}
		}
	}
	p.ForPieces = sortedLogs(forPieces)
	return p
}

func (j *Journal) objectOf(e *entry) store.Object {
	return store.Object{Key: j.key(e.number), Size: e.size, Modified: time.UnixMilli(e.WrittenMs)}
}

// noteUses reports whether any of a log's records are still needed.
func noteUses(uses map[*entry]*use, log Log, runs []placedRun, floor int64) (needed bool) {
	inPieces := reach(runs, floor, Run.inPieces)
	slices.SortStableFunc(runs, func(a, b placedRun) int { return cmp.Compare(b.entry.number, a.entry.number) })
	var named []Run
	furthest := floor
	for _, r := range runs {
		repeats := func(later Run) bool {
			return later.Pieces == r.Pieces && later.Base <= max(r.Base, floor) && later.Next >= r.Next
		}
		switch u := uses[r.entry]; {
		case r.inline() && r.Next > inPieces:
			u.logs = append(u.logs, log)
		case r.inline():
			u.spent = append(u.spent, log)
		case r.inPieces() && r.Next > floor && !slices.ContainsFunc(named, repeats):
			named, u.runs = append(named, r.Run), append(u.runs, logRun{log, r.Run})
		case !r.inPieces() && r.Next > furthest:
			u.runs = append(u.runs, logRun{log, r.Run})
		}
		furthest, needed = max(furthest, r.Next), needed || holdsRecords(r.Run) && r.Next > floor
	}
	return needed
}

// newestGroups returns the entry whose offsets of consumer groups count, or nil. The caller holds mu.
func (j *Journal) newestGroups() (newest *entry) {
	for _, e := range j.entries {
		if e.Groups.Size > 0 && (newest == nil || e.number > newest.number) {
			newest = e
		}
	}
	return newest
}

// Carry repeats in a draft whatever keeps entries whose records are no longer needed.
func (j *Journal) Carry(ctx context.Context, d *Draft, floors map[Log]int64) error {
	p := j.Plan(floors)
	d.wanted, d.index.Runs = p.NeedsEntry, append(d.index.Runs, p.carry...)
	if !p.carryGroups || d.index.Groups.Size > 0 {
		return nil
	}
	offsets, err := j.Groups(ctx)
	if err != nil {
		return err
	}
	return d.SetGroups(offsets)
}

// Dead returns the entries and pieces that nothing needs, by floors as in Plan. Any process may delete them.
// While the journal has an owner, it leaves out the small entries with no records, which that owner trims.
func (j *Journal) Dead(ctx context.Context, floors map[Log]int64) ([]store.Object, error) {
	entries, pieces, err := j.dead(ctx, floors)
	var objects []store.Object
	owned := slices.ContainsFunc(slices.Collect(maps.Values(floors)), func(floor int64) bool { return floor < math.MaxInt64 })
	for _, e := range entries {
		if e.hasRecords || !owned {
			objects = append(objects, j.objectOf(e))
		}
	}
	for _, p := range pieces {
		j.notePiece(p.log, p.next)
		objects = append(objects, p.Object)
	}
	return objects, err
}

func (j *Journal) dead(ctx context.Context, floors map[Log]int64) ([]*entry, []piece, error) {
	pieces, err := j.deadPieces(ctx, floors)
	return j.Plan(floors).dead, pieces, err
}

// Trim deletes the entries and pieces that nothing needs.
func (j *Journal) Trim(ctx context.Context, floors map[Log]int64) error {
	entries, pieces, listErr := j.dead(ctx, floors)
	var keys []string
	for _, e := range entries {
		keys = append(keys, j.key(e.number))
	}
	for _, p := range pieces {
		keys = append(keys, p.Key)
	}
	deleted := make([]bool, len(keys))
	err := j.InParallel(len(keys), func(i int) error {
		err := j.Bucket.Delete(ctx, store.DeleteRequest{Key: keys[i]})
		deleted[i] = err == nil
		return err
	})
	gone := map[*entry]bool{}
	for i, e := range entries {
		gone[e] = deleted[i]
	}
	for i, p := range pieces {
		if !deleted[len(entries)+i] {
			j.notePiece(p.log, p.next)
		}
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.forget(func(e *entry) bool { return gone[e] })
	return cmp.Or(listErr, err)
}

// Replace is for a journal that another process owns. It writes the entry that lets the Replaceable
// ones go. It waits until no log needs the journal, since the entry makes a live owner check all its logs.
func (j *Journal) Replace(ctx context.Context, floors map[Log]int64) error {
	if len(j.Plan(floors).Replaceable) == 0 {
		return nil
	}
	return j.Append(ctx, func(d *Draft) error {
		d.index.WrittenMs = j.LastWrite().UnixMilli()
		return j.Carry(ctx, d, floors)
	})
}
