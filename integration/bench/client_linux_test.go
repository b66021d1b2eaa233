package bench

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
	"google.golang.org/grpc/mem"
	"google.golang.org/protobuf/encoding/protowire"
	"google.golang.org/protobuf/proto"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// client is a way to set up grpc-go.
type client struct {
	name    string
	options func() []grpc.DialOption
}

var (
	stockClient = client{"stock client", func() []grpc.DialOption { return nil }}
	tunedClient = client{"tuned client", func() []grpc.DialOption {
		return []grpc.DialOption{
			grpc.WithStaticStreamWindowSize(16 * mib), grpc.WithStaticConnWindowSize(16 * mib), grpc.WithReadBufferSize(256 * kib),
			grpc.WithDefaultCallOptions(grpc.ForceCodecV2(&reusingCodec{CodecV2: encoding.GetCodecV2(protocodec.Name)})),
		}
	}}
)

func (c client) dial(address string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+address, append(c.options(), grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
}

// reusingCodec leaves each reply's batches in one buffer, until the next reply.
// The stock codec copies them twice, the second time to new memory.
type reusingCodec struct {
	encoding.CodecV2
	buffer []byte
}

func (c *reusingCodec) Unmarshal(data mem.BufferSlice, message any) error {
	const batchesField = 3
	if len(c.buffer) < data.Len() {
		c.buffer = make([]byte, data.Len())
	}
	var batches, others []byte
	for rest := c.buffer[:data.CopyTo(c.buffer)]; len(rest) > 0; {
		number, _, size := protowire.ConsumeField(rest)
		if size < 0 {
			return protowire.ParseError(size)
		}
		if number == batchesField {
			batches, _ = protowire.ConsumeBytes(rest[protowire.SizeTag(number):])
		} else {
			others = append(others, rest[:size]...)
		}
		rest = rest[size:]
	}
	reply := message.(*pb.FetchResponse)
	err := proto.Unmarshal(others, reply)
	reply.Batches = batches
	return err
}

// fetch makes one call, which must return data. A maxBytes of 0 leaves the limit
// to the server.
func fetch(ctx context.Context, conn *grpc.ClientConn, topic string, offset, maxBytes int64) (size, nextOffset int64, _ error) {
	stream, err := startFetch(ctx, conn, topic, offset, maxBytes)
	for err == nil {
		var reply *pb.FetchResponse
		if reply, err = stream.Recv(); reply.GetError() != nil {
			err = errors.New(reply.Error.Message)
		} else if err == nil {
			size, nextOffset = size+int64(len(reply.Batches)), reply.NextOffset
		}
	}
	if errors.Is(err, io.EOF) && size > 0 {
		return size, nextOffset, nil
	}
	return size, nextOffset, fmt.Errorf("fetching offset %d of %s: %w", offset, topic, err)
}

func startFetch(ctx context.Context, conn *grpc.ClientConn, topic string, offset, maxBytes int64) (pb.LogService_FetchClient, error) {
	return pb.NewLogServiceClient(conn).Fetch(ctx, &pb.FetchRequest{MaxBytes: maxBytes, Partitions: []*pb.FetchPartition{{Topic: topic, Offset: offset}}})
}

// replay reads a whole partition, one fetch after another.
func (s *server) replay(c client, p partition, maxBytes int64) figures {
	conn := s.dial(c)
	defer conn.Close()
	before := cpuOf(os.Getpid())
	result := s.measure(p.size, func() {
		var total, offset int64
		for total < p.size {
			size, next, err := fetch(s.b.Context(), conn, p.topic, offset, maxBytes)
			require.NoError(s.b, err)
			total, offset = total+size, next
		}
		require.Equal(s.b, p.size, total)
	})
	result["caller's "+cpuPerGiB] = (cpuOf(os.Getpid()) - before).Seconds() / (float64(p.size) / gib)
	return result
}
