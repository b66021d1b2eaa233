package kafkaapi

import (
	"cmp"
	"hash/maphash"
	"slices"

	"github.com/tiercel/tiercel/internal/ids"
)

// starved lists the partitions that had data, but got none of a connection's last fetch,
// the longest waiting first. Kafka's fetch sessions do this job, and not every client
// rotates its partitions without one. Hashes keep the list small.
type starved []uint64

var starvedSeed = maphash.MakeSeed()

func (p *fetched) position() uint64 {
	type position struct {
		ids.Partition
		offset int64
	}
	return maphash.Comparable(starvedSeed, position{p.Partition, p.asked.FetchOffset})
}

// putFirst moves the starved partitions to the front, if they are asked for at the same offsets.
func (s starved) putFirst(partitions []*fetched) {
	if len(s) == 0 {
		return
	}
	ranks := make(map[uint64]int, len(s))
	for i, position := range s {
		ranks[position] = i - len(s)
	}
	for _, p := range partitions {
		p.rank = ranks[p.position()]
	}
	slices.SortStableFunc(partitions, func(a, b *fetched) int { return cmp.Compare(a.rank, b.rank) })
}

// remember takes the partitions in the order in which they were read.
func (s *starved) remember(partitions []*fetched) {
	*s = (*s)[:0]
	for _, p := range partitions {
		if p.err == nil && p.size == 0 && p.asked.FetchOffset < p.lastStable {
			*s = append(*s, p.position())
		}
	}
}
