package kafka_test

import (
	"context"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
)

const drillPartitions = 4

var drillTopics = []string{"clicks", "orders", "payments"}

// drill has a client of one cluster or listener.
type drill struct {
	*kadm.Client
	t       *testing.T
	ctx     context.Context
	address string
}

func newDrill(t *testing.T, address string) drill {
	ctx, cancel := context.WithTimeout(t.Context(), 7*waitLimit)
	t.Cleanup(cancel)
	d := drill{t: t, ctx: ctx, address: address}
	d.Client = kadm.NewClient(d.client())
	return d
}

func (d drill) client(options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(d.address), kgo.UnknownTopicRetries(-1),
		kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ProducerBatchCompression(kgo.NoCompression()))...)
	require.NoError(d.t, err)
	d.t.Cleanup(client.Close)
	return client
}

// write sends records of 100 KB to each partition, so that eleven fill a segment.
func (d drill) write(client *kgo.Client, label string, each int, topics ...string) {
	var records []*kgo.Record
	for _, topic := range topics {
		for i := range drillPartitions * each {
			value := testlog.Value(0, int64(i), 100_000, true)
			records = append(records, &kgo.Record{Topic: topic, Partition: int32(i % drillPartitions), Key: []byte(label), Value: value})
		}
	}
	require.NoError(d.t, client.ProduceSync(d.ctx, records...).FirstErr())
}

// read returns each partition's records as text, up to an offset in each, and leaves out those of aborted transactions.
func (d drill) read(ends kadm.ListedOffsets) map[string][]string {
	reader := d.client(kgo.ConsumeTopics(drillTopics...), kgo.FetchIsolationLevel(kgo.ReadCommitted()), kgo.KeepControlRecords())
	defer reader.Close()
	got, done := map[string][]string{}, map[string]bool{}
	for len(done) < len(drillTopics)*drillPartitions {
		fetches := reader.PollFetches(d.ctx)
		require.NoError(d.t, d.ctx.Err())
		for _, r := range fetches.Records() {
			name, end := fmt.Sprint(r.Topic, "-", r.Partition), ends[r.Topic][r.Partition].Offset
			if r.Offset < end && !r.Attrs.IsControl() {
				got[name] = append(got[name], fmt.Sprint(r.Offset, " ", string(r.Key), " ", r.Timestamp.UnixMilli(), " ", checksum(r.Value)))
			}
			if r.Offset >= end-1 {
				done[name] = true
			}
		}
	}
	return got
}

func (d drill) groupOffsets() map[string]int64 {
	fetched, err := d.FetchOffsets(d.ctx, "billing")
	require.NoError(d.t, err)
	offsets := map[string]int64{}
	fetched.Each(func(o kadm.OffsetResponse) { offsets[fmt.Sprint(o.Topic, "-", o.Partition)] = o.At })
	return offsets
}

// withSASL gives a broker a second listener, and returns its address.
func withSASL(b *broker) string {
	address := testenv.ReserveAddress(b.t)
	for i, setting := range b.settings {
		if strings.Contains(setting, "listeners=PLAINTEXT") {
			b.settings[i] += ",SASL_PLAINTEXT://" + address
		}
	}
	b.set("listener.security.protocol.map=PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_PLAINTEXT:SASL_PLAINTEXT")
	b.set("sasl.enabled.mechanisms=PLAIN", "listener.name.sasl_plaintext.plain.sasl.jaas.config="+
		`org.apache.kafka.common.security.plain.PlainLoginModule required user_tiercel="s3 cret";`)
	return address
}

