package main

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
	"math/rand/v2"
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
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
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
	f := startFake(t, fakeWith(
		transactionBatch(1, "aborted"), transactionBatch(2, "committed"), valueBatch("plain"), markerBatch(1, aborted),
		transactionBatch(1, "again"), markerBatch(2, committed), markerBatch(1, committed),
		transactionBatch(3, "open"), valueBatch("unstable"),
	))
	out, err := f.run(t, "", "consume --topic t")
	require.NoError(t, err)
	assert.Equal(t, "aborted\ncommitted\nplain\nagain\nopen\nunstable\n", out)

	out, notes, err := callSidecar(t.Context(), f.address, nil, "consume --topic t --isolation-level read_committed")
	require.NoError(t, err)
	assert.Equal(t, "committed\nplain\nagain\n", out)
	assert.Contains(t, notes, "stopped at offset 7, where a transaction of producer 3 is still open")

	// With --follow it waits for the marker, which comes after a few empty replies.
	f.mu.Lock()
	later := f.fetches + 20
	f.onFetch = func(n int, b []byte) ([]byte, error) {
		if n == later {
			f.store(markerBatch(3, aborted))
		}
		return b, nil
	}
	f.mu.Unlock()
	out, err = f.run(t, "", "consume --topic t --isolation-level read_committed --follow --offset 4 --max-messages 2")
	require.NoError(t, err)
	assert.Equal(t, "again\nunstable\n", out)
}

func TestTransactionsMatchAModelWithinAnyMemoryLimit(t *testing.T) {
	for seed := range uint64(12) {
		random := rand.New(rand.NewPCG(seed, 0))
		f := &fakeSidecar{}
		want := make([]outcome, 80)
		pending := map[int64][]int{}
		for offset := range want {
			// Producer 0 rarely ends its transactions.
			switch producer := random.Int64N(4); {
			case random.IntN(2) == 0 || producer == 0 && random.IntN(4) > 0:
				f.store(transactionBatch(producer, "v"))
				pending[producer] = append(pending[producer], offset)
			default:
				result := []outcome{aborted, committed}[random.IntN(2)]
				f.store(markerBatch(producer, result))
				for _, earlier := range pending[producer] {
					want[earlier] = result
				}
				want[offset], pending[producer] = committed, nil
			}
		}
		c := &client{server: startFake(t, f).address}
		conn, err := c.dial()
		require.NoError(t, err)
		c.logs = pb.NewLogServiceClient(conn)

		limit, start := []int{1, 3, 1000}[seed%3], random.Int64N(20)
		log := &cursor{client: c, offset: start, end: f.end}
		outcomes := newTransactions(log, limit)
		for _, want := range want[start:] {
			header, _, err := log.next(t.Context())
			require.NoError(t, err)
			got, err := outcomes.of(t.Context(), header)
			require.NoError(t, err)
			require.Equal(t, want, got, "seed %d, offset %d", seed, header.BaseOffset)
			require.LessOrEqual(t, outcomes.remembered, limit)
		}
		assert.Empty(t, outcomes.markers)
		assert.Empty(t, outcomes.far)
		require.NoError(t, conn.Close())
	}
}

func TestPrintable(t *testing.T) {
	assert.Equal(t, `a\x1b[2J\n\t\x7f\u009b\xff\u202e é 日本 � \`, printable("a\x1b[2J\n\t\x7f\u009b\xff\u202e é 日本 \ufffd \\"))
	var out strings.Builder
	printer := valuePrinter{out: bufio.NewWriter(&out), escape: true, left: 1}
	require.NoError(t, errors.Join(printer.print(valueBatch("\x1b]0;title\a"), 0), printer.out.Flush()))
	assert.Equal(t, `\x1b]0;title\a`+"\n", out.String())
}
