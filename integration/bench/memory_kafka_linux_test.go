package bench

import (
	"encoding/binary"
	"fmt"
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog/batch"
)

// BenchmarkProduceMemory reports the peak RSS of a sidecar under Kafka producers that are hard on
// memory. Every connection sends all its requests with acks=all, without waiting for a reply.
func BenchmarkProduceMemory(b *testing.B) {
	r := newRig(b, 4*gib)
	sized := func(bytes int) func(int) []byte {
		one := batch.Encode(nil, []batch.Record{{Value: make([]byte, bytes)}})
		return func(int) []byte { return one }
	}
	bomb := compressed(b, batch.Gzip, zeros(255))
	for _, load := range []struct {
		name                  string
		connections, requests int
		batch                 func(number int) []byte
	}{
		{"1000x1MB", 1000, 1, sized(1_000_000)},
		{"10x99MiB", 10, 1, sized(99 * mib)},
		{"4000x5x60KB", 4000, 5, sized(60_000)},
		{"10xGzip255MiB", 10, 1, func(int) []byte { return bomb }},
		{"Pipelined", 1, 5000, sized(100)},
		{"50000Producers", 10, 5000, func(number int) []byte { return testlog.Sequenced(int64(number), 0, 0, nil) }},
	} {
		b.Run(load.name, func(b *testing.B) {
			address := testenv.ReserveAddress(b)
			s := r.in(b).emptySidecar(testenv.Binary(b), "kafka.listen="+address, "message.max.bytes=100MiB",
				"client.stall.timeout.ms=600000")
			defer s.stop()
			s.burst(1, 1, appendMethod, codes.OK, same(appendOf(b, sized(1)(0))))
			began := time.Now()
			var group errgroup.Group
			for c := range load.connections {
				group.Go(func() error {
					return pipeline(address, load.requests, func(i int) []byte { return load.batch(c*load.requests + i) })
				})
			}
			require.NoError(b, group.Wait())
			b.ReportMetric(testenv.PeakMiB(s.pid), "MiB")
			b.ReportMetric(time.Since(began).Seconds(), "s")
		})
	}
}

// pipeline fails unless every batch is taken.
func pipeline(address string, requests int, records func(int) []byte) error {
	conn, err := net.Dial("tcp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	go func() {
		for i := range requests {
			// The batch is written from where it is, so that all connections share one in this process.
			one, request := records(i), testlog.Produce(memoryTopic, 0, []byte{})
			request.Version = 8
			head := kmsg.NewRequestFormatter().AppendRequest(nil, request, 1)
			binary.BigEndian.PutUint32(head, uint32(len(head)-4+len(one)))
			binary.BigEndian.PutUint32(head[len(head)-4:], uint32(len(one)))
			_, _ = (&net.Buffers{head, one}).WriteTo(conn) // A failure shows in the replies.
		}
	}()
	for range requests {
		frame, err := readFrame(conn)
		if err != nil {
			return err
		}
		reply := kmsg.ProduceResponse{Version: 8}
		if err := reply.ReadFrom(frame[4:]); err != nil || reply.Topics[0].Partitions[0].ErrorCode != 0 {
			return fmt.Errorf("the reply is %+v: %w", reply, err)
		}
	}
	return nil
}
