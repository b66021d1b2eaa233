package localog_test

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	tiercelv1 "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/server"
)

// A broker keeps its own log, hands each sealed segment to a sidecar, and reads
// from the sidecar what it no longer has.
func Example_tieringBroker() {
	dir := must(os.MkdirTemp("", "broker"))
	defer os.RemoveAll(dir)
	logDir := filepath.Join(dir, "logs")

	// The sidecar is usually a process of its own.
	ctx, stop := context.WithCancel(context.Background())
	address, ended := make(chan net.Addr), make(chan error)
	go func() {
		ended <- server.Run(ctx, server.Options{
			Set:     []string{"listen=127.0.0.1:0", "data.dir=" + filepath.Join(dir, "sidecar"), "segment.roots=" + logDir},
			Log:     io.Discard,
			OnReady: func(a net.Addr) { address <- a },
		})
	}()
	defer func() { stop(); <-ended }()
	conn := must(grpc.NewClient((<-address).String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	defer conn.Close()

	log := must(localog.Create(filepath.Join(logDir, "orders-0"), localog.Origin{TopicID: [16]byte{15: 7}}, localog.Options{}))
	defer log.Close()
	must(log.Append(oneBatch("first", "second"), localog.AppendOptions{}))
	must(log.Roll())

	// A broker would do this from Options.OnSealed, and at start-up.
	for _, segment := range log.Segments() {
		if !segment.Synced || segment.NextOffset > log.Offsets().HighWatermark {
			break
		}
		copying := must(tiercelv1.NewSegmentServiceClient(conn).CopySegment(ctx, &tiercelv1.CopySegmentRequest{LogPath: segment.LogPath}))
		// Only the last message, which has the metadata, says that the segment is safe.
		for safe := false; !safe; {
			safe = must(copying.Recv()).Metadata != nil
		}
		if err := log.Release(segment.NextOffset); err != nil {
			panic(err)
		}
	}
	fmt.Println("the local log starts at", log.Offsets().LocalStart)

	fetch := must(tiercelv1.NewLogServiceClient(conn).Fetch(ctx, &tiercelv1.FetchRequest{
		Partitions: []*tiercelv1.FetchPartition{{Topic: "orders", Partition: 0, Offset: 0}},
	}))
	for record, err := range batch.Records(must(fetch.Recv()).Batches) {
		fmt.Println(record.Offset, string(must(record, err).Value))
	}
	// Output:
	// the local log starts at 2
	// 0 first
	// 1 second
}
