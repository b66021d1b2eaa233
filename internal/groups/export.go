package groups

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/tiercel/tiercel/internal/ids"
)

// OnChange sets the function that is called once a synced write has moved or removed an offset. It must not
// call the coordinator. A consumer that commits the same offsets again causes no call.
func (c *Coordinator) OnChange(changed func()) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.onChange = changed
}

// moves reports whether a change does more than renew offsets.
func (g *group) moves(c change) bool {
	for partition, offset := range c.put {
		if former, ok := g.offsets[partition]; !ok || former.Offset != offset.Offset {
			return true
		}
	}
	return c.drop || len(c.remove) > 0
}

// Export returns all synced offsets in the file's format, and whether there are any. The same offsets
// give the same bytes. It also works after Close.
func (c *Coordinator) Export() (offsets []byte, exist bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	changes := c.snapshot()
	slices.SortFunc(changes, func(a, b change) int { return cmp.Compare(a.group, b.group) })
	content, _ := encodeFile(changes)
	return content, len(changes) > 0
}

// Import takes over offsets that another sidecar has exported, or none if they are nil. It takes those for the
// partitions in ends, or with all every one, unless a later commit is here. Then it lowers each offset that is
// past its partition's end, since the records there were given up and others will get their offsets.
//
// It applies no limits, because refusing would send consumers back to the start.
func (c *Coordinator) Import(offsets []byte, ends map[ids.Partition]int64, all bool) (changed bool, err error) {
	exported := map[string]change{}
	if offsets != nil {
		if err := decodeFile(offsets, func(stored change) { exported[stored.group] = stored }); err != nil {
			return false, fmt.Errorf("a former owner's offsets of consumer groups: %w", err)
		}
	}
	c.mu.Lock()
	if c.closed {
		c.mu.Unlock()
		return false, ErrClosed
	}
	var writes []*write
	for id := range c.groups {
		// A group that is only here may have offsets to lower.
		if _, ok := exported[id]; !ok {
			exported[id] = change{}
		}
	}
	for id, stored := range exported {
		g := c.groups[id]
		var own map[ids.Partition]storedOffset
		if g != nil {
			own = g.offsets
		}
		put := merge(own, stored.put, ends, all)
		for partition := range ends {
			former, had := stored.put[partition]
			if _, replaced := put[partition]; had && !replaced && own[partition].Offset.Offset != former.Offset.Offset {
				c.log.Warn("a group committed here before the adoption, so its former offset is not used", "group", id,
					"partition", partition.String(), "former", former.Offset.Offset, "offset", own[partition].Offset.Offset)
			}
		}
		if len(put) == 0 {
			continue
		}
		if g == nil {
			g = c.addGroup(id)
			g.protocolType = stored.record.protocolType
		}
		writes = append(writes, g.enqueue(&write{change: change{put: put}}))
	}
	c.mu.Unlock()
	for _, w := range writes {
		err = errors.Join(err, w.wait())
	}
	return len(writes) > 0, err
}

// merge returns the offsets that Import must write for one group.
func merge(own, exported map[ids.Partition]storedOffset, ends map[ids.Partition]int64, all bool) map[ids.Partition]storedOffset {
	put := maps.Clone(exported)
	maps.DeleteFunc(put, func(partition ids.Partition, offset storedOffset) bool {
		_, adopted := ends[partition]
		existing, exists := own[partition]
		return !adopted && !all || exists && existing.committedAt >= offset.committedAt
	})
	for partition, end := range ends {
		offset, ok := put[partition]
		if !ok {
			offset, ok = own[partition]
		}
		if ok && offset.Offset.Offset > end {
			offset.Offset.Offset, offset.LeaderEpoch = end, -1
			// The former owner's journal still has the higher offset, which a later import must not bring back.
			offset.committedAt++
			if put == nil {
				put = map[ids.Partition]storedOffset{}
			}
			put[partition] = offset
		}
	}
	return put
}
