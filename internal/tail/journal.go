// Package tail keeps, in the bucket, the records of hosted logs that are not yet in a tiered segment.
//
// A journal is a series of numbered entries, each created only if absent. Its owner's entries hold the new
// batches of many logs. A piece holds a longer range of one log, and counts only once an entry names it.
// An adopter's entry is a fence: the owner meets it at its next write, and gives up the logs that it names.
//
// Fences, fillers and the owner's newest entry are never deleted. So a writer that was paused for any length of
// time finds its next number taken if anyone else has written meanwhile.
//
// Load, Refresh, Append and Fence must not run at the same time as each other. The rest is safe for concurrent use.
package tail

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/store"
)

// Prefix is where all journals lie. No topic can have its name.
const Prefix = "!tail/"

const (
	// loadAttempts is how often a listing is repeated because an entry in it was trimmed before it was read.
	loadAttempts = 10
	// honouredFences is how many fences an entry lists. An adopter whose fence is not listed writes another.
	honouredFences = 8
)

// Options are what the journals of a process share.
type Options struct {
	Bucket store.Bucket
	// Keyring may be nil if nothing is encrypted. Encrypt and Compress apply to what is written.
	Keyring           *keyring.Keyring
	Encrypt, Compress bool
	// Now and InParallel may be nil. Tests set them, to choose the time and the order of requests.
	Now        func() time.Time
	InParallel func(count int, work func(i int) error) error
}

// WithDefaults fills in what is nil.
func (o Options) WithDefaults() Options {
	if o.Now == nil {
		o.Now = time.Now
	}
	if o.InParallel == nil {
		o.InParallel = func(count int, work func(int) error) error {
			indexes := make([]int, count)
			for i := range indexes {
				indexes[i] = i
			}
			return storeclient.InParallel(indexes, work)
		}
	}
	return o
}

// Journal is what one process knows of one journal.
type Journal struct {
	Options
	ID     ids.ID
	writer ids.ID

	// next is the number of this process's next entry, or 0 until it has claimed one.
	next int64
	// pending is that entry, if it may or may not have been written.
	pending *Draft

	mu      sync.Mutex
	loaded  bool
	entries map[int64]*entry
	runs    map[Log][]placedRun
	fenced  map[Log]bool
	honours []int64
	// top is the highest number that is taken, and newest the highest entry that is no fence or filler.
	top    int64
	newest *entry
	// othersWrote counts the times that another process's entry has become the newest.
	othersWrote int64
	fences      int64
	// oldestPiece has, for each log with pieces, the lowest offset at which one ends.
	oldestPiece  map[Log]int64
	piecesListed bool
}

// entry is an entry without its runs.
type entry struct {
	number, size int64
	index
	// permanent is true for a fence or a filler.
	permanent bool
	damage    error
	// hasRecords is true if any of its runs has a block.
	hasRecords bool
}

type placedRun struct {
	Run
	entry *entry
}

// Open makes no request.
func Open(id ids.ID, options Options) *Journal {
	return &Journal{
		Options: options.WithDefaults(), ID: id, writer: ids.NewID(), newest: new(entry),
		entries: map[int64]*entry{}, runs: map[Log][]placedRun{}, fenced: map[Log]bool{}, oldestPiece: map[Log]int64{},
	}
}

// List returns the id of each journal in the bucket.
func List(ctx context.Context, bucket store.Bucket) (journals []ids.ID, err error) {
	err = list(ctx, bucket, store.ListRequest{Prefix: Prefix, Shallow: true}, func(listing store.Listing) {
		for _, dir := range listing.Prefixes {
			if id, err := ids.ParseID(strings.Trim(strings.TrimPrefix(dir, Prefix), "/")); err == nil {
				journals = append(journals, id)
			}
		}
	})
	return journals, err
}

func list(ctx context.Context, bucket store.Bucket, request store.ListRequest, each func(store.Listing)) error {
	for {
		listing, err := bucket.List(ctx, request)
		if err != nil {
			return err
		}
		if each(listing); listing.Next == "" {
			return nil
		}
		request.Token = listing.Next
	}
}

// Dir is where the journal's objects lie.
func (j *Journal) Dir() string { return Prefix + j.ID.String() + "/" }

func (j *Journal) key(number int64) string { return fmt.Sprintf("%sjournal/%020d", j.Dir(), number) }

func (j *Journal) listEntries(ctx context.Context) (sizes map[int64]int64, err error) {
	sizes, prefix := map[int64]int64{}, j.Dir()+"journal/"
	err = list(ctx, j.Bucket, store.ListRequest{Prefix: prefix}, func(listing store.Listing) {
		for _, object := range listing.Objects {
			number, err := strconv.ParseInt(strings.TrimPrefix(object.Key, prefix), 10, 64)
			if err == nil && number > 0 && j.key(number) == object.Key {
				sizes[number] = object.Size
			}
		}
	})
	return sizes, err
}

// Load lists the journal, and reads the index of each entry that it has not seen.
func (j *Journal) Load(ctx context.Context) (err error) {
	read := map[int64]*entry{}
	for range loadAttempts {
		// An entry is trimmed only once a later one replaces it, and this listing may lack that one.
		if err = j.loadOnce(ctx, read); !errors.Is(err, store.ErrNotFound) {
			return err
		}
	}
	return errkind.Unavailable.Errorf("%s changes faster than it can be read: %w", j.Dir(), err)
}

