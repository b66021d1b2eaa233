package main

import (
	"os"
	"runtime"
)

// leastThreads is how many goroutines may run at once on a machine with fewer cores.
const leastThreads = 4

// addThreads keeps a thread free to notice new requests while replays or the kernel hold up the others.
func addThreads() {
	if needsThreads(os.Getenv("GOMAXPROCS"), runtime.GOMAXPROCS(0), runtime.NumCPU()) {
		runtime.GOMAXPROCS(leastThreads)
	}
}

// needsThreads is false if the number of threads is set, or follows a container's CPU limit.
func needsThreads(setting string, threads, cores int) bool {
	return setting == "" && threads == cores && threads < leastThreads
}
