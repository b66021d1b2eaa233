package batch

import (
	"bytes"
	"encoding/binary"
	"errors"
	"hash/crc32"
	"io"
	"os"
	"slices"
	"testing"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/snappy"
	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
	"pgregory.net/rapid"
)

func kafkaSegment(t testing.TB) []byte {
	content, err := os.ReadFile("../testdata/kafka/00000000000000000100.log")
	require.NoError(t, err)
	return content
}

func split(t testing.TB, segment []byte) (batches [][]byte) {
	for len(segment) > 0 {
		h, err := Verify(segment)
		require.NoError(t, err)
		batches, segment = append(batches, segment[:h.Size]), segment[h.Size:]
	}
	return batches
}

func decode(b []byte) (records []Record, err error) {
	for r, err := range Records(b) {
		if err != nil {
			return records, err
		}
		records = append(records, r)
	}
	return records, nil
}

// reseal gives a changed magic-2 batch its length and CRC.
func reseal(b []byte) []byte {
	be.PutUint32(b[8:], uint32(len(b)-lengthEnd))
	be.PutUint32(b[17:], crc32.Checksum(b[crcStart:], castagnoli))
	return b
}

func withBody(codec Codec, body []byte) []byte {
	b := append(Encode(nil, []Record{{}})[:HeaderSize], body...)
	b[22] = byte(codec)
	return reseal(b)
}

func TestRecordsDecodesEveryMagicAndCodecThatKafkaWrites(t *testing.T) {
	kinds, next := map[[2]int8]bool{}, int64(100)
	for _, b := range split(t, kafkaSegment(t)) {
		h, _ := ParseHeader(b)
		records, err := decode(b)
		require.NoError(t, err, "%+v", h)
		kinds[[2]int8{h.Magic, int8(h.Codec())}] = true
		for _, r := range records {
			if h.IsLogAppendTime() {
				require.Equal(t, h.MaxTimestamp, r.Timestamp)
			}
			if r.Offset >= 142 {
				continue
			}
			want := []Record{{Key: []byte("k"), Value: []byte("héllo")}, {Value: []byte("v2"), Timestamp: 5}, {Key: []byte("gone"), Timestamp: 2}}[(next-100)%3]
			want.Offset = next
			if want.Timestamp += 1700000000010 + (next-100)/3*10; h.Magic == 0 {
				want.Timestamp = -1
			}
			if h.Magic == 2 && (next-100)%3 == 0 {
				want.Headers = []RecordHeader{{"a", []byte("1")}, {"b", nil}}
			}
			require.Equal(t, want, r)
			next++
		}
	}
	require.Len(t, kinds, 13)
	require.Equal(t, int64(142), next)
}

func TestRecordsDecodesSnappyWithoutFraming(t *testing.T) {
	want := []Record{{Value: bytes.Repeat([]byte("ab"), 500)}}
	got, err := decode(withBody(Snappy, snappy.Encode(nil, Encode(nil, want)[HeaderSize:])))
	require.NoError(t, err)
	require.Equal(t, want, got)
}

func TestEncodeAgreesWithAnIndependentCodec(t *testing.T) {
	field := rapid.OneOf(rapid.Just[[]byte](nil), rapid.Map(rapid.StringN(0, 200, -1), func(s string) []byte { return []byte(s) }))
	rapid.Check(t, func(t *rapid.T) {
		records := make([]Record, rapid.IntRange(1, 70).Draw(t, "count"))
		theirs := kmsg.RecordBatch{PartitionLeaderEpoch: -1, Magic: 2, ProducerID: -1, ProducerEpoch: -1, FirstSequence: -1, MaxTimestamp: -1}
		for i := range records {
			r := &records[i]
			*r = Record{Offset: int64(i), Timestamp: rapid.Int64Range(-1, 1<<50).Draw(t, "time"), Key: field.Draw(t, "key"), Value: field.Draw(t, "value")}
			their := kmsg.Record{TimestampDelta64: r.Timestamp - records[0].Timestamp, OffsetDelta: int32(i), Key: r.Key, Value: r.Value}
			for range rapid.IntRange(0, 2).Draw(t, "headers") {
				h := RecordHeader{rapid.String().Draw(t, "name"), field.Draw(t, "header")}
				r.Headers, their.Headers = append(r.Headers, h), append(their.Headers, kmsg.Header(h))
			}
			their.Length = int32(len(their.AppendTo(nil)) - 1)
			theirs.Records, theirs.MaxTimestamp = their.AppendTo(theirs.Records), max(theirs.MaxTimestamp, r.Timestamp)
		}
		theirs.FirstTimestamp, theirs.NumRecords, theirs.LastOffsetDelta = records[0].Timestamp, int32(len(records)), int32(len(records)-1)

		ours := Encode([]byte("kept"), records)
		require.Equal(t, append([]byte("kept"), reseal(theirs.AppendTo(nil))...), ours)
		decoded, err := decode(ours[4:])
		require.NoError(t, err)
		require.Equal(t, records, decoded)
		h, _ := ParseHeader(ours[4:])
		maxTimestamp, err := CheckRecords(h, ours[4:])
		require.NoError(t, err)
		require.Equal(t, theirs.MaxTimestamp, maxTimestamp)
	})
}

