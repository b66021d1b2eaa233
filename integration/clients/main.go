// Command clients prints a topic's records with one of Go's Kafka libraries, until it gets SIGTERM.
// The test in ../kafka runs it, and consume.py, against a broker and against Tiercel's listener.
//
//	clients LIBRARY ADDRESS TOPIC ISOLATION GROUP
//
// With an empty GROUP, it assigns itself every partition. This is a module of its own, so that
// programs which import Tiercel do not depend on these libraries.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"os/signal"
	"syscall"
	"time"
)

type job struct {
	address, topic, group string
	committed             bool
}

var libraries = map[string]func(context.Context, job) error{
	"franz-go": consumeWithFranz,
	"sarama":   consumeWithSarama,
	"kafka-go": consumeWithKafkaGo,
}

func main() {
	if len(os.Args) != 6 || libraries[os.Args[1]] == nil {
		log.Fatal("usage: clients franz-go|sarama|kafka-go ADDRESS TOPIC ISOLATION GROUP")
	}
	ctx, stop := signal.NotifyContext(context.Background(), syscall.SIGTERM)
	j := job{address: os.Args[2], topic: os.Args[3], committed: os.Args[4] == "read_committed", group: os.Args[5]}
	err := libraries[os.Args[1]](ctx, j)
	if ctx.Err() == nil {
		log.Fatal("stopped early: ", err)
	}
	stop()
}

// printRecord tells null from empty.
func printRecord(partition int32, offset int64, at time.Time, key, value []byte, headers [][]byte) {
	line := fmt.Sprintf("Partition:%d\tOffset:%d\t%d", partition, offset, at.UnixMilli())
	for _, field := range append([][]byte{key, value}, headers...) {
		if field == nil {
			field = []byte("NULL")
		}
		line += "\t" + string(field)
	}
	fmt.Println(line)
}
