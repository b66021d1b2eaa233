package storeclient

import (
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
)

func cpuTime() time.Duration {
	var usage syscall.Rusage
	_ = syscall.Getrusage(syscall.RUSAGE_SELF, &usage)
	return time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
}

// BenchmarkPut reports this process's CPU for sending from a file, by sendfile
// and through a buffer, and for a request with next to no body.
func BenchmarkPut(b *testing.B) {
	server := testenv.MinIO(b)
	server.Setenv(b)
	data := random(16 << 20)
	name := filepath.Join(b.TempDir(), "part")
	require.NoError(b, os.WriteFile(name, data, 0o600))
	file, err := os.Open(name)
	require.NoError(b, err)
	defer file.Close()

	for _, driver := range []string{"aws", "minio"} {
		options := Options{URL: "s3://" + server.Bucket, Endpoint: server.Endpoint, Driver: driver}
		bucket, err := Open(b.Context(), options)
		require.NoError(b, err)
		defer bucket.(io.Closer).Close()
		_, err = Check(b.Context(), bucket, options)
		require.NoError(b, err)
		for _, c := range []struct {
			name   string
			source io.ReaderAt
			size   int64
		}{{"sendfile", file, 16 << 20}, {"buffer", struct{ io.ReaderAt }{file}, 16 << 20}, {"small", file, 1 << 10}} {
			b.Run(driver+"/"+c.name, func(b *testing.B) {
				_, crc := bodyOf(data[:c.size])
				var senders errgroup.Group
				senders.SetLimit(4)
				b.SetBytes(c.size)
				before := cpuTime()
				for i := range b.N {
					req := store.PutRequest{Key: fmt.Sprint(i % 64), Body: io.NewSectionReader(c.source, 0, c.size), CRC32C: crc}
					senders.Go(func() error { return bucket.Put(b.Context(), req) })
				}
				require.NoError(b, senders.Wait())
				b.ReportMetric(float64((cpuTime()-before).Microseconds())/float64(b.N), "cpu-µs/op")
			})
		}
	}
}
