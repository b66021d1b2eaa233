package main

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/localog/batch"
)

func fakeWith(batches ...[]byte) *fakeSidecar {
	f := &fakeSidecar{}
	f.store(slices.Concat(batches...))
	return f
}

func TestConsumeRanges(t *testing.T) {
	f := startFake(t, fakeWith(valueBatch("0", "1", "2"), valueBatch("3"), valueBatch("4"), valueBatch("\x1b[2J\xff", "")))
	for flags, want := range map[string]string{
		"":                            "0\n1\n2\n3\n4\n\x1b[2J\xff\n\n",
		"--offset 1 --max-messages 3": "1\n2\n3\n",
		"--max-messages 2":            "0\n1\n",
		"--max-messages 0":            "",
		"--offset 7":                  "",
	} {
		out, err := f.run(t, "", "consume --topic t "+flags)
		assert.NoError(t, err, flags)
		assert.Equal(t, want, out, flags)
	}
	_, err := f.run(t, "", "consume --topic t --offset 010")
	assert.EqualError(t, err, "--offset 10 is out of range: t-0 starts at 0 and ends at 7")
}

func TestConsumeDecodesEveryCodec(t *testing.T) {
	compressed := func(codec batch.Codec) []byte {
		plain := valueBatch(codec.String())
		header, records := plain[:batch.HeaderSize], plain[batch.HeaderSize:]
		out := bytes.NewBuffer(slices.Clone(header))
		var w io.WriteCloser
		switch codec {
		case batch.Gzip:
			w = gzip.NewWriter(out)
		case batch.LZ4:
			w = lz4.NewWriter(out)
		case batch.Zstd:
			w, _ = zstd.NewWriter(out)
		default:
			return withAttributes(slices.Concat(header, snappy.Encode(nil, records)), uint16(codec), -1)
		}
		_, err := w.Write(records)
		require.NoError(t, errors.Join(err, w.Close()))
		return withAttributes(out.Bytes(), uint16(codec), -1)
	}
	f := startFake(t, fakeWith(compressed(batch.Gzip), compressed(batch.Snappy), compressed(batch.LZ4), compressed(batch.Zstd)))
	out, err := f.run(t, "", "consume --topic t")
	require.NoError(t, err)
	assert.Equal(t, "gzip\nsnappy\nlz4\nzstd\n", out)
}

func TestConsumeNeverTakesAFailureForTheEnd(t *testing.T) {
	size := len(valueBatch("a"))
	for name, c := range map[string]struct {
		fetch    func(n int, batches []byte) ([]byte, error)
		out, err string
	}{
		"a broken stream is resumed": {func(n int, b []byte) ([]byte, error) {
			if n < 3 {
				return b[:(n-1)*size+9], errLostReply
			}
			return b, nil
		}, "a\nb\nc\n", ""},
		"damage after good batches": {func(_ int, b []byte) ([]byte, error) {
			return b[:len(b)-size], status.Error(codes.DataLoss, "chunk 1 is damaged")
		}, "a\nb\n", "chunk 1 is damaged"},
		"a wrong byte": {func(_ int, b []byte) ([]byte, error) {
			b[len(b)-2] ^= 1
			return b, nil
		}, "a\nb\n", "t-0 at offset 2: "},
		"a batch cut short": {func(_ int, b []byte) ([]byte, error) { return b[:len(b)-1], nil }, "a\nb\n", "t-0 at offset 2: "},
		"an empty reply":    {func(int, []byte) ([]byte, error) { return nil, nil }, "", "returned nothing at offset 0"},
	} {
		f := fakeWith(valueBatch("a"), valueBatch("b"), valueBatch("c"))
		f.onFetch = c.fetch
		out, err := startFake(t, f).run(t, "", "consume --topic t")
		assert.Equal(t, c.out, out, name)
		if c.err == "" {
			assert.NoError(t, err, name)
		} else {
			assert.ErrorContains(t, err, c.err, name)
		}
	}
}

func TestConsumeIsolationLevels(t *testing.T) {
	a := newArchive(t)
	log := fakeWith(
		transactionBatch(1, "aborted"), transactionBatch(2, "committed"), valueBatch("plain"), markerBatch(1, aborted),
		transactionBatch(1, "again"), markerBatch(2, committed), markerBatch(1, committed),
		transactionBatch(3, "open"), valueBatch("unstable"), markerBatch(3, aborted),
	).batches
	a.write(0, ".log", log[:2]...)
	a.write(2, ".log", log[2:9]...)
	a.write(9, ".log", log[9])
	a.run("upload " + a.dir)
	assert.Equal(t, strings.Fields("aborted committed plain again open unstable"), a.consume(readUncommitted))

	out, notes := a.run("consume --topic t --isolation-level read_committed")
	assert.Equal(t, "committed\nplain\nagain\n", out)
	assert.Contains(t, notes, "stopped at offset 7, where a transaction is still open")

	// With --follow it waits for the marker.
	printed, pipe := io.Pipe()
	follow := newRootCommand()
	follow.SetArgs(strings.Fields("consume --topic t --isolation-level read_committed --follow --offset 4 --max-messages 2 --server " + a.address))
	follow.SetOut(pipe)
	go func() { pipe.CloseWithError(follow.ExecuteContext(t.Context())) }()
	lines := bufio.NewReader(printed)
	first, err := lines.ReadString('\n')
	require.NoError(t, err)
	a.run("upload --all " + a.dir)
	rest, err := io.ReadAll(lines)
	require.NoError(t, err)
	assert.Equal(t, "again\nunstable\n", first+string(rest))
}

func TestReadCommittedRefusesASidecarThatCannotTellAborts(t *testing.T) {
	_, err := startFake(t, fakeWith(transactionBatch(1, "aborted"))).run(t, "", "consume --topic t --isolation-level read_committed")
	assert.ErrorContains(t, err, "too old")
}

func TestPrintable(t *testing.T) {
	assert.Equal(t, `a\x1b[2J\n\t\x7f\u009b\xff\u202e é 日本 � \`, printable("a\x1b[2J\n\t\x7f\u009b\xff\u202e é 日本 \ufffd \\"))
	var out strings.Builder
	printer := recordPrinter{out: bufio.NewWriter(&out), escape: true, left: 1}
	_, err := printer.print(partitionFlags{}, valueBatch("\x1b]0;title\a"), 0)
	require.NoError(t, errors.Join(err, printer.flush()))
	assert.Equal(t, `"\u009b\u202e é"`, printableJSON("\"\u009b\u202e é\""))
	assert.Equal(t, `\x1b]0;title\a`+"\n", out.String())
}
