package kafka_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
)

// host is a sidecar that takes Kafka producers, with Kafka's tools of one release.
type host struct {
	*sidecar
	kafka   endpoint
	release release
}

func startHost(t *testing.T, r release, diskBytes int64, settings ...string) host {
	address := testenv.ReserveAddress(t)
	s := newSidecar(t, newBucket(t), "host", append(settings, "kafka.listen="+address)...)
	s.dir = testenv.LargeDir(t, diskBytes)
	s.start()
	return host{s, endpoint{t, address}, r}
}

// command returns one of Kafka's tools, by the name of its script.
func (h host) command(script, args string) *exec.Cmd {
	class := map[string]string{
		"topics": topicsTool, "get-offsets": offsetsTool, "log-dirs": "LogDirsCommand", "configs": "ConfigCommand",
		"delete-records": "DeleteRecordsCommand", "console-producer": "ConsoleProducer",
		"verifiable-producer": "VerifiableProducer", "verifiable-consumer": "VerifiableConsumer",
	}[script]
	cmd := h.release.tool(class, append([]string{"--bootstrap-server", h.kafka.address}, strings.Fields(args)...)...)
	if script == "configs" && h.release.minor() < "4.4" {
		cmd.Args[slices.Index(cmd.Args, "org.apache.kafka.tools."+class)] = "kafka.admin.ConfigCommand"
	} else if script == "console-producer" && h.release.minor() < "4.0" {
		cmd.Args[slices.Index(cmd.Args, "org.apache.kafka.tools."+class)] = "kafka.tools.ConsoleProducer"
	}
	return cmd
}

func (h host) tool(script, args string) string { return output(h.t, h.command(script, args)) }

func (h host) requireRefusal(reason string, cmd *exec.Cmd) {
	said, _ := cmd.CombinedOutput()
	assert.Contains(h.t, string(said), reason, "%s", cmd)
}

func TestProducersGetTheSameAnswersFromABrokerAndTheListener(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		c := newCluster(t, r)
		c.start()
		for _, e := range []endpoint{{t, c.brokers[0].address}, startHost(t, r, 1<<30).kafka} {
			ask[*kmsg.CreateTopicsResponse](e, &kmsg.CreateTopicsRequest{Version: 7, TimeoutMillis: 60_000,
				Topics: []kmsg.CreateTopicsRequestTopic{{Topic: "t", NumPartitions: 1, ReplicationFactor: 1}}})
			e.offsetAt("t", 0, latestTime)
			for _, c := range testlog.ProduceCases("t") {
				answer := ask[*kmsg.ProduceResponse](e, c.Request).Topics[0].Partitions[0]
				assert.Equal(t, c.Err, kerr.ErrorForCode(answer.ErrorCode), "%s, at %s", c.Name, e.address)
				assert.Equal(t, c.BaseOffset, answer.BaseOffset, "%s, at %s", c.Name, e.address)
			}
		}
	})
}

func TestProducersTopicsAreRunWithKafkasTools(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		h := startHost(t, r, 1<<30)
		h.tool("topics", "--create --topic t --partitions 2 --config cleanup.policy=delete --config retention.ms=86400000")
		h.tool("topics", "--alter --topic t --partitions 3")
		h.tool("configs", "--alter --topic t --add-config segment.bytes=8589934592 --delete-config retention.ms")
		assert.Regexp(t, `PartitionCount: 3\s.*Configs: segment.bytes=8589934592\n`, h.tool("topics", "--describe --topic t"))
		h.tool("configs", "--alter --entity-type brokers --entity-default --add-config log.segment.bytes=17179869184")
		h.tool("configs", "--alter --broker 0 --add-config fetch.max.bytes=4294967296")
		described := h.tool("configs", "--describe --broker 0")
		assert.Contains(t, described, "log.segment.bytes=17179869184")
		assert.Contains(t, described, "fetch.max.bytes=4294967296")

		produce := h.command("console-producer", "--topic new")
		produce.Stdin = strings.NewReader("one\ntwo\nthree\n")
		output(t, produce)
		file := filepath.Join(t.TempDir(), "offsets.json")
		require.NoError(t, os.WriteFile(file, []byte(`{"version":1,"partitions":[{"topic":"new","partition":0,"offset":2}]}`), 0o600))
		assert.Contains(t, h.tool("delete-records", "--offset-json-file "+file), "low_watermark: 2")
		assert.Equal(t, "new:0:2\n", h.tool("get-offsets", "--topic new --time earliest"))
		assert.Contains(t, h.tool("log-dirs", "--describe --topic-list t"), `"partition":"t-2","size":0`)
		h.tool("topics", "--delete --topic t")
		assert.Equal(t, "new\n", h.tool("topics", "--list"))

		h.requireRefusal("cluster of one broker", h.command("topics", "--create --topic u --replication-factor 3"))
		h.requireRefusal("never compacts", h.command("configs", "--alter --topic new --add-config cleanup.policy=compact"))
		h.requireRefusal("does not support transactions", h.performance("--topic new --num-records 1 --record-size 1 "+
			"--transaction-duration-ms 1000 --transactional-id x"))
	})
}

