package kafka_test

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testcerts"
)

// Each client reads a topic from a broker. The broker is killed, and each must get the same from the
// listener, as far as the topic was tiered. scripts/clients.sh installs the clients.
func TestClientsReadFromTheListenerWhatTheyReadFromTheBroker(t *testing.T) {
	eachRelease(t, func(t *testing.T, r release) {
		c, store := startTieringBroker(t, r)
		topic := tierTopic(c, store, "history", rand.New(rand.NewPCG(printedSeed(t), 0)))
		kafka := c.brokers[0]

		fromBroker := map[string]*printed{}
		for _, c := range allConsumers(r) {
			for _, job := range c.readings() {
				fromBroker[job.name] = new(printed)
			}
		}
		eachReading(t, "broker", r, func(t *testing.T, job reading) {
			*fromBroker[job.name] = job.fromBroker(t, kafka.address, topic)
		})
		toolsSaid := runTools(t, r, kafka.address, topic)
		kafka.kill()

		_, listener := startListener(t, store, "listener")
		eachReading(t, "listener", r, func(t *testing.T, job reading) {
			job.requireSame(t, listener.address, topic, *fromBroker[job.name])
			if job.group != "" {
				job.requireCommitted(t, listener.address, topic, *fromBroker[job.name])
			}
		})
		t.Run("tools", func(t *testing.T) {
			requireToolsAgree(t, topic, toolsSaid, runTools(t, r, listener.address, topic))
		})
		t.Run("mutual TLS", func(t *testing.T) {
			address, consumers := startSecureListener(t, r, store)
			for _, consumer := range consumers {
				t.Run(consumer.name, func(t *testing.T) {
					job := newReading(consumer, committed, true)
					job.requireSame(t, address, topic, *fromBroker[job.name])
				})
			}
		})
	})
}

// consumer is a program that prints a line for each record, until it gets SIGTERM.
type consumer struct {
	name    string
	command func(t *testing.T, address, topic string, job reading) *exec.Cmd
	// showsAborted is true of a client that drops nothing at read_committed, from a broker either.
	showsAborted bool
}

func allConsumers(r release) []consumer {
	script := filepath.Join(testenv.ModuleDir(), "integration", "clients", "consume.py")
	kafkaGo := library("kafka-go", "go-clients")
	kafkaGo.showsAborted = true
	return []consumer{
		consoleConsumer(r), kcat(),
		library("confluent-kafka", "python/bin/python", script),
		library("kafka-python", "python/bin/python", script),
		library("aiokafka", "python/bin/python", script),
		library("sarama", "go-clients"), library("franz-go", "go-clients"), kafkaGo,
	}
}

func library(name, program string, args ...string) consumer {
	return consumer{name: name, command: func(t *testing.T, address, topic string, job reading) *exec.Cmd {
		path := filepath.Join(testenv.ModuleDir(), ".tools", "clients", program)
		if _, err := os.Stat(path); err != nil {
			testenv.Missing(t, name+", which scripts/clients.sh installs")
		}
		return exec.Command(path, slices.Concat(args, []string{name, address, topic, job.isolation, job.group})...)
	}}
}

func kcat(options ...string) consumer {
	return consumer{name: "kcat", command: func(t *testing.T, address, topic string, job reading) *exec.Cmd {
		if _, err := exec.LookPath("kcat"); err != nil {
			testenv.Missing(t, "kcat")
		}
		mode := []string{"-C", "-t", topic, "-o", "beginning"}
		if job.group != "" {
			mode = []string{"-X", "auto.offset.reset=earliest", "-G", job.group, topic}
		}
		return exec.Command("kcat", slices.Concat([]string{
			"-b", address, "-u", "-X", "isolation.level=" + job.isolation, "-X", "check.crcs=true",
			"-f", `Partition:%p\tOffset:%o\t%T\t%K %k\t%S %s\t%h\n`,
		}, options, mode)...)
	}}
}

// consoleConsumer assigns itself only one partition at a time.
func consoleConsumer(r release, options ...string) consumer {
	return consumer{name: "console", command: func(_ *testing.T, address, topic string, job reading) *exec.Cmd {
		args := []string{"--bootstrap-server", address, "--topic", topic, "--isolation-level", job.isolation}
		for _, field := range []string{"timestamp", "partition", "offset", "headers", "key"} {
			args = append(args, "--property", "print."+field+"=true")
		}
		mode := []string{"--group", job.group, "--from-beginning"}
		if job.group == "" {
			mode = []string{"--partition", fmt.Sprint(job.partitions[0]), "--offset", "earliest"}
		}
		return r.tool("consumer.ConsoleConsumer", slices.Concat(args, mode, options)...)
	}}
}

// startSecureListener returns a listener that needs a client's certificate, and clients that have one.
func startSecureListener(t *testing.T, r release, store *bucket) (address string, _ []consumer) {
	authority := testcerts.NewAuthority(t)
	serverCert, serverKey := authority.IssueServer(t)
	_, listener := startListener(t, store, "secure-listener", "tls.cert.file="+serverCert, "tls.key.file="+serverKey,
		"tls.client.ca.file="+authority.File, "auth.read.identities=analytics")
	cert, key := authority.Issue(t, testcerts.Named("analytics"))
	keystore, properties := filepath.Join(t.TempDir(), "keystore.pem"), filepath.Join(t.TempDir(), "client.properties")
	require.NoError(t, os.WriteFile(keystore, []byte(output(t, exec.Command("cat", key, cert))), 0o600))
	require.NoError(t, os.WriteFile(properties, []byte("security.protocol=SSL\n"+
		"ssl.keystore.type=PEM\nssl.keystore.location="+keystore+"\n"+
		"ssl.truststore.type=PEM\nssl.truststore.location="+authority.File+"\n"), 0o600))
	return listener.address, []consumer{
		consoleConsumer(r, "--consumer.config", properties),
		kcat("-X", "security.protocol=ssl", "-X", "ssl.ca.location="+authority.File,
			"-X", "ssl.certificate.location="+cert, "-X", "ssl.key.location="+key),
	}
}

