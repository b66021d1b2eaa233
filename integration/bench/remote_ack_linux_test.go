package bench

import (
	"bytes"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const callP99, callRate = "p99 ms", "calls/s"

// timeCalls has each writer repeat a call for that long, one every pace or, with 0, as fast as it can.
func timeCalls(b *testing.B, writers int, length, pace time.Duration, call func(writer int) error) figures {
	var mu sync.Mutex
	var took []float64
	run := func(length time.Duration) {
		var group errgroup.Group
		started := time.Now()
		for writer := range writers {
			group.Go(func() error {
				for n := 0; n == 0 || time.Since(started) < length; n++ {
					time.Sleep(time.Until(started.Add(time.Duration(n) * pace)))
					before := time.Now()
					if err := call(writer); err != nil {
						return err
					}
					mu.Lock()
					took = append(took, time.Since(before).Seconds()*1000)
					mu.Unlock()
				}
				return nil
			})
		}
		require.NoError(b, group.Wait())
	}
	run(0) // This creates the logs, and opens the connections.
	run(time.Second / 2)
	took = nil
	started := time.Now()
	run(length)
	return figures{
		"p50 ms": percentile(took, 0.5), callP99: percentile(took, 0.99), "most ms": slices.Max(took),
		callRate: float64(len(took)) / time.Since(started).Seconds(),
	}
}

// timeAppends gives each writer a partition of a new sidecar.
func (r *rig) timeAppends(writers int, pace time.Duration, batches []byte, durability pb.Durability, settings ...string) figures {
	s := r.emptySidecar(testenv.Binary(r.b), settings...)
	defer s.stop()
	conn := s.dial(stockClient)
	defer conn.Close()
	return timeCalls(r.b, writers, scaled(20*time.Second), pace, func(writer int) error {
		_, err := pb.NewLogServiceClient(conn).Append(r.b.Context(),
			&pb.AppendRequest{Topic: "appends", Partition: int32(writer), Batches: batches, Durability: durability})
		return err
	})
}

// BenchmarkRemoteAppend compares appends of 1 kB that wait for a distant store with bare PUTs of the same bytes.
func BenchmarkRemoteAppend(b *testing.B) {
	r := newRig(b, gib)
	distant, batches := r.s3, batch.Encode(nil, textRecords(1))
	distant.Endpoint = r.behindProxy().URL
	client, puts := distant.Client(b), 0
	appends := func(writers int) func() figures {
		return func() figures { return r.timeAppends(writers, 0, batches, pb.Durability_DURABILITY_REMOTE) }
	}
	t := compare(b, *rounds, side{"bare PUT", func() figures {
		return timeCalls(b, 1, scaled(20*time.Second), 0, func(int) error {
			puts++
			_, err := client.PutObject(b.Context(), distant.Bucket, fmt.Sprint("bare/", puts), bytes.NewReader(batches),
				int64(len(batches)), minio.PutObjectOptions{DisableContentSha256: true})
			return err
		})
	}}, side{"1 writer", appends(1)}, side{"64 writers", appends(64)})
	t.ratio(callP99, "1 writer", "bare PUT")
	t.ratio(callP99, "64 writers", "bare PUT")
	t.ratio(callRate, "64 writers", "1 writer")
}

// BenchmarkAppendBesideTail sends 20 MiB/s in synced appends of 64 kB, with the tail at its default and with it off.
// A third side has it off while another program stores as many bytes, to show what a store on the same machine costs.
func BenchmarkAppendBesideTail(b *testing.B) {
	const rate, pieceBytes = 20 * mib, 8 * mib
	r := newRig(b, 4*gib)
	distant, batches := r.s3, batch.Encode(nil, textRecords(64))
	distant.Endpoint = r.behindProxy().URL
	pace := time.Second * time.Duration(len(batches)) / rate
	with := func(settings ...string) func() figures {
		return func() figures { return r.timeAppends(1, pace, batches, pb.Durability_DURABILITY_SYNCED, settings...) }
	}
	off, client, piece := with("log.remote.tail.ms=-1"), distant.Client(b), make([]byte, pieceBytes)
	besidePuts := func() figures {
		var puts errgroup.Group
		var done atomic.Bool
		puts.Go(func() (err error) {
			for ticks := time.Tick(time.Second * pieceBytes / rate); err == nil && !done.Load(); <-ticks {
				_, err = client.PutObject(b.Context(), distant.Bucket, "bare", bytes.NewReader(piece), pieceBytes,
					minio.PutObjectOptions{DisableContentSha256: true})
			}
			return err
		})
		result := off()
		done.Store(true)
		require.NoError(b, puts.Wait())
		return result
	}
	t := compare(b, *rounds, side{"tail on", with()}, side{"tail off", off}, side{"tail off, bare PUTs", besidePuts})
	t.ratio(callP99, "tail on", "tail off")
	t.ratio(callP99, "tail on", "tail off, bare PUTs")
}
