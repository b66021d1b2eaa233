package main

import (
	"bufio"
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/tiercel/tiercel/localog/batch"
)

const inputBufferBytes = 1 << 20

// readLines adds a record for each line. It flushes before any read that may block, so a complete line is sent at once.
func readLines(to *packer, input io.Reader, o *produceOptions) error {
	raw := o.raw
	in := bufio.NewReaderSize(&stickyReader{Reader: input}, inputBufferBytes)
	// The decoder waits for three bytes, which would hold back a short first line. So it is left out when the first
	// byte cannot start a byte-order mark, where it would change nothing.
	if first, _ := in.Peek(1); !raw && len(first) > 0 && first[0] >= 0xef {
		in = bufio.NewReaderSize(transform.NewReader(in, unicode.BOMOverride(transform.Nop)), inputBufferBytes)
	}
	limit, _ := to.limits.tightest()
	if o.format == jsonFormat {
		limit *= 6 // An escape takes that many bytes for one.
	}
	for number := int64(1); ; number++ {
		if waiting, _ := in.Peek(in.Buffered()); bytes.IndexByte(waiting, '\n') < 0 {
			if err := to.flush(true); err != nil {
				return err
			}
		}
		line, err := readLine(in, limit)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err != nil {
			return fmt.Errorf("reading line %d: %w", number, err)
		}
		line, ended := bytes.CutSuffix(line, []byte("\n"))
		if ended && !raw {
			line = bytes.TrimSuffix(line, []byte("\r"))
		}
		if err := o.addLine(to, line); err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
}

func (o *produceOptions) addLine(to *packer, line []byte) error {
	record := batch.Record{Timestamp: time.Now().UnixMilli(), Value: line}
	switch {
	case o.format == jsonFormat && len(bytes.TrimSpace(line)) == 0:
		return nil
	case o.format == jsonFormat:
		var err error
		if record, err = parseJSONRecord(line); err != nil {
			return err
		}
	case o.keySeparator != "":
		var found bool
		if record.Key, record.Value, found = bytes.Cut(bytes.Clone(line), []byte(o.keySeparator)); !found {
			return fmt.Errorf("it has no %q between a key and a value", o.keySeparator)
		}
	}
	return to.add(record, true)
}

// stickyReader repeats its first error. A terminal returns io.EOF only once, and then waits for more input.
type stickyReader struct {
	io.Reader
	err error
}

func (r *stickyReader) Read(p []byte) (n int, err error) {
	if r.err == nil {
		n, r.err = r.Reader.Read(p)
	}
	return n, r.err
}

// readLine returns a line with its ending. It stops reading a line early once that is longer than limit. The result is
// valid until the next read.
func readLine(in *bufio.Reader, limit int64) ([]byte, error) {
	line, err := in.ReadSlice('\n')
	if errors.Is(err, bufio.ErrBufferFull) {
		line = bytes.Clone(line)
	}
	for errors.Is(err, bufio.ErrBufferFull) {
		if int64(len(line)) > limit {
			return line, nil
		}
		var more []byte
		more, err = in.ReadSlice('\n')
		line = append(line, more...)
	}
	if errors.Is(err, io.EOF) && len(line) > 0 {
		return line, nil
	}
	return line, err
}

// generateRecords adds values of one size until they sum to at least total. Each
// is its number, from 0, and a space, then noise that is the same in every run.
// No value holds a line ending, so consume prints each on one line.
func generateRecords(to *packer, total, recordSize int64) error {
	limit, _ := to.limits.tightest()
	value := make([]byte, min(recordSize, limit+1))
	if err := to.checkSize(batch.Record{Value: value}); err != nil {
		return fmt.Errorf("--record-size %d: %w", recordSize, err)
	}
	// AES is the fastest source of noise in the standard library.
	block, err := aes.NewCipher(make([]byte, 16))
	if err != nil {
		return err
	}
	noise := cipher.NewCTR(block, make([]byte, aes.BlockSize))
	var prefix []byte
	for number, left := int64(0), total; left > 0; number, left = number+1, left-recordSize {
		noise.XORKeyStream(value, value)
		replaceByte(value, '\n', 'n')
		replaceByte(value, '\r', 'r')
		prefix = append(strconv.AppendInt(prefix[:0], number, 10), ' ')
		copy(value, prefix)
		if err := to.add(batch.Record{Timestamp: time.Now().UnixMilli(), Value: value}, false); err != nil {
			return err
		}
	}
	return nil
}

func replaceByte(b []byte, old, with byte) {
	for i := bytes.IndexByte(b, old); i >= 0; i = bytes.IndexByte(b, old) {
		b[i] = with
		b = b[i+1:]
	}
}
