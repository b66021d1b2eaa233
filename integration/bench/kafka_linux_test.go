package bench

import (
	"bufio"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// fetchVersion is the last whose reply has a header of fixed size.
const fetchVersion = 11

// greedyConsumer asks for 1 GiB in each fetch.
func greedyConsumer(address string, from map[string]map[int32]kgo.Offset) (*kgo.Client, error) {
	return kgo.NewClient(kgo.SeedBrokers(address), kgo.ConsumePartitions(from),
		kgo.BrokerMaxReadBytes(gib), kgo.FetchMaxBytes(gib), kgo.FetchMaxPartitionBytes(gib))
}

func kafkaReader(address string) reader {
	return func(ctx context.Context, p partition, offset int64, got func(int64)) error {
		client, err := greedyConsumer(address, map[string]map[int32]kgo.Offset{p.topic: {0: kgo.NewOffset().At(offset)}})
		if err != nil {
			return err
		}
		defer client.Close()
		for {
			fetches := client.PollFetches(ctx)
			if err := fetches.Err(); err != nil {
				return err
			}
			got(int64(fetches.NumRecords()) * recordBytes)
			if offset += int64(fetches.NumRecords()); offset == p.endOffset {
				offset = 0
				client.SetOffsets(map[string]map[int32]kgo.EpochOffset{p.topic: {0: {Epoch: -1}}})
			}
		}
	}
}

// kafkaFetch returns a request as it is sent.
func kafkaFetch(topic string, offset int64, maxBytes int32) []byte {
	request, asked := kmsg.NewPtrFetchRequest(), kmsg.NewFetchRequestTopicPartition()
	asked.FetchOffset, asked.PartitionMaxBytes = offset, maxBytes
	request.Version, request.MaxBytes, request.MinBytes, request.MaxWaitMillis = fetchVersion, maxBytes, 1, 500
	request.Topics = []kmsg.FetchRequestTopic{{Topic: topic, Partitions: []kmsg.FetchRequestTopicPartition{asked}}}
	return kmsg.NewRequestFormatter().AppendRequest(nil, request, 1)
}

func readFrame(from io.Reader) ([]byte, error) {
	var size uint32
	if err := binary.Read(from, binary.BigEndian, &size); err != nil {
		return nil, err
	}
	frame := make([]byte, size)
	_, err := io.ReadFull(from, frame)
	return frame, err
}

// exchangeFetch fails unless the reply has batches.
func exchangeFetch(conn net.Conn, request []byte) error {
	if _, err := conn.Write(request); err != nil {
		return err
	}
	frame, err := readFrame(conn)
	if err != nil {
		return err
	}
	reply := kmsg.FetchResponse{Version: fetchVersion}
	if err := reply.ReadFrom(frame[4:]); err != nil || len(reply.Topics[0].Partitions[0].RecordBatches) == 0 {
		return fmt.Errorf("the reply is %+v: %w", reply, err)
	}
	return nil
}

// servePlainKafka answers every request as a fetch of a file's first 16 KiB. It decodes and checks nothing.
func servePlainKafka(args []string) error {
	file, err := os.Open(args[0])
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	fmt.Fprintf(os.Stderr, "msg=serving address=%s\n", listener.Addr())
	batches, frame := make([]byte, 16*kib), []byte(nil)
	reply := kmsg.FetchResponse{Version: fetchVersion, Topics: []kmsg.FetchResponseTopic{
		{Partitions: []kmsg.FetchResponseTopicPartition{{RecordBatches: batches}}},
	}}
	for {
		conn, err := listener.Accept()
		if err != nil {
			return err
		}
		for requests := bufio.NewReader(conn); err == nil; {
			if _, err = readFrame(requests); err == nil {
				_, err = file.ReadAt(batches, 0)
			}
			if err == nil {
				frame = reply.AppendTo(append(frame[:0], 0, 0, 0, 0, 0, 0, 0, 1))
				binary.BigEndian.PutUint32(frame, uint32(len(frame)-4))
				_, err = conn.Write(frame)
			}
		}
		_ = conn.Close()
	}
}
