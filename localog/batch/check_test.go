package batch

import (
	"bytes"
	"encoding/binary"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"runtime"
	"slices"
	"testing"
	"testing/synctest"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/pierrec/lz4/v4"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/semaphore"
	"pgregory.net/rapid"
)

// packing is one way in which producers compress.
type packing struct {
	name  string
	codec Codec
	pack  func(plain []byte) []byte
}

func through(open func(io.Writer) io.WriteCloser) func([]byte) []byte {
	return func(plain []byte) []byte {
		var out bytes.Buffer
		w := open(&out)
		_, _ = w.Write(plain)
		_ = w.Close()
		return out.Bytes()
	}
}

func zstdWithWindow(size int) func([]byte) []byte {
	return through(func(out io.Writer) io.WriteCloser {
		w, _ := zstd.NewWriter(out, zstd.WithWindowSize(size), zstd.WithEncoderLevel(zstd.SpeedFastest))
		return w
	})
}

func lz4With(options ...lz4.Option) func([]byte) []byte {
	return through(func(out io.Writer) io.WriteCloser {
		w := lz4.NewWriter(out)
		_ = w.Apply(options...)
		return w
	})
}

func xerial(plain []byte) []byte {
	out := []byte(xerialMagic + "\x00\x00\x00\x01\x00\x00\x00\x01")
	for piece := range slices.Chunk(plain, 32<<10) {
		block := snappy.Encode(nil, piece)
		out = append(be.AppendUint32(out, uint32(len(block))), block...)
	}
	return out
}

// bareSnappy makes one block as the reference library does, which never refers back more than 64 KiB.
func bareSnappy(plain []byte) []byte {
	out := binary.AppendUvarint(nil, uint64(len(plain)))
	for piece := range slices.Chunk(plain, 64<<10) {
		block := snappy.Encode(nil, piece)
		_, lengthBytes := binary.Uvarint(block)
		out = append(out, block[lengthBytes:]...)
	}
	return out
}

var packings = []packing{
	{"gzip", Gzip, through(func(out io.Writer) io.WriteCloser { return gzip.NewWriter(out) })},
	{"framed snappy", Snappy, xerial},
	{"bare snappy", Snappy, bareSnappy},
	{"lz4", LZ4, lz4With(lz4.BlockSizeOption(lz4.Block64Kb))},
	{"zstd", Zstd, zstdWithWindow(1 << 20)},
}

func (p packing) batch(records []Record) []byte {
	plain := Encode(nil, records)
	b := append(plain[:HeaderSize:HeaderSize], p.pack(plain[HeaderSize:])...)
	b[22] = byte(p.codec)
	return reseal(b)
}

func check(b []byte) (int64, error) {
	h, _ := ParseHeader(b)
	return CheckRecords(h, b)
}

func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func legacyMessage(offset, timestamp int64, codec Codec, value []byte) []byte {
	b := be.AppendUint32(be.AppendUint64(nil, uint64(offset)), uint32(22+len(value)))
	b = be.AppendUint64(append(b, 0, 0, 0, 0, 1, byte(codec)), uint64(timestamp))
	b = append(be.AppendUint32(append(b, 0xff, 0xff, 0xff, 0xff), uint32(len(value))), value...)
	be.PutUint32(b[12:], crc32.ChecksumIEEE(b[magicPosition:]))
	return b
}

func TestChecksAndSearchesDoNotHoldTheUnpackedRecords(t *testing.T) {
	const most = 4 << 20
	huge := make([]byte, 16<<20)
	records := []Record{
		{Timestamp: 1, Value: huge}, {Timestamp: 2, Headers: make([]RecordHeader, 300_000)}, {Timestamp: 7},
	}
	messages := slices.Concat(legacyMessage(0, 1, None, huge), legacyMessage(1, 7, None, nil))
	for _, p := range packings {
		current, legacy := p.batch(records), legacyMessage(2, 7, p.codec, p.pack(messages))
		require.Less(t, allocatedBy(func() {
			newest, err := check(current)
			require.NoError(t, err, p.name)
			require.Equal(t, int64(7), newest, p.name)
		}), uint64(most), p.name)
		for _, b := range [][]byte{current, legacy} {
			require.Less(t, allocatedBy(func() {
				offset, timestamp, err := Search(b, 0, 5)
				require.NoError(t, err, p.name)
				require.Equal(t, [2]int64{2, 7}, [2]int64{offset, timestamp}, p.name)
			}), uint64(most), p.name)
		}
	}
}

// requireSearchAgrees compares Search with the records that Records yields before any error.
func requireSearchAgrees(t require.TestingT, b []byte, fromOffset, fromTimestamp int64) {
	records, wantErr := decode(b)
	offset, timestamp, err := Search(b, fromOffset, fromTimestamp)
	i := slices.IndexFunc(records, func(r Record) bool { return r.Offset >= fromOffset && r.Timestamp >= fromTimestamp })
	switch {
	case i >= 0:
		require.NoError(t, err)
		require.Equal(t, [2]int64{records[i].Offset, records[i].Timestamp}, [2]int64{offset, timestamp})
	case wantErr == nil:
		require.NoError(t, err)
		require.Equal(t, int64(-1), offset)
	default:
		require.Error(t, err)
	}
}

func TestSearchFindsEveryRecordThatKafkaWrites(t *testing.T) {
	for _, b := range split(t, kafkaSegment(t)) {
		records, err := decode(b)
		require.NoError(t, err)
		for _, r := range records {
			requireSearchAgrees(t, b, r.Offset, -1)
			requireSearchAgrees(t, b, 0, r.Timestamp)
			requireSearchAgrees(t, b, r.Offset+1, r.Timestamp+1)
		}
	}
}

