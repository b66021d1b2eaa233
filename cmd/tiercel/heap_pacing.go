package main

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

const (
	// garbageBytes is how far a large heap of buffers may grow between collections.
	garbageBytes = 48 << 20
	// busyGarbageBytes is how far a small heap may grow, for busyFor after it was collected twice in one tick.
	busyGarbageBytes, busyFor = 16 << 20, time.Minute
)

// gcPercent returns the value for GOGC. Go's default of 100 lets garbage grow as
// large as the live heap, which here is mostly the cache and other buffers. Buffers
// hold no pointers, so collecting more often costs little. The result allows
// garbageBytes, or as much as a collection has to scan if that is more.
func gcPercent(liveBytes, scannedBytes uint64) int {
	return int(min(max(100*max(garbageBytes, scannedBytes)/max(liveBytes, 1), 1), 100))
}

// busyPercent is the least GOGC under many small requests. With Go's default, a heap
// of a few MiB is collected so often that it shows in their p99.
func busyPercent(liveBytes uint64) int { return int(100 * busyGarbageBytes / max(liveBytes, 4<<20)) }

// paceCollector applies gcPercent until ctx ends, unless GOGC is set.
func paceCollector(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/total:bytes"}, {Name: "/gc/cycles/total:gc-cycles"}}
	ticks, current := time.Tick(250*time.Millisecond), 100
	var busyUntil time.Time
	var cycles uint64
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		metrics.Read(samples)
		live, cyclesBefore := samples[0].Value.Uint64(), cycles
		// The collections of the start-up do not count.
		if cycles = samples[2].Value.Uint64(); cyclesBefore > 0 && cycles-cyclesBefore >= 2 {
			busyUntil = time.Now().Add(busyFor)
		}
		percent := gcPercent(live, samples[1].Value.Uint64())
		if time.Now().Before(busyUntil) {
			percent = max(percent, busyPercent(live))
		}
		if percent != current {
			current = percent
			debug.SetGCPercent(percent)
		}
	}
}