func (h host) performance(args string) *exec.Cmd {
	return h.release.tool("ProducerPerformance", strings.Fields(args+" --throughput -1 --producer-props "+
		"batch.size=1000000 bootstrap.servers="+h.kafka.address)...)
}

// events returns the lines of VerifiableProducer or VerifiableConsumer that have a name.
func events(t *testing.T, printed, name string) (found []verifiableEvent) {
	for line := range strings.Lines(printed) {
		var e verifiableEvent
		if strings.HasPrefix(line, "{") && json.Unmarshal([]byte(line), &e) == nil && e.Name == name {
			found = append(found, e)
		}
	}
	require.NotContains(t, printed, "producer_send_error")
	return found
}

type verifiableEvent struct {
	Name, Value string
	Offset      int64
	Success     bool
}

func TestProducersVerifiableClientsAgreeThroughKills(t *testing.T) {
	const count = 60_000
	eachRelease(t, func(t *testing.T, r release) {
		h := startHost(t, r, 1<<30, "log.segment.bytes=64KiB", "log.local.retention.bytes=0")
		h.tool("topics", "--create --topic t")
		// The tool turns retries off, and with them idempotence, unless a file says otherwise.
		file := filepath.Join(t.TempDir(), "producer.properties")
		require.NoError(t, os.WriteFile(file, []byte("enable.idempotence=true\nretries=2147483647\nbatch.size=200\n"), 0o600))
		producer := newProcess(t, "producer")
		producer.run(h.command("verifiable-producer",
			fmt.Sprint("--topic t --acks -1 --throughput 5000 --max-messages ", count, " --producer.config ", file)))
		for kill := int64(1); kill <= 5; kill++ {
			await(t, "more records", func() error { return errUnless(h.kafka.offsetAt("t", 0, latestTime) > kill*count/7, kill) })
			h.kill()
			h.start()
		}
		receive(t, "the producer to finish", producer.exited)
		consumed := h.tool("verifiable-consumer", fmt.Sprint("--topic t --group-id g --verbose --max-messages ", count))
		for _, seen := range [][]verifiableEvent{
			events(t, producer.log(), "producer_send_success"), events(t, consumed, "record_data"),
		} {
			require.Equal(t, count, len(seen))
			for i, e := range seen {
				require.Equal(t, [2]any{strconv.Itoa(i), int64(i)}, [2]any{e.Value, e.Offset})
			}
		}
		assert.EqualValues(t, count, h.kafka.offsetAt("t", 0, latestTime))
		assert.True(t, events(t, consumed, "offsets_committed")[0].Success)
	})
}