func TestDrillRecoversALostClusterByTheManual(t *testing.T) {
	all := releases(t)
	store, old := newBucket(t), newCluster(t, all[len(all)-1], all[0])
	login := filepath.Join(t.TempDir(), "client.properties")
	require.NoError(t, os.WriteFile(login, []byte("security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\nsasl.jaas.config="+
		`org.apache.kafka.common.security.plain.PlainLoginModule required username="tiercel" password="s3 cret";`), 0o600))
	recording := []string{
		"cluster.bootstrap.servers=" + withSASL(old.brokers[0]) + "," + withSASL(old.brokers[1]),
		"cluster.client.config=" + login, "cluster.snapshot.interval.ms=1500", "store.compression=zstd",
	}
	var sidecars []*sidecar
	for _, b := range old.brokers {
		b.set("offsets.topic.num.partitions=1")
		sidecars = append(sidecars, newSidecarBeside(b, store, recording...))
		sidecars[len(sidecars)-1].start()
	}
	old.start()
	d := newDrill(t, old.brokers[0].address)
	want, ends := d.fillOldCluster(store, sidecars)
	wantOffsets := map[string]int64{"orders-0": 7, "clicks-1": ends["clicks"][1].Offset}

	t.Log("everything but the bucket is lost")
	for i, b := range old.brokers {
		sidecars[i].kill()
		b.kill()
		require.NoError(t, os.RemoveAll(b.dir))
	}
	old.kill()
	output(t, store.tiercel([]string{"verify", "--deep"}))
	assert.Contains(t, output(t, store.tiercel([]string{"gc", "--delete", "--grace", "0"})), "Kafka has deleted old (")
	assert.Regexp(t, `(?s)clicks +\S+ +live +4 .*\nold +\S+ +deleted `, output(t, store.tiercel([]string{"topics", "list"})))

	_, listener := startListener(t, store, "listener")
	fromBucket := newDrill(t, listener.address)
	assert.Equal(t, wantOffsets, fromBucket.groupOffsets())
	listed, err := fromBucket.ListTopics(d.ctx)
	require.NoError(t, err)
	assert.Equal(t, drillTopics, listed.Names())

	d = recoverByTheManual(t, store, all)
	assert.Equal(t, want, d.read(ends))
	assert.Equal(t, wantOffsets, d.groupOffsets())
	d.requireUsable(ends)

	t.Log("a sidecar of the new cluster is pointed at the old prefix")
	stray := newSidecar(t, store, "stray", "cluster.bootstrap.servers="+d.address, "cluster.snapshot.interval.ms=500")
	stray.start()
	await(t, "a complaint", func() error {
		status := output(t, stray.client("status"))
		return errUnless(strings.Contains(status, "ANOTHER CLUSTER"), status)
	})
}

// fillOldCluster returns the records that must come back, and the offsets at which the bucket ends.
func (d drill) fillOldCluster(store *bucket, sidecars []*sidecar) (map[string][]string, kadm.ListedOffsets) {
	t, everything := d.t, append([]string{"old"}, drillTopics...)
	created, err := d.CreateTopics(d.ctx, drillPartitions, 2, map[string]*string{
		"remote.storage.enable": new("true"), "segment.bytes": new("1048576"), "retention.ms": new("864000000"),
	}, everything...)
	require.NoError(t, err)
	require.NoError(t, created.Error())
	plain, transactional := d.client(), d.client(kgo.TransactionalID("pay"), kgo.TransactionTimeout(4*waitLimit))
	d.write(plain, "first", 12, everything...)
	for _, commit := range []kgo.TransactionEndTry{kgo.TryCommit, kgo.TryAbort, kgo.TryCommit} {
		require.NoError(t, transactional.BeginTransaction())
		d.write(transactional, fmt.Sprint("committed ", commit), 4, "orders", "payments")
		require.NoError(t, transactional.EndTransaction(d.ctx, commit))
	}
	// This transaction begins in the bucket, and ends in the active segment.
	require.NoError(t, transactional.BeginTransaction())
	d.write(transactional, "open", 1, "payments")
	d.write(plain, "last", 12, drillTopics...)
	require.NoError(t, transactional.EndTransaction(d.ctx, kgo.TryAbort))

	offsets := kadm.Offsets{}
	offsets.AddOffset("orders", 0, 5, -1)
	offsets.AddOffset("clicks", 2, 13, -1)
	deleted, err := d.DeleteRecords(d.ctx, offsets)
	require.NoError(t, err)
	require.NoError(t, deleted.Error())
	offsets = kadm.Offsets{}
	offsets.AddOffset("orders", 0, 7, -1)
	offsets.AddOffset("clicks", 1, 24, -1)
	await(t, "a commit", func() error { return d.CommitAllOffsets(d.ctx, "billing", offsets) })

	ends := d.awaitRecorded(sidecars[0], len(everything), false)
	want := d.read(ends)
	require.Less(t, ends["clicks"][1].Offset, int64(24), "the group is past the bucket's end")
	// Kafka leaves the history behind if it cannot reach the sidecars.
	for _, s := range sidecars {
		s.stop()
	}
	_, err = d.DeleteTopic(d.ctx, "old")
	require.NoError(t, err)
	sidecars[0].address = testenv.ReserveAddress(t)
	sidecars[0].start()
	d.awaitRecorded(sidecars[0], len(everything), true)
	require.NotEmpty(t, store.keys("old"))
	return want, ends
}