func TestDecompressionStopsAtItsLimit(t *testing.T) {
	var member bytes.Buffer
	w := gzip.NewWriter(&member)
	_, err := w.Write(make([]byte, 1<<20))
	require.NoError(t, errors.Join(err, w.Close()))
	claim, err := (&zstd.Header{HasFCS: true, FrameContentSize: MaxDecompressedBytes + 1, SingleSegment: true}).AppendTo(nil)
	require.NoError(t, err)
	bodies := map[Codec][]byte{Snappy: binary.AppendUvarint(nil, MaxDecompressedBytes+1), Zstd: append(claim, 1, 0, 0)}
	if !testing.Short() {
		bodies[Gzip] = bytes.Repeat(member.Bytes(), 1000)
	}
	for codec, body := range bodies {
		_, err := decode(withBody(codec, body))
		require.ErrorIs(t, err, ErrTooLarge, codec)
	}
}

func scan(stream []byte, pieceBytes int) (positions []int64, verified int64, err error) {
	s := Scanner{OnBatch: func(position int64, _ Header) error { positions = append(positions, position); return nil }}
	for piece := range slices.Chunk(stream, pieceBytes) {
		if _, err := s.Write(piece); err != nil {
			break
		}
	}
	err = s.Close()
	return positions, s.Verified(), err
}

func TestScannerTakesPiecesOfAnySize(t *testing.T) {
	segment := kafkaSegment(t)
	var want []int64
	var position int64
	for _, b := range split(t, segment) {
		want, position = append(want, position), position+int64(len(b))
	}
	for pieceBytes := 1; pieceBytes < 200; pieceBytes++ {
		positions, _, err := scan(segment, pieceBytes)
		require.NoError(t, err)
		require.Equal(t, want, positions)
	}
}

func TestScannerNamesTheDamagedBatch(t *testing.T) {
	segment := kafkaSegment(t)
	var start int
	for _, b := range split(t, segment) {
		for i := range b {
			var corrupt *CorruptError
			if _, _, err := scan(segment[:start+i], 7); i > 0 {
				require.ErrorIs(t, err, io.ErrUnexpectedEOF)
				require.ErrorAs(t, err, &corrupt)
				require.Equal(t, int64(start), corrupt.Position)
			}
			if i < 8 || b[magicPosition] == 2 && i >= 12 && i < 16 {
				continue // no CRC covers the offset or the leader epoch
			}
			damaged := bytes.Clone(segment)
			damaged[start+i] ^= 0x04
			_, _, err := scan(damaged, 100)
			require.ErrorAs(t, err, &corrupt)
			require.Equal(t, int64(start), corrupt.Position)
		}
		start += len(b)
	}
	_, _, err := scan(slices.Concat(segment, segment), 100)
	require.ErrorContains(t, err, "position 1918: offset 100 does not follow offset 151")
}

func FuzzScannerAgreesWithVerify(f *testing.F) {
	f.Add(kafkaSegment(f), uint8(13))
	f.Fuzz(func(t *testing.T, stream []byte, pieceBytes uint8) {
		var sound, next int64
		for {
			h, err := Verify(stream[sound:])
			if err != nil || h.BaseOffset < next {
				break
			}
			sound, next = sound+h.Size, h.LastOffset()+1
		}
		_, verified, err := scan(stream, int(pieceBytes)+1)
		require.Equal(t, sound, verified)
		require.Equal(t, sound == int64(len(stream)), err == nil)
	})
}

func FuzzRecords(f *testing.F) {
	for _, b := range split(f, kafkaSegment(f)) {
		f.Add(b)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		// A right CRC lets the fuzzer reach the records.
		if b = bytes.Clone(b); len(b) >= HeaderSize && b[magicPosition] == 2 {
			reseal(b)
		} else if len(b) > magicPosition {
			be.PutUint32(b[8:], uint32(len(b)-lengthEnd))
			be.PutUint32(b[12:], crc32.ChecksumIEEE(b[magicPosition:]))
		}
		records, err := decode(b)
		require.True(t, err == nil || errors.Is(err, ErrCorrupt) || errors.Is(err, ErrTooLarge), err)
		if h, headerErr := ParseHeader(b); headerErr == nil {
			if _, checkErr := CheckRecords(h, b); checkErr == nil {
				require.NoError(t, err, "a batch that a producer may send must be readable")
				require.Len(t, records, int(h.Count))
			}
		}
	})
}
