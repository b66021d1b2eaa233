package groups

import (
	"time"

	"github.com/tiercel/tiercel/internal/ids"
)

// expire removes the offsets that have been unused for the retention time, and the groups that are left with nothing.
func (c *Coordinator) expire() {
	c.setAlarm(&c.expiry, expiryInterval, c.expire)
	for _, g := range c.groups {
		// A commit that is being written may renew an offset that looks expired.
		if g.writes > 0 {
			continue
		}
		expired := g.expiredOffsets(time.Now().UnixMilli(), c.retention().Milliseconds())
		if len(expired) > 0 {
			c.log.Info("a consumer group's offsets expired", "group", g.id, "offsets", len(expired))
		}
		switch {
		case g.state == Empty && g.saved != nil && len(expired) == len(g.offsets):
			g.enqueue(&write{change: change{drop: true}})
		case len(expired) > 0:
			g.enqueue(&write{change: change{remove: expired}})
		default:
			g.saveIfChanged()
			g.forgetIfUnused()
		}
	}
}

func (g *group) expiredOffsets(now, retention int64) (expired []ids.Partition) {
	if g.state != Empty && g.state != Stable {
		return nil
	}
	subscribed, newest := g.subscriptions(), g.newestCommits()
	for partition, offset := range g.offsets {
		// A subscription does not keep the offsets of a topic whose name has passed to another.
		if subscribed(partition.Topic) && partition.TopicID == newest[partition.Topic].TopicID {
			continue
		}
		lastUsed := offset.committedAt
		if g.protocolType != "" {
			lastUsed = max(lastUsed, g.emptySince)
		}
		if offset.expiresAt == 0 && now-lastUsed >= retention || offset.expiresAt != 0 && now >= offset.expiresAt {
			expired = append(expired, partition)
		}
	}
	return expired
}

// newestCommits returns, for each topic name, the partition that was committed to last.
func (g *group) newestCommits() map[string]ids.Partition {
	newest := map[string]ids.Partition{}
	for partition, offset := range g.offsets {
		if offset.committedAt >= g.offsets[newest[partition.Topic]].committedAt {
			newest[partition.Topic] = partition
		}
	}
	return newest
}
