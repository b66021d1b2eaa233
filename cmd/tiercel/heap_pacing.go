package main

import (
	"context"
	"os"
	"runtime/debug"
	"runtime/metrics"
	"time"
)

// garbageBytes is how far a large heap of buffers may grow between collections.
const garbageBytes = 48 << 20

// gcPercent returns the value for GOGC. Go's default of 100 lets garbage grow as
// large as the live heap, which here is mostly the cache and other buffers. Buffers
// hold no pointers, so collecting more often costs little. The result allows
// garbageBytes, or as much as a collection has to scan if that is more.
func gcPercent(liveBytes, scannedBytes uint64) int {
	return int(min(max(100*max(garbageBytes, scannedBytes)/max(liveBytes, 1), 1), 100))
}

// paceCollector applies gcPercent until ctx ends, unless GOGC is set.
func paceCollector(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/total:bytes"}}
	ticks, current := time.Tick(250*time.Millisecond), 100
	for {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		metrics.Read(samples)
		if percent := gcPercent(samples[0].Value.Uint64(), samples[1].Value.Uint64()); percent != current {
			current = percent
			debug.SetGCPercent(percent)
		}
	}
}
