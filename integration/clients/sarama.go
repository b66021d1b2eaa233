package main

import (
	"context"
	"log"
	"os"

	"github.com/IBM/sarama"
)

func consumeWithSarama(ctx context.Context, j job) error {
	sarama.Logger = log.New(os.Stderr, "", log.LstdFlags)
	config := sarama.NewConfig()
	config.Consumer.Offsets.Initial = sarama.OffsetOldest
	if j.committed {
		config.Consumer.IsolationLevel = sarama.ReadCommitted
	}
	if j.group != "" {
		group, err := sarama.NewConsumerGroup([]string{j.address}, j.group, config)
		if err != nil {
			return err
		}
		defer group.Close()
		for err == nil && ctx.Err() == nil {
			err = group.Consume(ctx, []string{j.topic}, saramaPrinter{})
		}
		return err
	}
	consumer, err := sarama.NewConsumer([]string{j.address}, config)
	if err != nil {
		return err
	}
	partitions, err := consumer.Partitions(j.topic)
	if err != nil {
		return err
	}
	for _, number := range partitions {
		partition, err := consumer.ConsumePartition(j.topic, number, sarama.OffsetOldest)
		if err != nil {
			return err
		}
		go func() {
			for m := range partition.Messages() {
				printSarama(m)
			}
		}()
	}
	<-ctx.Done()
	return nil
}

type saramaPrinter struct{}

func (saramaPrinter) Setup(sarama.ConsumerGroupSession) error   { return nil }
func (saramaPrinter) Cleanup(sarama.ConsumerGroupSession) error { return nil }

func (saramaPrinter) ConsumeClaim(session sarama.ConsumerGroupSession, claim sarama.ConsumerGroupClaim) error {
	for m := range claim.Messages() {
		session.MarkMessage(m, "")
		printSarama(m)
	}
	return nil
}

func printSarama(m *sarama.ConsumerMessage) {
	var headers [][]byte
	for _, h := range m.Headers {
		headers = append(headers, h.Key, h.Value)
	}
	printRecord(m.Partition, m.Offset, m.Timestamp, m.Key, m.Value, headers)
}
