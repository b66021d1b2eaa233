package main

import (
	"context"

	"github.com/twmb/franz-go/pkg/kgo"
)

func consumeWithFranz(ctx context.Context, j job) error {
	options := []kgo.Opt{kgo.SeedBrokers(j.address), kgo.ConsumeTopics(j.topic)}
	if j.committed {
		options = append(options, kgo.FetchIsolationLevel(kgo.ReadCommitted()))
	}
	if j.group != "" {
		options = append(options, kgo.ConsumerGroup(j.group), kgo.GreedyAutoCommit())
	}
	client, err := kgo.NewClient(options...)
	if err != nil {
		return err
	}
	defer client.Close()
	for {
		fetches := client.PollFetches(ctx)
		if err := fetches.Err(); err != nil {
			return err
		}
		for r := range fetches.RecordsAll() {
			var headers [][]byte
			for _, h := range r.Headers {
				headers = append(headers, []byte(h.Key), h.Value)
			}
			printRecord(r.Partition, r.Offset, r.Timestamp, r.Key, r.Value, headers)
		}
	}
}
