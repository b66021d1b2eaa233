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

	tiercelclient "github.com/tiercel/tiercel/client"
	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// client is a way to set up grpc-go.
type client struct {
	name    string
	options func() []grpc.DialOption
}

var (
	stockClient   = client{"stock client", func() []grpc.DialOption { return nil }}
	packageClient = client{"client package", tiercelclient.DialOptions}
)

func (c client) dial(address string) (*grpc.ClientConn, error) {
	return grpc.NewClient("passthrough:///"+address, append(c.options(), grpc.WithNoProxy(), grpc.WithTransportCredentials(insecure.NewCredentials()))...)
}

// fetch makes one call, which must return data. A maxBytes of 0 leaves the limit
// to the server.
func fetch(ctx context.Context, conn *grpc.ClientConn, topic string, offset, maxBytes int64) (size, nextOffset int64, _ error) {
	stream, err := startFetch(ctx, conn, topic, offset, maxBytes)
	for reply := new(pb.FetchResponse); err == nil; {
		if err = stream.RecvMsg(reply); err == nil && reply.Error != nil {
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
	before := testenv.CPUTime(os.Getpid())
	result := s.measure(p.size, func() {
		var total, offset int64
		for total < p.size {
			size, next, err := fetch(s.b.Context(), conn, p.topic, offset, maxBytes)
			require.NoError(s.b, err)
			total, offset = total+size, next
		}
		require.Equal(s.b, p.size, total)
	})
	result["caller's "+cpuPerGiB] = (testenv.CPUTime(os.Getpid()) - before).Seconds() / (float64(p.size) / gib)
	return result
}
