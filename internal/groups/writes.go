package groups

import (
	"fmt"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
)

// groupRecord is what the file holds of a group beside its offsets: enough to expire them after a restart.
type groupRecord struct {
	protocolType string
	emptySince   int64
}

// change is one step in a group's stored history. The file and then memory take the same changes in the same order.
type change struct {
	group string
	// drop removes the group and all of its offsets.
	drop   bool
	record groupRecord
	put    map[ids.Partition]storedOffset
	remove []ids.Partition
}

// write is a change on its way to the file, with the room that is reserved for it.
type write struct {
	change
	newOffsets    int
	reservedBytes int64
	done          chan struct{}
	err           error
}

func (w *write) wait() error {
	<-w.done
	return w.err
}

func (g *group) record() groupRecord {
	return groupRecord{protocolType: g.protocolType, emptySince: g.emptySince}
}

// saveIfChanged records, without waiting, that a stored group has gained its first member or lost its last.
// It is called again after each write, and at each check for expiry.
func (g *group) saveIfChanged() {
	if g.saved != nil && *g.saved != g.record() && g.writes == 0 {
		g.enqueue(&write{})
	}
}

func (g *group) enqueue(w *write) *write {
	c := g.coordinator
	w.group, w.record, w.done = g.id, g.record(), make(chan struct{})
	g.writes++
	g.incoming += w.newOffsets
	c.offsetBytes += w.reservedBytes
	c.queue = append(c.queue, w)
	if !c.writing {
		c.writing = true
		c.writer.Go(c.writeQueue)
	}
	return w
}

// writeQueue puts all the writes that arrived during one write into the next, so that they share its syncs.
func (c *Coordinator) writeQueue() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for len(c.queue) > 0 {
		batch := c.queue
		c.queue = nil
		var changes []change
		save := c.file.append
		if !c.file.canAppend(c.maxFileSize()) {
			changes, save = c.snapshot(), c.file.rewrite
		}
		for _, w := range batch {
			changes = append(changes, w.change)
		}
		c.mu.Unlock()
		err := save(changes)
		if err != nil {
			err = fmt.Errorf("consumer groups' offsets cannot be saved in %q: %w", c.file.path, err)
			c.logFailure.Do(func() { c.log.Error("a write of consumer groups' offsets failed", "error", err) })
		}
		c.mu.Lock()
		for _, w := range batch {
			c.groups[w.group].finish(w, err)
		}
	}
	c.writing = false
}

// maxFileSize is at least twice the size of a snapshot, so that rewrites are rare.
func (c *Coordinator) maxFileSize() int64 {
	const slack, largestGroupRecord = 1 << 20, 2*maxNameBytes + 32
	return slack + 2*(c.offsetBytes+int64(len(c.groups))*largestGroupRecord)
}

// snapshot returns changes that recreate what is stored. They share the groups' maps of offsets, which writeQueue may
// read without the lock, since nothing else changes them.
func (c *Coordinator) snapshot() (changes []change) {
	for _, g := range c.groups {
		if g.saved != nil {
			changes = append(changes, change{group: g.id, record: *g.saved, put: g.offsets})
		}
	}
	return changes
}

func (g *group) finish(w *write, err error) {
	c := g.coordinator
	w.err = err
	defer close(w.done)
	g.writes--
	g.incoming -= w.newOffsets
	c.offsetBytes -= w.reservedBytes
	if err != nil {
		c.failedAt, c.failure = time.Now(), err
		if len(w.put) > 0 {
			c.failedCommits++
		}
		g.forgetIfNew()
		return
	}
	if len(w.put) > 0 {
		c.commits++
	}
	if g.moves(w.change) {
		c.onChange()
	}
	g.apply(w.change)
	g.saveIfChanged()
	g.forgetIfUnused()
}

func (g *group) apply(synced change) {
	if synced.drop {
		for partition := range g.offsets {
			g.removeOffset(partition)
		}
		g.saved = nil
		return
	}
	g.saved = new(synced.record)
	for partition, offset := range synced.put {
		g.removeOffset(partition)
		g.offsets[partition] = offset
		g.coordinator.offsetBytes += offsetBytes(partition, offset.Offset)
	}
	for _, partition := range synced.remove {
		g.removeOffset(partition)
	}
}

func (g *group) removeOffset(partition ids.Partition) {
	if offset, ok := g.offsets[partition]; ok {
		delete(g.offsets, partition)
		g.coordinator.offsetBytes -= offsetBytes(partition, offset.Offset)
	}
}
