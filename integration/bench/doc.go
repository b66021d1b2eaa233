// Package bench measures the tiercel program beside its peers, on one MinIO.
// It holds only benchmarks, for Linux; docs/performance.md says how to run them.
package bench
