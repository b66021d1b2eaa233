package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestGarbageFollowsWhatACollectionScans(t *testing.T) {
	const mib = 1 << 20
	assert.Equal(t, 100, gcPercent(0, 0), "before the first collection")
	assert.Equal(t, 100, gcPercent(10*mib, 2*mib), "a small heap")
	assert.Equal(t, 20, gcPercent(240*mib, 8*mib), "a full cache")
	assert.Equal(t, 75, gcPercent(400*mib, 300*mib), "many partitions")
	assert.Equal(t, 1, gcPercent(64<<30, 8*mib), "a huge cache")
}

func TestOnlyASmallHeapGetsMoreGarbageWhenBusy(t *testing.T) {
	const mib = 1 << 20
	assert.Equal(t, 400, busyPercent(0))
	assert.Equal(t, 200, busyPercent(8*mib))
	assert.Less(t, busyPercent(240*mib), gcPercent(240*mib, 8*mib))
}
