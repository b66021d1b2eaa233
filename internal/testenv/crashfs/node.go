package crashfs

import (
	"maps"
	"math/rand/v2"
	"slices"
	"time"
)

// tearBytes is the unit in which a write can be lost. It is far below a
// sector, so that the small batches of tests are torn too.
const tearBytes = 48

// node is a file or a directory: as it looks, as it was last synced, and the changes between.
type node struct {
	data, syncedData []byte // syncedData is replaced, never changed
	dataChanges      []dataChange
	modified         time.Time

	entries, syncedEntries map[string]*node // nil for a file
	nameChanges            []nameChange
}

func newDir() *node { return &node{entries: map[string]*node{}, syncedEntries: map[string]*node{}} }

type dataChange struct {
	position int64
	data     []byte
	truncate bool
}

func (c dataChange) apply(data []byte) []byte {
	end := int(c.position) + len(c.data)
	data = append(data, make([]byte, max(end-len(data), 0))...)
	if c.truncate {
		return data[:end]
	}
	copy(data[c.position:], c.data)
	return data
}

// nameChange is atomic.
type nameChange struct {
	add, drop string
	node      *node
}

func (c nameChange) apply(entries map[string]*node) {
	delete(entries, c.drop)
	if c.node != nil {
		entries[c.add] = c.node
	}
}

func (n *node) change(c dataChange) {
	n.data, n.dataChanges, n.modified = c.apply(n.data), append(n.dataChanges, c), time.Now()
}

func (n *node) sync() {
	n.syncedData, n.dataChanges = slices.Clone(n.data), nil
	n.syncedEntries, n.nameChanges = maps.Clone(n.entries), nil
}

func (n *node) used() int64 {
	size := int64(len(n.data))
	for _, child := range n.entries {
		size += child.used()
	}
	return size
}

// Kill returns a copy as the next process would find it: nothing is lost, and nothing more is synced.
func (f *FS) Kill() *FS {
	f.mu.Lock()
	defer f.mu.Unlock()
	return &FS{root: f.root.clone(map[*node]*node{}), capacity: f.capacity}
}

func (n *node) clone(seen map[*node]*node) *node {
	if n == nil || seen[n] != nil {
		return seen[n]
	}
	c := &node{data: slices.Clone(n.data), syncedData: n.syncedData, dataChanges: slices.Clone(n.dataChanges), modified: n.modified}
	seen[n] = c
	cloneAll := func(entries map[string]*node) map[string]*node {
		entries = maps.Clone(entries)
		for name, child := range entries {
			entries[name] = child.clone(seen)
		}
		return entries
	}
	c.entries, c.syncedEntries = cloneAll(n.entries), cloneAll(n.syncedEntries)
	for _, change := range n.nameChanges {
		change.node = change.node.clone(seen)
		c.nameChanges = append(c.nameChanges, change)
	}
	return c
}

// PowerLoss returns a copy in which each unsynced change, and each piece of an
// unsynced write, has survived with the given probability, in no order.
func (f *FS) PowerLoss(survival float64, random *rand.Rand) *FS {
	f.mu.Lock()
	defer f.mu.Unlock()
	return &FS{root: f.root.survivor(func() bool { return survival > 0 && random.Float64() < survival }), capacity: f.capacity}
}

func (n *node) survivor(survives func() bool) *node {
	s := &node{data: slices.Clone(n.syncedData), entries: maps.Clone(n.syncedEntries), modified: n.modified}
	for _, c := range n.dataChanges {
		if c.truncate && survives() {
			s.data = c.apply(s.data)
		}
		for i := 0; i < len(c.data); i += tearBytes {
			if survives() {
				s.data = dataChange{position: c.position + int64(i), data: c.data[i:min(i+tearBytes, len(c.data))]}.apply(s.data)
			}
		}
	}
	for _, c := range n.nameChanges {
		if survives() {
			c.apply(s.entries)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(s.entries)) {
		s.entries[name] = s.entries[name].survivor(survives)
	}
	s.sync()
	return s
}
