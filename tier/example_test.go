package tier_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"net"
	"os"
	"path/filepath"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/server"
	"github.com/tiercel/tiercel/tier"
)

// lead writes a record as a partition's leader, tiers it, and reads it back from the bucket.
func lead(ctx context.Context, sidecar *grpc.ClientConn, dir string, topicID localog.TopicID, epoch int32) (err error) {
	config := localog.DefaultConfig()
	config.SegmentBytes, config.Replicated = 16<<30, true
	local, err := localog.OpenWithID(filepath.Join(dir, "orders-0"), topicID, localog.Options{Config: config})
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, local.Close()) }()
	orders, err := tier.New(local, sidecar, tier.Options{Retention: tier.Retention{Bytes: 10 << 40}})
	if err != nil {
		return err
	}
	defer orders.Close()
	if err := orders.Lead(epoch); err != nil {
		return err
	}
	appended, err := local.Append(batch.Encode(nil, []batch.Record{{Value: []byte("tea")}}), localog.AppendOptions{})
	if err != nil {
		return err
	}
	local.AdvanceHighWatermark(appended.LastOffset + 1) // once the followers have the record

	_, err = local.Roll() // A broker leaves this and the next call to the background.
	if err = errors.Join(err, orders.Maintain(ctx)); err != nil {
		return err
	}
	batches, next, err := orders.Read(ctx, appended.BaseOffset, localog.ReadOptions{MaxBytes: 1 << 20, AtLeastOne: true})
	fmt.Printf("read %d bytes up to offset %d; the disk starts at %d\n", len(batches), next, local.Offsets().LocalStart)
	return err
}

// A leader tiers a segment, and reads it back.
func Example() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "broker"))
	defer os.RemoveAll(dir)
	sidecar, stop := runSidecar(filepath.Join(dir, "sidecar"))
	defer stop()

	topicID := localog.NewTopicID() // A broker keeps this with the topic's other metadata.
	for epoch := range int32(2) {
		if err := lead(ctx, sidecar, dir, topicID, epoch); err != nil {
			log.Fatal(err)
		}
	}
	// Output:
	// read 71 bytes up to offset 1; the disk starts at 1
	// read 71 bytes up to offset 2; the disk starts at 2
}

// remoteLeader is the broker's own client for the partition's leader.
type remoteLeader interface {
	tier.Leader
	// Fetch answers with the leader's localog.Log.Read of uncommitted records, and then its tier.Log.Position.
	Fetch(ctx context.Context, offset int64) ([]byte, tier.Position, error)
}

// follow replicates from a leader until something fails, or ctx ends.
func follow(ctx context.Context, orders *tier.Log, local *localog.Log, leader remoteLeader) error {
	err := orders.Follow(ctx, leader)
	for err == nil {
		batches, position, fetchErr := leader.Fetch(ctx, local.Offsets().End)
		switch {
		case errors.Is(fetchErr, localog.ErrOutOfRange): // The leader has released or deleted that offset.
			err = orders.Follow(ctx, leader)
		case fetchErr != nil:
			err = fetchErr
		default:
			err = orders.Replicate(batches, position, localog.AppendOptions{})
		}
	}
	return err
}

// A new follower starts where the leader's disk does, and reads the earlier records from the bucket.
func ExampleLog_Follow() {
	ctx, dir := context.Background(), must(os.MkdirTemp("", "brokers"))
	defer os.RemoveAll(dir)
	sidecar, stop := runSidecar(filepath.Join(dir, "sidecar"))
	defer stop()
	topicID, options := localog.NewTopicID(), localog.Options{Config: localog.DefaultConfig()}
	options.Config.Replicated = true
	if err := lead(ctx, sidecar, filepath.Join(dir, "a"), topicID, 7); err != nil {
		log.Fatal(err)
	}

	leaderLocal := must(localog.OpenWithID(filepath.Join(dir, "a", "orders-0"), topicID, options))
	defer leaderLocal.Close()
	leader := must(tier.New(leaderLocal, sidecar, tier.Options{}))
	defer leader.Close()
	if err := leader.Lead(8); err != nil {
		log.Fatal(err)
	}
	must(leaderLocal.Append(batch.Encode(nil, []batch.Record{{Value: []byte("milk")}}), localog.AppendOptions{}))

	local := must(localog.OpenWithID(filepath.Join(dir, "b", "orders-0"), topicID, options))
	defer local.Close()
	orders := must(tier.New(local, sidecar, tier.Options{}))
	defer orders.Close()
	fmt.Println(follow(ctx, orders, local, leaderInProcess{leader, leaderLocal}))
	fmt.Printf("%+v, epochs %v\n", local.Offsets(), local.Epochs())
	batches, _, err := orders.Read(ctx, 0, localog.ReadOptions{AtLeastOne: true})
	for rest := must(batches, err); len(rest) > 0; rest = rest[must(batch.ParseHeader(rest)).Size:] {
		for record, err := range batch.Records(rest) { // This reads one batch.
			fmt.Println(must(record, err).Offset, string(record.Value))
		}
	}
	// Output:
	// read 71 bytes up to offset 1; the disk starts at 1
	// caught up
	// {Start:0 LocalStart:1 HighWatermark:1 End:2}, epochs [{7 0} {8 1}]
	// 0 tea
}

type leaderInProcess struct {
	*tier.Log
	local *localog.Log
}

func (l leaderInProcess) Fetch(_ context.Context, offset int64) ([]byte, tier.Position, error) {
	found, err := l.local.Read(offset, localog.ReadOptions{MaxBytes: 1 << 20, AtLeastOne: true, Uncommitted: true})
	if err != nil {
		return nil, tier.Position{}, err
	}
	defer found.Close()
	if found.Size() == 0 {
		return nil, tier.Position{}, errors.New("caught up") // A broker would call localog.Log.Wait here.
	}
	batches, err := io.ReadAll(found)
	return batches, l.Position(), err
}

// runSidecar runs a sidecar whose store is a directory. It is usually a process of its own, with a bucket.
func runSidecar(dir string) (_ *grpc.ClientConn, stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	address, ended := make(chan net.Addr), make(chan struct{})
	go func() {
		defer close(ended)
		err := server.Run(ctx, server.Options{
			Set: []string{"listen=127.0.0.1:0", "data.dir=" + dir}, Log: io.Discard, OnReady: func(a net.Addr) { address <- a },
		})
		if err != nil {
			log.Fatal(err)
		}
	}()
	conn := must(grpc.NewClient((<-address).String(), grpc.WithTransportCredentials(insecure.NewCredentials())))
	return conn, func() { conn.Close(); cancel(); <-ended }
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
