package bench

import (
	"context"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

// dialProbe returns a function that fetches the batch at an offset of the topic "tail".
func dialProbe(protocol, address string, offset int64) (probe func() error, _ error) {
	if protocol == "kafka" {
		conn, err := net.Dial("tcp", address)
		request := kafkaFetch("tail", offset, 16*kib)
		return func() error { return exchangeFetch(conn, request) }, err
	}
	conn, err := stockClient.dial(address)
	return func() error { _, _, err := fetch(context.Background(), conn, "tail", offset, 16*kib); return err }, err
}

// probeTail fetches one batch from the sidecar and as much from the plain server,
// in turn, and prints their latencies. It has a process of its own, so that it
// does not queue behind the crowd's goroutines.
func probeTail(args []string) error {
	duration, err := time.ParseDuration(args[1])
	if err != nil {
		return err
	}
	offset, err := strconv.ParseInt(args[2], 10, 64)
	if err != nil {
		return err
	}
	names := []string{"tiercel", "plain"}
	probes, latencies := make([]func() error, len(names)), make([][]float64, len(names))
	for i := range names {
		if probes[i], err = dialProbe(args[0], args[3+i], offset); err != nil {
			return err
		}
	}
	for end := time.Now().Add(duration); time.Now().Before(end) || len(latencies[0]) < 2; {
		for i, probe := range probes {
			time.Sleep(2 * time.Millisecond)
			began := time.Now()
			if err := probe(); err != nil {
				return err
			}
			latencies[i] = append(latencies[i], time.Since(began).Seconds()*1000)
		}
	}
	result := figures{}
	for i, name := range names {
		connected := latencies[i][1:]
		result[name+" p50 ms"], result[name+" p99 ms"] = percentile(connected, 0.5), percentile(connected, 0.99)
	}
	result["p99 x plain"] = result["tiercel p99 ms"] / result["plain p99 ms"]
	return json.NewEncoder(os.Stdout).Encode(result)
}

// BenchmarkTailFetch times a fetch of a hosted log's last batch, while 8 clients
// replay remote history and ask for 1 GiB each time. The plain server has no
// other clients, and so shows what the busy machine alone adds.
func BenchmarkTailFetch(b *testing.B) {
	segmentBytes, duration := scaled[int64](gib), scaled(10*time.Second)
	r := newRig(b, 8*segmentBytes)
	history, s := r.tiered("history", 4, segmentBytes), r.sidecar()
	tail := r.host(s, "tail", mib)
	s.stop()
	proxy, listener := r.behindProxy(), testenv.ReserveAddress(b)
	for _, protocol := range []string{"grpc", "kafka"} {
		b.Run(protocol, func(b *testing.B) {
			r := r.in(b)
			plain := r.serve(r.helper(map[string]string{"grpc": "plain", "kafka": "plain-kafka"}[protocol], tail.logs[0]))
			beside := func(name string, readers int64, settings ...string) side {
				return side{name, func() figures {
					s := r.sidecar(append(settings, "kafka.listen="+listener)...)
					defer s.stop()
					address, read := s.address, s.grpcReader(gib)
					if protocol == "kafka" {
						address, read = listener, kafkaReader(listener)
					}
					stop := s.crowd(readers, read, history, proxy)
					probe := r.helper("probe", protocol, duration.String(), fmt.Sprint(tail.endOffset-1), address, plain.address)
					probe.Stderr = os.Stderr
					output, err := probe.Output()
					require.NoError(b, err)
					result := stop()
					require.NoError(b, json.Unmarshal(output, &result))
					return result
				}}
			}
			t := compare(b, *rounds, beside("idle", 0), beside("default cap", 8),
				beside("no priority", 8, "fetch.live.priority.enable=false"),
				// The default budget would limit a Kafka reply to less than the default cap does.
				beside("no cap", 8, "fetch.max.bytes=1TiB", "memory.budget.bytes=8GiB"))
			t.ratio(speed, "default cap", "no priority")
		})
	}
}
