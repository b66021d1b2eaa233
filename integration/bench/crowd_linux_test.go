package bench

import (
	"context"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/testenv"
)

// reader reads a partition round and round from an offset, and reports the size of what it gets.
type reader func(ctx context.Context, p partition, offset int64, got func(size int64)) error

// grpcReader has a connection of its own. A maxBytes of 0 leaves the limit to the server.
func (s *server) grpcReader(maxBytes int64) reader {
	return func(ctx context.Context, p partition, offset int64, got func(int64)) error {
		conn, err := stockClient.dial(s.address)
		if err != nil {
			return err
		}
		defer conn.Close()
		for err == nil {
			var size int64
			size, offset, err = fetch(ctx, conn, p.topic, offset%p.endOffset, maxBytes)
			got(size)
		}
		return err
	}
}

// crowd starts readers at evenly spread offsets. The result stops them.
func (s *server) crowd(readers int64, read reader, p partition, proxy *testenv.Proxy) (stop func() figures) {
	proxy.Reset()
	ctx, cancel := context.WithCancel(s.b.Context())
	var group errgroup.Group
	sizes, watch := make([]int64, readers), startStopwatch()
	for i := range readers {
		group.Go(func() error {
			err := read(ctx, p, p.endOffset/readers*i, func(size int64) { sizes[i] += size })
			if ctx.Err() == nil {
				return err
			}
			return nil
		})
	}
	return func() figures {
		took, busy, downloaded := time.Since(watch.began), watch.busy(), proxy.Total().BytesDown
		cancel()
		require.NoError(s.b, group.Wait())
		var total float64
		for _, size := range sizes {
			total += float64(size)
		}
		result := figures{speed: total / mib / took.Seconds(), machineBusy: busy, peakRSS: testenv.PeakMiB(s.pid)}
		if total > 0 {
			result[overRead], result[leastRead] = float64(downloaded)/total, float64(slices.Min(sizes))/mib
		}
		return result
	}
}

// BenchmarkManyReaders has 500 clients read with no limit of their own: remote
// history, a hosted log, and remote history without ever taking the reply.
func BenchmarkManyReaders(b *testing.B) {
	const readers = 500
	segmentBytes, duration := scaled[int64](gib), scaled(15*time.Second)
	r := newRig(b, 8*segmentBytes)
	history, s := r.tiered("history", 4, segmentBytes), r.sidecar()
	hosted := r.host(s, "hosted", segmentBytes/2)
	s.stop()
	proxy := r.behindProxy()
	reading := func(name string, readers int64, p partition) side {
		return side{name, func() figures {
			s := r.sidecar()
			defer s.stop()
			stop := s.crowd(readers, s.grpcReader(0), p, proxy)
			time.Sleep(duration)
			return stop()
		}}
	}
	stalled := side{"500 stalled", func() figures {
		s := r.sidecar()
		defer s.stop()
		for i := range int64(readers) {
			conn := s.dial(stockClient)
			defer conn.Close()
			_, err := startFetch(b.Context(), conn, history.topic, history.endOffset/readers*i, 0)
			require.NoError(b, err)
		}
		time.Sleep(duration)
		return figures{peakRSS: testenv.PeakMiB(s.pid)}
	}}
	compare(b, min(*rounds, 3), reading("50 remote", readers/10, history), reading("500 remote", readers, history), reading("500 local", readers, hosted), stalled)
}

// BenchmarkManyConsumers has 1,000 Kafka consumers ask for 1 GiB each. Half of them never read the reply.
func BenchmarkManyConsumers(b *testing.B) {
	const half = 500
	segmentBytes := scaled[int64](gib)
	r := newRig(b, 8*segmentBytes)
	history, s := r.tiered("history", 4, segmentBytes), r.sidecar()
	hosted := r.host(s, "hosted", segmentBytes/2)
	s.stop()
	proxy, address := r.behindProxy(), testenv.ReserveAddress(b)
	reading := func(p partition) side {
		return side{p.topic, func() figures {
			s := r.sidecar("kafka.listen=" + address)
			defer s.stop()
			for i := range int64(half) {
				conn, err := net.Dial("tcp", address)
				require.NoError(b, err)
				defer conn.Close()
				_, err = conn.Write(kafkaFetch(p.topic, p.endOffset/half*i, gib))
				require.NoError(b, err)
			}
			stop := s.crowd(half, kafkaReader(address), p, proxy)
			time.Sleep(scaled(45 * time.Second))
			return stop()
		}}
	}
	compare(b, min(*rounds, 3), reading(history), reading(hosted))
}