func TestStreamedChecksAgreeWithWholeDecodingOnDamagedBatches(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		records := make([]Record, rapid.IntRange(1, 5).Draw(t, "count"))
		for i := range records {
			// These sizes put fields across the ends of the read buffer.
			size := rapid.OneOf(rapid.IntRange(0, 20), rapid.IntRange(readBufferBytes-40, readBufferBytes)).Draw(t, "size")
			records[i] = Record{Timestamp: int64(i) << 30, Value: make([]byte, size), Headers: []RecordHeader{{Key: "k"}}}
		}
		p := packings[rapid.IntRange(0, len(packings)-1).Draw(t, "packing")]
		damage := func(b []byte) []byte {
			at := len(b) - rapid.IntRange(1, min(len(b), 40)).Draw(t, "from the end")
			switch rapid.IntRange(0, 5).Draw(t, "damage") {
			case 0:
				b[at] ^= 1 << rapid.IntRange(0, 7).Draw(t, "bit")
			case 1:
				b = b[:max(at, 1)]
			case 2:
				b = append(b, 0)
			}
			return b
		}
		b := packing{codec: p.codec, pack: func(plain []byte) []byte { return damage(p.pack(damage(plain))) }}.batch(records)
		decoded, decodeErr := decode(b)
		for i, r := range decoded {
			if r.Offset != int64(i) {
				decodeErr = ErrCorrupt
			}
		}
		_, err := check(b)
		require.Equal(t, decodeErr == nil, err == nil, "decoding: %v; checking: %v", decodeErr, err)
	})
}

func TestALargeSnappyBlockUnpacksAsTheLibraryDoes(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	var plain []byte
	for len(plain) <= wholeBlockBytes {
		for range random.IntN(300) + 1 {
			plain = append(plain, byte(random.Uint32()))
		}
		distance := min(1+random.IntN(1<<random.IntN(22)), len(plain))
		for range random.IntN(500) {
			plain = append(plain, plain[len(plain)-distance])
		}
	}
	block := s2.EncodeSnappy(nil, plain)
	unpack := func(block []byte) (sum uint32, attempts int, err error) {
		err = Snappy.scan(block, func(s *stream) error {
			sum, attempts = 0, attempts+1
			s.skipAndSum(int64(len(plain)), &sum)
			return s.expectEnd()
		})
		return sum, attempts, err
	}
	sum, attempts, err := unpack(block)
	require.NoError(t, err)
	require.Equal(t, crc32.ChecksumIEEE(plain), sum)
	require.Greater(t, attempts, 1, "distant copies need a wider window")
	for _, damaged := range [][]byte{block[:len(block)-1], append(slices.Clone(block), 0)} {
		_, _, err = unpack(damaged)
		require.ErrorIs(t, err, ErrCorrupt)
	}
}

func TestALaterFrameMayNeedMoreMemoryThanTheFirst(t *testing.T) {
	small, large := lz4With(lz4.BlockSizeOption(lz4.Block64Kb)), lz4With(lz4.BlockChecksumOption(true), lz4.SizeOption(1))
	require.Equal(t, int64(64<<10), lz4BlockBytes(small([]byte("a"))))
	require.Equal(t, int64(4<<20), lz4BlockBytes(large([]byte("a"))))
	require.Equal(t, int64(8<<20), lz4BlockBytes(slices.Concat(small([]byte("a")), large([]byte("b")))))

	twoFrames := packing{codec: Zstd, pack: func(plain []byte) []byte {
		return slices.Concat(zstdWithWindow(1<<10)(plain[:10]), zstdWithWindow(1<<20)(plain[10:]))
	}}
	_, err := check(twoFrames.batch([]Record{{Value: make([]byte, 2<<20)}}))
	require.NoError(t, err)
}

func TestChecksRefuseWhatPassesTheirLimits(t *testing.T) {
	wide, err := (&zstd.Header{WindowSize: 2 * maxWindowBytes}).AppendTo(nil)
	require.NoError(t, err)
	_, err = check(withBody(Zstd, append(wide, 1, 0, 0)))
	require.ErrorIs(t, err, ErrTooLarge)
	require.ErrorContains(t, err, "window")

	// One record claims a value of 1 GiB, and 257 MiB of it follow.
	pack := zstdWithWindow(1 << 16)
	head := pack([]byte{2, 0, 0, 0, 1, 0x80, 0x80, 0x80, 0x80, 0x08})
	_, err = check(withBody(Zstd, append(head, bytes.Repeat(pack(make([]byte, 1<<20)), 257)...)))
	require.Equal(t, ErrTooLarge, err)
}

func TestADecoderWaitsOnlyForOthersOfItsSize(t *testing.T) {
	defer func(shared *semaphore.Weighted) { largeDecoder = shared }(largeDecoder)
	synctest.Test(t, func(t *testing.T) {
		largeDecoder = semaphore.NewWeighted(1)
		release, admitted := Zstd.reserveDecoder(maxWindowBytes), make(chan func(), 1)
		go func() { admitted <- Snappy.reserveDecoder(16 << 20) }()
		synctest.Wait()
		require.Empty(t, admitted)
		Gzip.reserveDecoder(minWindowBytes)()
		Zstd.reserveDecoder(8 << 20)()
		release()
		(<-admitted)()
	})
}