// reading is one way in which one client reads the topic.
type reading struct {
	consumer
	name, isolation, group string
	partitions             []int32
}

func newReading(c consumer, isolation string, inGroup bool) reading {
	job := reading{consumer: c, name: c.name + "-" + isolation, isolation: isolation, partitions: writtenPartitions}
	switch {
	case inGroup:
		job.name += "-group"
		job.group = job.name
	case c.name == "console":
		job.partitions = []int32{abortsLate}
	}
	return job
}

func (c consumer) readings() []reading {
	return []reading{
		newReading(c, uncommitted, false), newReading(c, uncommitted, true),
		newReading(c, committed, false), newReading(c, committed, true),
	}
}

func eachReading(t *testing.T, side string, r release, test func(*testing.T, reading)) {
	t.Run(side, func(t *testing.T) {
		for _, c := range allConsumers(r) {
			t.Run(c.name, func(t *testing.T) {
				t.Parallel()
				for _, job := range c.readings() {
					t.Run(job.name, func(t *testing.T) { test(t, job) })
				}
			})
		}
	})
}

// printed has a client's lines, by partition.
type printed [numPartitions][]printedRecord

type printedRecord struct {
	offset int64
	line   string
}

var recordPosition = regexp.MustCompile(`Partition:(\d+)\tOffset:(\d+)\t`)

// read runs the client until it has printed each partition's last offset, and returns all that it printed.
func (job reading) read(t *testing.T, address, topic string, last map[int32]int64) printed {
	cmd, p := job.command(t, address, topic, job), newProcess(t, job.name)
	stdout, err := os.Create(filepath.Join(t.TempDir(), "records"))
	require.NoError(t, err)
	defer stdout.Close()
	cmd.Stdout = stdout
	p.run(cmd)
	parse := func() (records printed) {
		content, err := os.ReadFile(stdout.Name())
		require.NoError(t, err)
		for line := range strings.Lines(string(content)) {
			if match := recordPosition.FindStringSubmatch(line); match != nil {
				n := numbers(t, match[1:]...)
				records[n[0]] = append(records[n[0]], printedRecord{n[1], line})
			}
		}
		return records
	}
	await(t, job.name+" to read to the end", func() error {
		require.True(t, p.running(), "%s has exited", job.name)
		records := parse()
		for number, offset := range last {
			if got := records[number]; len(got) == 0 || got[len(got)-1].offset < offset {
				return fmt.Errorf("partition %d has given %d records, and none at %d", number, len(got), offset)
			}
		}
		return nil
	})
	p.stop()
	return parse()
}

// fromBroker returns what the client prints of the records that are in the bucket.
func (job reading) fromBroker(t *testing.T, address string, topic *tieredTopic) printed {
	shown := job.isolation
	if job.showsAborted {
		shown = uncommitted
	}
	offsets, last := map[int32][]int64{}, map[int32]int64{}
	for _, number := range job.partitions {
		offsets[number] = offsetsWithin(topic.partitions[number].records[shown], 0, math.MaxInt64)
		last[number] = slices.Max(offsets[number])
	}
	records := job.read(t, address, topic.name, last)
	for _, number := range job.partitions {
		var got []int64
		for _, r := range records[number] {
			got = append(got, r.offset)
		}
		if !job.showsAborted {
			requireSame(t, offsets[number], got, fmt.Sprint("the offsets of partition ", number))
		}
		records[number] = slices.DeleteFunc(records[number], func(r printedRecord) bool {
			return r.offset >= topic.partitions[number].ends[job.isolation]
		})
	}
	return records
}

func (job reading) requireSame(t *testing.T, address string, topic *tieredTopic, want printed) {
	job.command(t, address, topic.name, job) // This skips the test if the client is missing.
	last := map[int32]int64{}
	for _, number := range job.partitions {
		require.NotEmpty(t, want[number], "the client has not read the topic from the broker")
		last[number] = want[number][len(want[number])-1].offset
	}
	got := job.read(t, address, topic.name, last)
	for _, number := range job.partitions {
		requireSame(t, want[number], got[number], fmt.Sprint("partition ", number))
	}
	require.Empty(t, got[neverWritten])
}

// requireCommitted checks that a client in a group has committed, as it stopped, all that it printed.
func (job reading) requireCommitted(t *testing.T, address string, topic *tieredTopic, records printed) {
	request := &kmsg.OffsetFetchRequest{
		Version: 2, Group: job.group,
		Topics: []kmsg.OffsetFetchRequestTopic{{Topic: topic.name, Partitions: job.partitions}},
	}
	for _, p := range ask[*kmsg.OffsetFetchResponse](endpoint{t, address}, request).Topics[0].Partitions {
		last := records[p.Partition][len(records[p.Partition])-1]
		require.Greater(t, p.Offset, last.offset, "the offset committed for partition %d", p.Partition)
		require.LessOrEqual(t, p.Offset, topic.partitions[p.Partition].ends[job.isolation])
	}
}
