package groups

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tiercel/tiercel/internal/ids"
)

func TestImportKeepsTheLaterCommitAndLowersItToTheEnd(t *testing.T) {
	adopted, other := ids.Partition{Topic: "adopted"}, ids.Partition{Topic: "other"}
	type offsets = map[ids.Partition]storedOffset
	at := func(offset int64, epoch int32, committedAt int64) storedOffset {
		return storedOffset{Offset: Offset{Offset: offset, LeaderEpoch: epoch}, committedAt: committedAt}
	}
	for name, c := range map[string]struct {
		own, exported, want offsets
		all                 bool
	}{
		"only adopted logs": {
			exported: offsets{adopted: at(5, 1, 1), other: at(50, 1, 1)}, want: offsets{adopted: at(5, 1, 1)},
		},
		"a whole owner": {exported: offsets{other: at(50, 1, 1)}, want: offsets{other: at(50, 1, 1)}, all: true},
		"past the end":  {exported: offsets{adopted: at(11, 1, 1)}, want: offsets{adopted: at(10, -1, 2)}},
		"a later commit here": {
			own: offsets{adopted: at(3, 1, 2)}, exported: offsets{adopted: at(5, 1, 1)}, want: offsets{},
		},
		"an earlier commit here": {
			own: offsets{adopted: at(7, 1, 1)}, exported: offsets{adopted: at(5, 1, 2)}, want: offsets{adopted: at(5, 1, 2)},
		},
		"an own offset past the end": {own: offsets{adopted: at(11, 1, 1)}, want: offsets{adopted: at(10, -1, 2)}},
	} {
		assert.Equal(t, c.want, merge(c.own, c.exported, map[ids.Partition]int64{adopted: 10}, c.all), name)
	}
}