func TestProducersFillOneSegmentPast4GiB(t *testing.T) {
	const records, recordBytes = 45_000, 100_000
	all := releases(t)
	h := startHost(t, all[len(all)-1], 15<<30)
	h.tool("topics", "--create --topic large")
	h.tool("configs", "--alter --topic large --add-config segment.bytes=8589934592,local.retention.bytes=0")
	// Each value is different, and can be checked by its offset.
	produce := h.command("console-producer", "--topic large --batch-size 1000000")
	lines, err := produce.StdinPipe()
	require.NoError(t, err)
	value := func(offset int64) string { return strings.Repeat(fmt.Sprintf("%010d", offset), recordBytes/10) }
	go func() {
		defer lines.Close()
		for offset := range int64(records) {
			fmt.Fprintln(lines, value(offset))
		}
	}()
	output(t, produce)

	logs, err := filepath.Glob(filepath.Join(h.dir, "logs", "large-0", "*.log"))
	require.NoError(t, err)
	require.Len(t, logs, 1)
	info, err := os.Stat(logs[0])
	require.NoError(t, err)
	require.Greater(t, info.Size(), int64(4<<30))
	require.Contains(t, h.tool("log-dirs", "--describe"), fmt.Sprint(`"partition":"large-0","size":`, info.Size(), ","))

	h.tool("configs", "--alter --topic large --add-config segment.ms=1")
	await(t, "the segment to leave the disk", func() error {
		start := h.kafka.offsetAt("large", 0, earliestLocalTime)
		return errUnless(start == records, start)
	})
	require.NoFileExists(t, logs[0])
	require.Equal(t, info.Size(), h.segments("large")[0].SegmentSizeInBytes)

	consume := h.release.tool("consumer.ConsoleConsumer", "--bootstrap-server", h.kafka.address, "--topic", "large",
		"--from-beginning", "--max-messages", fmt.Sprint(records), "--timeout-ms", "120000")
	checked := &valueChecker{value: value}
	consume.Stdout = checked
	require.NoError(t, consume.Run())
	assert.EqualValues(t, records, checked.lines)
	t.Logf("one segment of %d bytes", info.Size())
}

// valueChecker counts the lines written to it, and fails at one that is not its offset's value.
type valueChecker struct {
	value func(offset int64) string
	rest  string
	lines int64
}

func (c *valueChecker) Write(p []byte) (int, error) {
	for left := p; len(left) > 0; {
		if c.rest == "" {
			c.rest = c.value(c.lines) + "\n"
		}
		n := min(len(left), len(c.rest))
		if string(left[:n]) != c.rest[:n] {
			return 0, fmt.Errorf("record %d is wrong", c.lines)
		}
		if left, c.rest = left[n:], c.rest[n:]; c.rest == "" {
			c.lines++
		}
	}
	return len(p), nil
}

func TestProducersOfOtherLibrariesWriteWithEveryCodec(t *testing.T) {
	h := startHost(t, releases(t)[0], 1<<30)
	clients := filepath.Join(testenv.ModuleDir(), ".tools", "clients")
	python := []string{clients + "/python/bin/python", filepath.Join(testenv.ModuleDir(), "integration", "clients", "produce.py")}
	var lines []string
	for i := range 2000 {
		lines = append(lines, fmt.Sprintf("record %0100d", i))
	}
	for _, library := range []string{"kcat", "confluent-kafka", "kafka-python", "aiokafka"} {
		for number, codec := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
			topic := library + "." + codec
			args := append(slices.Clone(python), library, h.kafka.address, topic, codec)
			if library == "kcat" {
				args = []string{"kcat", "-P", "-b", h.kafka.address, "-t", topic, "-X", "enable.idempotence=true",
					"-X", "compression.codec=" + codec}
			}
			produce := exec.Command(args[0], args[1:]...)
			produce.Stdin = strings.NewReader(strings.Join(lines, "\n") + "\n")
			output(t, produce)

			reader, err := kgo.NewClient(kgo.SeedBrokers(h.kafka.address), kgo.ConsumeTopics(topic))
			require.NoError(t, err)
			require.EqualValues(t, len(lines), h.kafka.offsetAt(topic, 0, latestTime), topic)
			var values []string
			used := false
			for len(values) < len(lines) {
				fetches := reader.PollFetches(t.Context())
				require.NoError(t, fetches.Err())
				for _, record := range fetches.Records() {
					values, used = append(values, string(record.Value)), used || int(record.Attrs.CompressionType()) == number
				}
			}
			reader.Close()
			assert.True(t, slices.Equal(lines, values) && used, topic)
		}
	}
	h.requireRefusal("does not support transactions",
		exec.Command("kcat", "-P", "-b", h.kafka.address, "-t", "t", "-X", "transactional.id=x", "-m", "20"))
}
