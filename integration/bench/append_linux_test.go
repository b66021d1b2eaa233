package bench

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// compressed returns the records as one batch. Only zstd takes options.
func compressed(b *testing.B, codec batch.Codec, records []batch.Record, options ...zstd.EOption) []byte {
	plain := batch.Encode(nil, records)
	out := bytes.NewBuffer(slices.Clone(plain[:batch.HeaderSize]))
	var w io.WriteCloser
	switch codec {
	case batch.None:
		return plain
	case batch.Snappy:
		out.Write(snappy.Encode(nil, plain[batch.HeaderSize:]))
	case batch.Gzip:
		w = gzip.NewWriter(out)
	case batch.LZ4:
		w = lz4.NewWriter(out)
	case batch.Zstd:
		var err error
		w, err = zstd.NewWriter(out, options...)
		require.NoError(b, err)
	}
	if w != nil {
		_, err := w.Write(plain[batch.HeaderSize:])
		require.NoError(b, err)
		require.NoError(b, w.Close())
	}
	packed := out.Bytes()
	packed[22] = byte(codec)
	binary.BigEndian.PutUint32(packed[8:], uint32(len(packed)-12))
	binary.BigEndian.PutUint32(packed[17:], crc32.Checksum(packed[21:], crc32.MakeTable(crc32.Castagnoli)))
	return packed
}

// textRecords returns records of 1,000 bytes that compress about as well as JSON does.
func textRecords(count int) []batch.Record {
	random, records := rand.New(rand.NewPCG(1, 1)), make([]batch.Record, count)
	for i := range records {
		var value []byte
		for len(value) < recordBytes {
			value = fmt.Appendf(value, `{"user":%d,"page":"/items/%d","ok":true}`, random.IntN(1e6), random.IntN(1e3))
		}
		records[i].Value = value[:recordBytes]
	}
	return records
}

// emptySidecar starts a program with no logs, whatever earlier ones have left.
func (r *rig) emptySidecar(program string, settings ...string) *server {
	require.NoError(r.b, os.RemoveAll(filepath.Join(r.root, "data")))
	r.prefix = fmt.Sprint("tiercel-", rand.Uint64())
	return r.start(program, settings...)
}

// againstPeer compares this build with the one that -peer names, or else measures it alone.
func againstPeer(b *testing.B, rounds int, run func(program string) figures, ratios ...string) {
	sides := []side{{"this build", func() figures { return run(testenv.Binary(b)) }}}
	if *peer != "" {
		sides = append(sides, side{"peer", func() figures { return run(*peer) }})
	}
	t := compare(b, rounds, sides...)
	for _, unit := range ratios {
		if *peer != "" {
			t.ratio(unit, "this build", "peer")
		}
	}
}

// BenchmarkAppend has four producers send buffered appends to a partition each.
// Its figures count the records' bytes before compression.
func BenchmarkAppend(b *testing.B) {
	r := newRig(b, gib)
	for _, count := range []int{1, 16, 1000} {
		records := textRecords(count)
		loose := &pb.AppendRequest{}
		for _, record := range records {
			loose.Records = append(loose.Records, &pb.Record{Value: record.Value})
		}
		b.Run(fmt.Sprintf("%dkB/records", count), func(b *testing.B) { r.in(b).compareAppends(loose, count) })
		for codec := batch.None; codec <= batch.Zstd && (count > 1 || codec == batch.None); codec++ {
			b.Run(fmt.Sprintf("%dkB/%v", count, codec), func(b *testing.B) {
				r.in(b).compareAppends(&pb.AppendRequest{Batches: compressed(b, codec, records)}, count)
			})
		}
	}
}

func (r *rig) compareAppends(request *pb.AppendRequest, records int) {
	const producers = 4
	size := int64(records * recordBytes)
	appends := scaled(min(40_000, 800*mib/size))
	againstPeer(r.b, *rounds, func(program string) figures {
		s := r.emptySidecar(program)
		defer s.stop()
		conn := s.dial(stockClient)
		defer conn.Close()
		send := func(appends int64) {
			var group errgroup.Group
			var sent atomic.Int64
			for partition := range int32(producers) {
				own := proto.CloneOf(request)
				own.Topic, own.Partition, own.Durability = "appends", partition, pb.Durability_DURABILITY_BUFFERED
				group.Go(func() (err error) {
					for err == nil && sent.Add(1) <= appends {
						_, err = pb.NewLogServiceClient(conn).Append(r.b.Context(), own)
					}
					return err
				})
			}
			require.NoError(r.b, group.Wait())
		}
		send(4 * producers) // This creates the logs.
		return s.measure(appends*size, func() { send(appends) })
	}, speed, cpuPerGiB)
}

// BenchmarkFetchAgainstPeer reads a hosted log of 1 GiB. It shows what a change to the server's sockets buys.
func BenchmarkFetchAgainstPeer(b *testing.B) {
	r := newRig(b, gib)
	s := r.sidecar()
	p := r.host(s, "hosted", scaled[int64](gib))
	s.stop()
	for _, c := range []client{packageClient, stockClient} {
		b.Run(c.name, func(b *testing.B) {
			againstPeer(b, *rounds, func(program string) figures {
				s := r.in(b).start(program)
				defer s.stop()
				return s.replay(c, p, 0)
			}, speed, cpuPerGiB)
		})
	}
}
