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

// gcPercent is Go's default, but for a heap that is mostly buffers. Those cost a
// collection next to nothing, and the default would let garbage grow as large as
// the cache and the memory budget together.
func gcPercent(liveBytes, scannedBytes uint64) int {
	return int(min(max(100*max(garbageBytes, scannedBytes)/max(liveBytes, 1), 1), 100))
}

// paceCollector applies gcPercent until ctx ends, unless GOGC is set.
func paceCollector(ctx context.Context) {
	if os.Getenv("GOGC") != "" {
		return
	}
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/gc/scan/total:bytes"}}
	for ticks, current := time.Tick(250*time.Millisecond), 100; ; {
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