// awaitRecorded waits until status shows each partition with only its active segment left to tier.
func (d drill) awaitRecorded(s *sidecar, topics int, oldIsDeleted bool) (ends kadm.ListedOffsets) {
	await(d.t, "the snapshot to show that all is tiered", func() error {
		var status struct {
			Partitions []struct {
				Topic     string
				Partition int32
				Cluster   struct {
					Deleted bool
					End     int64 `json:"log_end_offset"`
					Tiered  int64 `json:"tiered_end_offset"`
				}
			}
		}
		text := output(d.t, s.client("status", "--json"))
		require.NoError(d.t, json.Unmarshal([]byte(text), &status))
		actual, err := d.ListEndOffsets(d.ctx, drillTopics...)
		ends = kadm.ListedOffsets{}
		for _, p := range status.Partitions {
			// The active segment has at most ten records and a marker.
			c := p.Cluster
			if c.Tiered == 0 || c.End-c.Tiered > 11 || c.End < actual[p.Topic][p.Partition].Offset ||
				c.Deleted != (oldIsDeleted && p.Topic == "old") {
				return fmt.Errorf("saw %+v, %w", p, err)
			}
			if ends[p.Topic] == nil {
				ends[p.Topic] = map[int32]kadm.ListedOffset{}
			}
			ends[p.Topic][p.Partition] = kadm.ListedOffset{Offset: c.Tiered}
		}
		return errUnless(err == nil && len(status.Partitions) == topics*drillPartitions, text)
	})
	return ends
}

// recoverByTheManual runs the commands of docs/cluster.md, with this test's addresses and paths.
func recoverByTheManual(t *testing.T, store *bucket, all []release) drill {
	c := newCluster(t, all[len(all)-1], all[0])
	for _, b := range c.brokers {
		b.set("offsets.topic.num.partitions=1")
		newSidecarBeside(b, store, "store.url=s3://"+store.Bucket+"/rebuilt").start()
	}
	c.start()
	manual, err := os.ReadFile(filepath.Join(testenv.ModuleDir(), "docs", "cluster.md"))
	require.NoError(t, err)
	steps := regexp.MustCompile(`(?m)^ +tiercel (restore --all .*)`).FindAllStringSubmatch(string(manual), -1)
	require.Len(t, steps, 3)
	step := func(number int, b *broker) *exec.Cmd {
		line := strings.NewReplacer("new-kafka:9092", b.address, "/var/lib/kafka/data", b.dir).Replace(steps[number-1][1])
		cmd := exec.Command(testenv.Binary(t), strings.Fields(line)...)
		cmd.Dir, cmd.Env = t.TempDir(), append(os.Environ(), store.Env()...)
		settings := "store.url=s3://" + store.Bucket + "/cluster\nstore.endpoint=" + store.url
		require.NoError(t, os.WriteFile(filepath.Join(cmd.Dir, "old.properties"), []byte(settings), 0o600))
		return cmd
	}
	assert.Contains(t, output(t, step(1, c.brokers[0])), "Created 3 topics with 12 partitions")
	refusal, _ := step(2, c.brokers[0]).CombinedOutput()
	assert.Contains(t, string(refusal), "stop it first")
	for _, b := range slices.Backward(c.brokers) {
		b.stop()
		assert.Equal(t, drillPartitions, strings.Count(output(t, step(2, b)), "is aborted"))
	}
	c.start()
	report := output(t, step(3, c.brokers[1]))
	t.Log(report)
	again := step(3, c.brokers[0])
	again.Args = append(again.Args, "--from-time", "2100-01-01")
	assert.Equal(t, report, output(t, again), "the last step can be repeated, and deletes nothing")
	assert.Equal(t, len(drillTopics)*drillPartitions, strings.Count(report, "had not been tiered"))
	assert.Contains(t, report, "group billing: its offset in clicks-1 is lowered from 24")
	return newDrill(t, c.brokers[0].address)
}

// requireUsable writes with new producers, which get the ids of the old ones, and waits for tiering.
func (d drill) requireUsable(restoredEnds kadm.ListedOffsets) {
	t := d.t
	d.write(d.client(), "new", 12, drillTopics...)
	transactional := d.client(kgo.TransactionalID("pay"))
	require.NoError(t, transactional.BeginTransaction())
	d.write(transactional, "new", 1, drillTopics...)
	require.NoError(t, transactional.EndTransaction(d.ctx, kgo.TryCommit))
	ends, err := d.ListEndOffsets(d.ctx, drillTopics...)
	require.NoError(t, err)
	for name, records := range d.read(ends) {
		assert.Equal(t, 13, strings.Count(strings.Join(records, "\n"), " new "), name)
	}
	described, err := d.DescribeTopicConfigs(d.ctx, "orders")
	require.NoError(t, err)
	assert.True(t, slices.ContainsFunc(described[0].Configs, func(c kadm.Config) bool {
		return c.Key == "retention.ms" && c.MaybeValue() == "864000000" && c.Source == kmsg.ConfigSourceDynamicTopicConfig
	}))
	await(t, "the restored topic to be tiered again", func() error {
		tiered, err := d.ListLatestRemoteOffsets(d.ctx, "payments")
		return errUnless(err == nil && tiered["payments"][0].Offset >= restoredEnds["payments"][0].Offset, tiered)
	})
}
