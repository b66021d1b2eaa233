package localog_test

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"log/slog"
	"os"
	"path/filepath"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
)

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func oneBatch(values ...string) []byte {
	records := make([]batch.Record, len(values))
	for i, value := range values {
		records[i] = batch.Record{Timestamp: 1700000000000, Value: []byte(value)}
	}
	return batch.Encode(nil, records)
}

func Example() {
	dir := must(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)

	config := localog.DefaultConfig()
	config.SegmentBytes = 16 << 30
	orders := must(localog.Open(filepath.Join(dir, "orders-0"), localog.Options{Config: config}))
	defer orders.Close()

	appended := must(orders.Append(oneBatch("tea", "milk"), localog.AppendOptions{}))

	found := must(orders.Read(appended.BaseOffset, localog.ReadOptions{MaxBytes: 1 << 20, AtLeastOne: true}))
	defer found.Close()
	var batches bytes.Buffer
	must(found.WriteTo(&batches))
	for record, err := range batch.Records(batches.Bytes()) {
		fmt.Println(record.Offset, string(record.Value), err)
	}
	// Output:
	// 0 tea <nil>
	// 1 milk <nil>
}

// A follower copies the leader's batches, and consumers see what both have.
func ExampleLog_AppendAsFollower() {
	dir := must(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)
	options := localog.Options{Config: localog.DefaultConfig()}
	options.Config.Replicated = true
	leader := must(localog.Open(filepath.Join(dir, "a", "orders-0"), options))
	defer leader.Close()
	follower := must(localog.Open(filepath.Join(dir, "b", "orders-0"), options))
	defer follower.Close()

	if err := leader.StartEpoch(7); err != nil {
		log.Fatal(err)
	}
	must(leader.Append(oneBatch("tea", "milk"), localog.AppendOptions{Buffered: true}))
	fmt.Println("high watermark:", leader.Offsets().HighWatermark)

	from := follower.Offsets().End
	if err := leader.Wait(context.Background(), from, true); err != nil {
		log.Fatal(err)
	}
	found := must(leader.Read(from, localog.ReadOptions{MaxBytes: 1 << 20, AtLeastOne: true, Uncommitted: true}))
	defer found.Close()
	var batches bytes.Buffer
	must(found.WriteTo(&batches))
	must(follower.AppendAsFollower(batches.Bytes(), localog.AppendOptions{Buffered: true}))

	leader.AdvanceHighWatermark(follower.Offsets().End)
	fmt.Println("high watermark:", leader.Offsets().HighWatermark)
	fmt.Println("follower's epochs:", follower.Epochs())
	// Output:
	// high watermark: 0
	// high watermark: 2
	// follower's epochs: [{7 0}]
}

// Committed segments are copied elsewhere, and then released. Package tier does this for a bucket.
func ExampleLog_ReleaseSegment() {
	dir := must(os.MkdirTemp("", "example"))
	defer os.RemoveAll(dir)
	manager := must(localog.OpenManager([]string{dir}, localog.Options{Logger: slog.New(slog.DiscardHandler)}))
	defer manager.Close()
	orders := must(manager.Create(localog.Partition{Topic: "orders"}, localog.Origin{TopicID: localog.NewTopicID()}))
	must(orders.Append(oneBatch("tea", "milk"), localog.AppendOptions{}))
	must(orders.Roll())

	for _, segment := range orders.CommittedSegments() {
		fmt.Println("copy", filepath.Base(segment.LogPath))
		if err := orders.ReleaseSegment(segment); err != nil {
			log.Fatal(err)
		}
	}
	fmt.Printf("%+v\n", orders.Offsets())
	// Output:
	// copy 00000000000000000000.log
	// {Start:0 LocalStart:2 HighWatermark:2 End:2}
}
