package bench

import (
	"context"
	"encoding/json"
	"os"
	"strconv"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/testenv"
)

// crowd starts readers, each with a connection of its own, who go round and round
// p from evenly spread offsets. The result stops them.
func (s *server) crowd(readers int64, p partition, maxBytes int64, proxy *testenv.Proxy) (stop func() figures) {
	proxy.Reset()
	ctx, cancel := context.WithCancel(s.b.Context())
	var group errgroup.Group
	var total atomic.Int64
	watch := startStopwatch()
	for i := range readers {
		conn := s.dial(stockClient)
		group.Go(func() error {
			defer conn.Close()
			for offset := p.endOffset / readers * i; ; {
				size, next, err := fetch(ctx, conn, p.topic, offset, maxBytes)
				if total.Add(size); ctx.Err() != nil {
					return nil
				} else if err != nil {
					return err
				}
				offset = next % p.endOffset
			}
		})
	}
	return func() figures {
		took, busy, downloaded := time.Since(watch.began), watch.busy(), proxy.Total().BytesDown
		cancel()
		require.NoError(s.b, group.Wait())
		read := float64(total.Load())
		result := figures{speed: read / mib / took.Seconds(), machineBusy: busy, peakRSS: peakMiB(s.pid)}
		if read > 0 {
			result[overRead] = float64(downloaded) / read
		}
		return result
	}
}

// probeTail fetches one batch from the sidecar and as much from the plain server,
// in turn, and prints their latencies. It has a process of its own, so that it
// does not queue behind the crowd's goroutines.
func probeTail(args []string) error {
	duration, err := time.ParseDuration(args[0])
	if err != nil {
		return err
	}
	offset, err := strconv.ParseInt(args[1], 10, 64)
	if err != nil {
		return err
	}
	names := []string{"tiercel", "plain"}
	var probes []func() error
	for _, address := range args[2:] {
		conn, err := stockClient.dial(address)
		if err != nil {
			return err
		}
		defer conn.Close()
		probes = append(probes, func() error { _, _, err := fetch(context.Background(), conn, "tail", offset, 16*kib); return err })
	}
	latencies := make([][]float64, len(probes))
	for end := time.Now().Add(duration); time.Now().Before(end) || len(latencies[0]) < 2; {
		for i, probe := range probes {
			time.Sleep(2 * time.Millisecond)
			began := time.Now()
			if err := probe(); err != nil {
				return err
			}
			latencies[i] = append(latencies[i], time.Since(began).Seconds()*1000)
		}
	}
	result := figures{}
	for i, name := range names {
		connected := latencies[i][1:]
		result[name+" p50 ms"], result[name+" p99 ms"] = percentile(connected, 0.5), percentile(connected, 0.99)
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}

// BenchmarkTailFetch times a fetch of a hosted log's last batch, while 8 clients
// replay remote history and ask for 1 GiB each time. The plain server has no
// other clients, and so shows what the busy machine alone adds.
func BenchmarkTailFetch(b *testing.B) {
	segmentBytes := scaled[int64](gib)
	r := newRig(b, 8*segmentBytes)
	history, s := r.tiered("history", 4, segmentBytes), r.sidecar()
	tail := r.host(s, "tail", mib)
	s.stop()
	plain := r.serve(r.helper("plain", tail.logs[0]))
	proxy := r.behindProxy()
	beside := func(name string, readers int64, settings ...string) side {
		return side{name, func() figures {
			s := r.sidecar(settings...)
			defer s.stop()
			stop := s.crowd(readers, history, gib, proxy)
			probe := r.helper("probe", scaled(6*time.Second).String(), strconv.FormatInt(tail.endOffset-1, 10), s.address, plain.address)
			probe.Stderr = os.Stderr
			output, err := probe.Output()
			require.NoError(b, err)
			result := stop()
			require.NoError(b, json.Unmarshal(output, &result))
			return result
		}}
	}
	t := compare(b, *rounds, beside("idle", 0), beside("default cap", 8), beside("no cap", 8, "fetch.max.bytes=1TiB"))
	t.ratio("tiercel p99 ms", "default cap", "idle")
	t.ratio("tiercel p99 ms", "no cap", "idle")
	t.ratio("plain p99 ms", "default cap", "idle")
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
			stop := s.crowd(readers, p, 0, proxy)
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
		return figures{peakRSS: peakMiB(s.pid)}
	}}
	compare(b, min(*rounds, 3), reading("50 remote", readers/10, history), reading("500 remote", readers, history), reading("500 local", readers, hosted), stalled)
}
