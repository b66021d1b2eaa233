package main

import (
	"bufio"
	"bytes"
	"fmt"
	"strings"
	"sync"

	"github.com/tiercel/tiercel/localog/batch"
)

// recordFilter chooses records. A nil field chooses all.
type recordFilter struct {
	key *string
	// toMs is not included.
	fromMs, toMs *int64
}

func (f recordFilter) chooses(r batch.Record) bool {
	return (f.key == nil || r.Key != nil && string(r.Key) == *f.key) &&
		(f.fromMs == nil || r.Timestamp >= *f.fromMs) && (f.toMs == nil || r.Timestamp < *f.toMs)
}

// recordPrinter is shared by the partitions that are read at once.
type recordPrinter struct {
	recordFilter
	asJSON, escape bool

	mu   sync.Mutex
	out  *bufio.Writer
	left int64
}

func (p *recordPrinter) flush() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.out.Flush()
}

// print writes a batch's records, except those before the offset from. It reports whether more are wanted.
func (p *recordPrinter) print(partition partitionFlags, whole []byte, from int64) (more bool, _ error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for record, err := range batch.Records(whole) {
		if err != nil || p.left == 0 {
			return false, err
		}
		if record.Offset < from || !p.chooses(record) {
			continue
		}
		line := record.Value
		if p.asJSON {
			var encoded bytes.Buffer
			if err := printJSON(&encoded, newJSONRecord(partition, record)); err != nil {
				return false, err
			}
			line = bytes.TrimSuffix(encoded.Bytes(), []byte("\n"))
		}
		if p.escape && p.asJSON {
			line = []byte(printableJSON(string(line)))
		} else if p.escape {
			line = []byte(printable(string(line)))
		}
		_, _ = p.out.Write(line) // WriteByte returns any error again.
		if err := p.out.WriteByte('\n'); err != nil {
			return false, err
		}
		p.left--
	}
	return p.left > 0, nil
}

// printableJSON escapes, in JSON's own way, the control characters that its encoder leaves.
func printableJSON(line string) string {
	var out strings.Builder
	for _, r := range line {
		if isControl(r) {
			fmt.Fprintf(&out, `\u%04x`, r)
		} else {
			out.WriteRune(r)
		}
	}
	return out.String()
}
