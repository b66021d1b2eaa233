package bench

import (
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"
)

// BenchmarkRemoteReplay reads a segment of 2 GiB through a sidecar that has just
// started, in fetches of the default fetch.max.bytes.
func BenchmarkRemoteReplay(b *testing.B) {
	size := scaled[int64](2 * gib)
	r := newRig(b, 2*size)
	p := r.tiered("events", 1, size)
	var url string
	for object := range r.s3.Client(b).ListObjects(b.Context(), r.s3.Bucket, minio.ListObjectsOptions{Recursive: true}) {
		if strings.HasSuffix(object.Key, "/segment.log") {
			url = "s3://" + r.s3.Bucket + "/" + object.Key
		}
	}
	const piped, dropped = "s5cmd to a pipe", "s5cmd to /dev/null"
	sides := []side{
		{piped, func() figures {
			cat, out := r.s5cmd("cat", url), new(drain)
			cat.Stdout = out
			result := r.measure(p.size, cat)
			require.Equal(b, p.size, out.total)
			return result
		}},
		{dropped, func() figures { return r.measure(p.size, r.s5cmd("cat", url)) }},
	}
	for _, c := range []client{stockClient, packageClient} {
		sides = append(sides, side{"tiercel, " + c.name, func() figures {
			s := r.sidecar()
			defer s.stop()
			return s.replay(c, p, 0)
		}})
	}
	t := compare(b, *rounds, sides...)
	for _, ours := range sides[2:] {
		t.ratio(speed, ours.name, piped)
		t.ratio(speed, ours.name, dropped)
	}
}

// BenchmarkLocalFetch reads a hosted log of 2 GiB from the page cache, in
// fetches of the default fetch.max.bytes. The peer sends the same file in one call.
func BenchmarkLocalFetch(b *testing.B) {
	size := scaled[int64](2 * gib)
	r := newRig(b, size)
	s := r.sidecar("log.segment.bytes=1TiB")
	p := r.host(s, "events", size)
	s.stop()
	s, plain := r.sidecar("log.segment.bytes=1TiB"), r.serve(r.helper("plain", p.logs[0]))
	defer s.stop()
	p.warm(b)
	var sides []side
	for _, c := range []client{stockClient, packageClient} {
		sides = append(sides,
			side{"tiercel, " + c.name, func() figures { return s.replay(c, p, 0) }},
			side{"plain, " + c.name, func() figures { return plain.replay(c, p, 0) }})
	}
	t := compare(b, *rounds, sides...)
	for i := 0; i < len(sides); i += 2 {
		t.ratio(speed, sides[i].name, sides[i+1].name)
		t.ratio(cpuPerGiB, sides[i].name, sides[i+1].name)
	}
	t.ratio(speed, sides[2].name, sides[1].name)
}

// BenchmarkColdFetch counts the requests for one fetch of 1 MiB from a sidecar
// that has just started: at the first offset, the last, and random ones.
func BenchmarkColdFetch(b *testing.B) {
	size := scaled[int64](8 * gib)
	r := newRig(b, 2*size)
	small, large := r.tiered("small", 1, 64*mib), r.tiered("large", 1, size)
	proxy, random := r.behindProxy(), rand.New(rand.NewPCG(1, 1))
	fetchFrom := func(p partition) side {
		edges := []int64{0, p.endOffset - 1}
		return side{p.topic, func() figures {
			offset := random.Int64N(p.endOffset)
			if len(edges) > 0 {
				offset, edges = edges[0], edges[1:]
			}
			s := r.sidecar()
			defer s.stop()
			conn := s.dial(stockClient)
			defer conn.Close()
			// The pause before keeps start-up's requests out, and the one after lets read-ahead in.
			time.Sleep(10 * storeDelay)
			proxy.Reset()
			began := time.Now()
			_, _, err := fetch(b.Context(), conn, p.topic, offset, mib)
			took := time.Since(began)
			require.NoError(b, err)
			time.Sleep(4 * storeDelay)
			gets, all := proxy.Count("Get"), proxy.Total()
			return figures{
				"GETs": float64(gets.Requests), "other requests": float64(all.Requests - gets.Requests),
				"MiB": float64(all.BytesDown) / mib, "ms": took.Seconds() * 1000,
			}
		}}
	}
	compare(b, 4**rounds, fetchFrom(small), fetchFrom(large))
}

// BenchmarkSmallFetchReplay reads four segments of 512 MiB in fetches of 1 MiB,
// through the proxy with and without its delay.
func BenchmarkSmallFetchReplay(b *testing.B) {
	segmentBytes := scaled[int64](512 * mib)
	r := newRig(b, 8*segmentBytes)
	p := r.tiered("events", 4, segmentBytes)
	proxy := r.behindProxy()
	behind := func(delay time.Duration) side {
		return side{delay.String(), func() figures {
			s := r.sidecar()
			defer s.stop()
			proxy.SetDelay(delay)
			proxy.Reset()
			result, gets := s.replay(stockClient, p, mib), proxy.Count("Get")
			result["GETs/GiB"] = float64(gets.Requests) / (float64(p.size) / gib)
			result[overRead] = float64(gets.BytesDown) / float64(p.size)
			return result
		}}
	}
	near, far := behind(0), behind(storeDelay)
	compare(b, *rounds, near, far).ratio(speed, far.name, near.name)
}
