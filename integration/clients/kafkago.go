package main

import (
	"context"
	"log"
	"time"

	"github.com/segmentio/kafka-go"
	"golang.org/x/sync/errgroup"
)

func consumeWithKafkaGo(ctx context.Context, j job) error {
	config := kafka.ReaderConfig{
		Brokers: []string{j.address}, Topic: j.topic, GroupID: j.group, MaxWait: 2 * time.Second,
		CommitInterval: time.Second, ErrorLogger: kafka.LoggerFunc(log.Printf),
	}
	if j.committed {
		config.IsolationLevel = kafka.ReadCommitted
	}
	if j.group != "" {
		return readWithKafkaGo(ctx, config)
	}
	partitions, err := kafka.LookupPartitions(ctx, "tcp", j.address, j.topic)
	if err != nil {
		return err
	}
	readers, ctx := errgroup.WithContext(ctx)
	for _, partition := range partitions {
		config := config
		config.Partition = partition.ID
		readers.Go(func() error { return readWithKafkaGo(ctx, config) })
	}
	return readers.Wait()
}

func readWithKafkaGo(ctx context.Context, config kafka.ReaderConfig) error {
	reader := kafka.NewReader(config)
	defer reader.Close()
	for {
		m, err := reader.ReadMessage(ctx)
		if err != nil {
			return err
		}
		var headers [][]byte
		for _, h := range m.Headers {
			headers = append(headers, []byte(h.Key), h.Value)
		}
		printRecord(int32(m.Partition), m.Offset, m.Time, m.Key, m.Value, headers)
	}
}
