package kafka_test

import (
	"bufio"
	"fmt"
	"hash/crc32"
	"io"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

// driver talks to java/src/Driver.java, one command at a time.
type driver struct {
	*process
	commands io.Writer
	replies  *bufio.Scanner
}

func newDriver(t testing.TB, r release, jvm []string) *driver {
	cmd := exec.Command("java", slices.Concat(jvm, []string{
		"-Dorg.slf4j.simpleLogger.defaultLogLevel=warn", "-cp", r.path("classes") + ":" + r.libs(), "Driver",
	})...)
	commands, err := cmd.StdinPipe()
	require.NoError(t, err)
	replies, stdout, err := os.Pipe()
	require.NoError(t, err)
	defer stdout.Close()
	t.Cleanup(func() { replies.Close() })
	cmd.Stdout = stdout
	d := &driver{newProcess(t, "driver-"+string(r)), commands, bufio.NewScanner(replies)}
	d.run(cmd)
	return d
}

func (d *driver) try(words ...string) (lines []string, err error) {
	if _, err := fmt.Fprintln(d.commands, strings.Join(words, "\t")); err != nil {
		return nil, err
	}
	for d.replies.Scan() {
		line := d.replies.Text()
		if line == "#done" {
			return lines, nil
		}
		if cause, failed := strings.CutPrefix(line, "#failed "); failed {
			return nil, fmt.Errorf("%s: %s", words, cause)
		}
		lines = append(lines, line)
	}
	return nil, fmt.Errorf("%s: the driver has exited: %w", words, d.replies.Err())
}

func (d *driver) do(words ...string) []string {
	d.t.Helper()
	lines, err := d.try(words...)
	require.NoError(d.t, err)
	return lines
}

// inBackground starts a command. Nothing else may use the driver until wait has returned its output.
func (d *driver) inBackground(words ...string) (wait func() []string) {
	var lines []string
	done := make(chan error, 1)
	go func() {
		var err error
		lines, err = d.try(words...)
		done <- err
	}()
	return func() []string {
		require.NoError(d.t, receive(d.t, words[0], done))
		return lines
	}
}

func numbers(t testing.TB, lines ...string) (all []int64) {
	for _, word := range strings.Fields(strings.Join(lines, " ")) {
		n, err := strconv.ParseInt(word, 10, 64)
		require.NoError(t, err)
		all = append(all, n)
	}
	return all
}

// record has checksums in place of its key and value.
type record struct{ offset, timestamp, key, value int64 }

func checksum(b []byte) int64 {
	if b == nil {
		return -1
	}
	return int64(crc32.ChecksumIEEE(b))
}

func parseRecords(t testing.TB, lines []string) (records []record) {
	for n := range slices.Chunk(numbers(t, lines...), 4) {
		records = append(records, record{n[0], n[1], n[2], n[3]})
	}
	return records
}

// produce returns the records as the broker acknowledged them.
func (d *driver) produce(topic string, count, size int, options ...string) []record {
	d.t.Helper()
	words := []string{"produce", topic, "count=" + strconv.Itoa(count), "size=" + strconv.Itoa(size)}
	return parseRecords(d.t, d.do(append(words, options...)...))
}

const uncommitted, committed = "read_uncommitted", "read_committed"

func (d *driver) consume(topic, isolation string, from int64) []record {
	d.t.Helper()
	return parseRecords(d.t, d.do("consume", topic, isolation, strconv.FormatInt(from, 10)))
}

type offsets struct{ start, localStart, end int64 }

func (d *driver) awaitOffsets(topic, what string, ok func(offsets) bool) (found offsets) {
	d.t.Helper()
	await(d.t, what, func() error {
		lines, err := d.try("offsets", topic)
		if err != nil {
			return err
		}
		n := numbers(d.t, lines...)
		found = offsets{n[0], n[1], n[2]}
		return errUnless(ok(found), found)
	})
	return found
}

func (d *driver) offsets(topic string) offsets {
	d.t.Helper()
	return d.awaitOffsets(topic, "offsets", func(offsets) bool { return true })
}

func (d *driver) awaitReplicas(topic string, leader, inSync int) {
	d.t.Helper()
	want := fmt.Sprint(leader, inSync)
	await(d.t, "leader and replicas in sync to be "+want, func() error {
		lines, err := d.try("replicas", topic)
		if err != nil {
			return err
		}
		return errUnless(lines[0] == want, lines)
	})
}

// history is what a topic's readers must see, by isolation level.
type history map[string][]record

func (h history) add(records []record) {
	h.addAborted(records)
	h[committed] = append(h[committed], records...)
}

func (h history) addAborted(records []record) { h[uncommitted] = append(h[uncommitted], records...) }

// produceMixed writes about 6 MiB with every codec, and with transactions that
// overlap, span segments, and commit or abort.
func (d *driver) produceMixed(topic string, h history) {
	d.t.Helper()
	for _, codec := range []string{"none", "gzip", "snappy", "lz4", "zstd"} {
		h.add(d.produce(topic, 500, 1000, "codec="+codec))
		h.addAborted(d.produce(topic, 300, 1000, "transaction=doomed"))
		h.add(d.produce(topic, 300, 1000, "transaction=kept", "codec="+codec))
		d.do("commit", "kept")
	}
	d.do("abort", "doomed")
	h.add(d.produce(topic, 500, 1000))
	d.awaitMarkers(topic, h)
}

// awaitMarkers waits for the commit and abort markers, which Kafka writes after it has replied.
func (d *driver) awaitMarkers(topic string, h history) {
	d.t.Helper()
	last := h[committed][len(h[committed])-1]
	await(d.t, "the transactions to end", func() error {
		got := d.consume(topic, committed, last.offset)
		return errUnless(len(got) > 0, got)
	})
}

func (d *driver) requireHistory(topic string, h history) {
	d.t.Helper()
	for isolation, want := range h {
		requireSame(d.t, want, d.consume(topic, isolation, 0), topic+", "+isolation)
	}
}

// requireSeeks looks up the timestamps of records all over a log.
func (d *driver) requireSeeks(topic string, all []record) {
	d.t.Helper()
	for i := 0; i < len(all); i += len(all) / 7 {
		want := all[slices.IndexFunc(all, func(r record) bool { return r.timestamp >= all[i].timestamp })].offset
		got := numbers(d.t, d.do("seek", topic, strconv.FormatInt(all[i].timestamp, 10))...)[0]
		// Kafka may answer with a transaction marker that was stamped later but written earlier.
		marker := !slices.ContainsFunc(all, func(r record) bool { return r.offset == got })
		if !marker || got > want || got < want-500 {
			require.Equal(d.t, want, got, "the first offset at time %d", all[i].timestamp)
		}
	}
}

// requireSame compares two long lists, and shows only the first difference.
func requireSame[T comparable](t testing.TB, want, got []T, what string) {
	t.Helper()
	require.NotEmpty(t, want, what)
	for i := range min(len(want), len(got)) {
		if want[i] != got[i] {
			require.Equal(t, want[i], got[i], "%s: item %d", what, i)
		}
	}
	require.Equal(t, len(want), len(got), "%s: number of items", what)
}