func (j *Journal) loadOnce(ctx context.Context, read map[int64]*entry) error {
	sizes, err := j.listEntries(ctx)
	if err != nil {
		return err
	}
	numbers := slices.Sorted(maps.Keys(sizes))
	found, errs := make([]*entry, len(numbers)), make([]error, len(numbers))
	var unread []int
	j.mu.Lock()
	for i, number := range numbers {
		// A number that was trimmed may have been filled again.
		if e := cmp.Or(read[number], j.entries[number]); e != nil && e.size == sizes[number] && e.damage == nil {
			found[i] = e
		} else {
			unread = append(unread, i)
		}
	}
	j.mu.Unlock()
	err = j.InParallel(len(unread), func(n int) error {
		i := unread[n]
		found[i], errs[i] = j.readEntry(ctx, numbers[i], sizes[numbers[i]])
		return errs[i]
	})
	for _, i := range unread {
		if found[i] != nil && errs[i] == nil {
			read[numbers[i]] = found[i]
		}
	}
	if err != nil {
		return err
	}

	j.mu.Lock()
	defer j.mu.Unlock()
	j.forget(func(e *entry) bool { return sizes[e.number] != e.size || read[e.number] != nil })
	before := j.newest.number
	for _, e := range found {
		if read[e.number] == e {
			j.add(e, before)
		}
	}
	j.loaded = true
	return nil
}

func (j *Journal) readEntry(ctx context.Context, number, size int64) (*entry, error) {
	e, object := &entry{number: number, size: size}, store.Object{Key: j.key(number), Size: size}
	if size == int64(len(filler)) {
		e.permanent = true
		return e, nil
	}
	var err error
	e.index, err = readIndex(object, func(length int64) ([]byte, error) {
		return j.get(ctx, object.Key, size-length, length)
	})
	if errkind.DataLoss.Has(err) {
		e.damage, err = err, nil
	}
	e.permanent = len(e.Fenced) > 0
	return e, err
}

// add takes an entry. newestBefore is the newest that was known before its listing. The caller holds mu.
func (j *Journal) add(e *entry, newestBefore int64) {
	j.entries[e.number], j.top = e, max(j.top, e.number)
	for _, r := range e.Runs {
		j.runs[r.Log] = append(j.runs[r.Log], placedRun{r.Run, e})
		e.hasRecords = e.hasRecords || r.inline()
	}
	for _, log := range e.Fenced {
		j.fenced[log] = true
		j.fences++
	}
	// A fence below an entry may lie in a trimmed number, where a late delete could still remove it.
	if len(e.Fenced) > 0 && e.number > newestBefore && e.number > j.newest.number {
		j.honours = append(j.honours[max(len(j.honours)+1-honouredFences, 0):], e.number)
	}
	if !e.permanent && e.number > j.newest.number {
		if j.newest = e; e.Writer != j.writer {
			j.othersWrote++
		}
	}
	e.Runs, e.Fenced = nil, nil
}

// forget drops entries that are no longer in the bucket. The caller holds mu.
func (j *Journal) forget(gone func(*entry) bool) {
	count := len(j.entries)
	maps.DeleteFunc(j.entries, func(_ int64, e *entry) bool { return gone(e) })
	if len(j.entries) == count {
		return
	}
	for log, runs := range j.runs {
		j.runs[log] = slices.DeleteFunc(runs, func(r placedRun) bool { return j.entries[r.entry.number] != r.entry })
		if len(j.runs[log]) == 0 {
			delete(j.runs, log)
		}
	}
}

// Loaded reports whether a Load has succeeded.
func (j *Journal) Loaded() bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.loaded
}

// OthersWrote rises when an entry of another process is found: an earlier one, or one on a copy of the disk.
func (j *Journal) OthersWrote() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.othersWrote
}

// News rises when OthersWrote does, and when a fence is found.
func (j *Journal) News() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.othersWrote + j.fences
}

// Fenced reports whether an adoption has taken a log.
func (j *Journal) Fenced(log Log) bool {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.fenced[log]
}

// Damage names the oldest entry whose index cannot be read, if there is one.
func (j *Journal) Damage() error {
	j.mu.Lock()
	defer j.mu.Unlock()
	var oldest *entry
	for _, e := range j.entries {
		if e.damage != nil && (oldest == nil || e.number < oldest.number) {
			oldest = e
		}
	}
	if oldest == nil {
		return nil
	}
	return oldest.damage
}

// LastWrite returns when the newest entry was written, by its writer's clock, or the zero time.
func (j *Journal) LastWrite() time.Time {
	j.mu.Lock()
	defer j.mu.Unlock()
	if j.newest.WrittenMs == 0 {
		return time.Time{}
	}
	return time.UnixMilli(j.newest.WrittenMs)
}

// Extent says how far the journal has a log, from some offset on.
type Extent struct {
	// Stored is the offset up to which it has every record. Up to InPieces, they are all in pieces.
	Stored, InPieces int64
	// Last is the run that reaches furthest.
	Last Run
}

// Extent looks at a log from an offset on.
func (j *Journal) Extent(log Log, from int64) Extent {
	j.mu.Lock()
	defer j.mu.Unlock()
	runs := j.runs[log]
	e := Extent{Stored: reach(runs, from, holdsRecords), InPieces: reach(runs, from, Run.inPieces)}
	for _, r := range runs {
		if r.Next > e.Last.Next {
			e.Last = r.Run
		}
	}
	return e
}

func holdsRecords(r Run) bool { return r.inline() || r.inPieces() }

// reach returns the offset up to which the runs that count leave no gap. It sorts runs.
func reach(runs []placedRun, from int64, counts func(Run) bool) int64 {
	slices.SortStableFunc(runs, func(a, b placedRun) int { return cmp.Compare(a.Base, b.Base) })
	for _, r := range runs {
		if counts(r.Run) && r.Base <= from {
			from = max(from, r.Next)
		}
	}
	return from
}
