package main

import (
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestProduceReadsLinesAsPeopleSaveThem(t *testing.T) {
	long := strings.Repeat("x", 2*inputBufferBytes+5)
	for name, c := range map[string]struct {
		in, flags string
		want      []string
	}{
		"nothing":          {"", "", nil},
		"empty lines":      {"\n\na\n\n", "", []string{"", "", "a", ""}},
		"no final newline": {"a\nb", "", []string{"a", "b"}},
		"CRLF":             {"a\r\n\r\nb\rc\r\n", "", []string{"a", "", "b\rc"}},
		"BOM":              {"\ufeffa\n\ufeffb\n", "", []string{"a", "\ufeffb"}},
		"UTF-16":           {"\xff\xfe\xe9\x00\r\x00\n\x00b\x00", "", []string{"é", "b"}},
		"binary":           {"\xff\x00\x80\n\xef", "", []string{"\xff\x00\x80", "\xef"}},
		"long lines":       {"a\n" + long + "\r\nb\n" + long, "", []string{"a", long, "b", long}},
		"raw":              {"\xff\xfea\r\n", "--raw", []string{"\xff\xfea\r"}},
	} {
		f := startFake(t, &fakeSidecar{})
		_, err := f.run(t, c.in, "produce --topic t "+c.flags)
		require.NoError(t, err, name)
		assert.True(t, slices.Equal(c.want, f.values(t)), "%s: %.20q", name, f.values(t))
		for _, request := range f.appends {
			assert.Equal(t, pb.Durability_DURABILITY_SYNCED, request.Durability, name)
		}
	}
}

func TestProduceDoesNotWaitForMoreInput(t *testing.T) {
	f, appended := &fakeSidecar{}, make(chan struct{}, 3)
	f.onAppend = func(_ int, request *pb.AppendRequest) (*pb.AppendResponse, error) {
		appended <- struct{}{}
		return f.store(request.Batches), nil
	}
	startFake(t, f)
	in, typing := io.Pipe()
	done := make(chan error)
	go func() {
		_, _, err := callSidecar(t.Context(), f.address, in, "produce --topic t")
		done <- err
	}()
	for i, text := range []string{"\n", "a\nhalf a li", "ne\n"} {
		_, err := io.WriteString(typing, text)
		require.NoError(t, err)
		<-appended
		require.Len(t, f.values(t), i+1)
	}
	require.NoError(t, typing.Close())
	require.NoError(t, <-done)
	assert.Equal(t, []string{"", "a", "half a line"}, f.values(t))
}

func TestProduceStopsAtALineThatCannotFit(t *testing.T) {
	fits := strings.Repeat("x", 1000)
	f := startFake(t, &fakeSidecar{maxMessageBytes: int64(len(valueBatch(fits)))})
	_, err := f.run(t, "a\n"+fits+"\n"+fits+"y\nb\n", "produce --topic t")
	assert.ErrorContains(t, err, "line 3: the record does not fit in a batch of max.message.bytes=1070")
	assert.ErrorContains(t, err, "2 records went to t-0, the last at offset 1")
	assert.Equal(t, []string{"a", fits}, f.values(t))

	_, _, err = callSidecar(t.Context(), f.address, endlessLine{}, "produce --topic t")
	assert.ErrorContains(t, err, "line 1: the record does not fit")
	_, err = f.run(t, "", "produce --topic t --generate 1TiB --record-size 1TiB")
	assert.ErrorContains(t, err, "--record-size 1099511627776: the record does not fit")
}

type endlessLine struct{}

func (endlessLine) Read(p []byte) (int, error) {
	clear(p)
	return len(p), nil
}

func TestGeneratedRecords(t *testing.T) {
	generate := func() *fakeSidecar {
		f := startFake(t, &fakeSidecar{})
		out, err := f.run(t, "ignored\n", "produce --topic t --generate 2999001 --record-size 1kB")
		require.NoError(t, err)
		assert.Equal(t, "Appended 3000 records (2.9 MiB) to t-0, offsets 0 to 2999.\n", out)
		return f
	}
	f := generate()
	values := f.values(t)
	require.Len(t, values, 3000)
	for i, value := range values {
		require.True(t, len(value) == 1000 && strings.HasPrefix(value, fmt.Sprint(i, " ")) && !strings.ContainsAny(value, "\r\n"), "record %d", i)
	}
	assert.True(t, slices.Equal(values, generate().values(t)))
	assert.Equal(t, pb.Durability_DURABILITY_BUFFERED, f.appends[0].Durability)
	assert.Equal(t, pb.Durability_DURABILITY_SYNCED, f.appends[len(f.appends)-1].Durability)
	encoder, err := zstd.NewWriter(nil)
	require.NoError(t, err)
	assert.Greater(t, len(encoder.EncodeAll([]byte(strings.Join(values, "")), nil)), 2_950_000)
}

func TestProduceAppendsEachRecordOnce(t *testing.T) {
	var lines []string
	for i := range 5000 {
		lines = append(lines, fmt.Sprintf("%01000d", i))
	}
	for name, second := range map[string]func(f *fakeSidecar, request *pb.AppendRequest){
		"the request is lost": func(*fakeSidecar, *pb.AppendRequest) {},
		"the reply is lost":   func(f *fakeSidecar, request *pb.AppendRequest) { f.store(request.Batches) },
		"a crash keeps one batch": func(f *fakeSidecar, request *pb.AppendRequest) {
			header, _ := batch.ParseHeader(request.Batches)
			f.store(request.Batches[:header.Size])
		},
		"another writer comes first": func(f *fakeSidecar, _ *pb.AppendRequest) { f.store(valueBatch("other")) },
		"another writer comes after": func(f *fakeSidecar, request *pb.AppendRequest) {
			f.store(slices.Concat(request.Batches, valueBatch("other")))
		},
	} {
		f := &fakeSidecar{}
		f.store(valueBatch("other"))
		f.onAppend = func(n int, request *pb.AppendRequest) (*pb.AppendResponse, error) {
			if n != 2 {
				return f.apply(request)
			}
			second(f, request)
			return nil, errLostReply
		}
		out, err := startFake(t, f).run(t, strings.Join(lines, "\n"), "produce --topic t")
		require.NoError(t, err, name)
		assert.Contains(t, out, "Appended 5000 records", name)
		ours := slices.DeleteFunc(f.values(t), func(value string) bool { return value == "other" })
		assert.True(t, slices.Equal(lines, ours), "%s: %d records", name, len(ours))
	}
}

func TestProduceDoesNotRetryBesideAnotherWriter(t *testing.T) {
	f := &fakeSidecar{}
	f.onAppend = func(n int, request *pb.AppendRequest) (*pb.AppendResponse, error) {
		if n == 1 {
			f.store(valueBatch("other"))
			return f.apply(request)
		}
		f.store(request.Batches)
		return nil, errLostReply
	}
	_, err := startFake(t, f).run(t, "a\n", "produce --topic t")
	assert.EqualError(t, err, "the reply was lost\nthe last append was not acknowledged, and may or may not be in the log")
	assert.Equal(t, []string{"other", "a"}, f.values(t))
}

func TestProduceNoticesLostRecords(t *testing.T) {
	f := &fakeSidecar{}
	f.onAppend = func(n int, request *pb.AppendRequest) (*pb.AppendResponse, error) {
		if n == 2 {
			f.batches, f.end = nil, 0
			return nil, errLostReply
		}
		return f.apply(request)
	}
	_, err := startFake(t, f).run(t, "", "produce --topic t --generate 5MiB")
	assert.ErrorContains(t, err, "t-0 now ends at offset 0")
}
