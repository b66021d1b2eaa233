package config

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"golang.org/x/text/encoding/charmap"
)

const maxFileBytes = 1 << 20

// Property is one key and value of a Java properties file.
type Property struct {
	Key, Value string
	Line       int
}

// ReadProperties returns a file's entries in order, repeated keys included.
// Nothing is expanded.
func ReadProperties(path string) ([]Property, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	content, err := io.ReadAll(io.LimitReader(file, maxFileBytes+1))
	if err != nil {
		return nil, err
	}
	entries, err := parseProperties(content)
	if err != nil {
		return nil, invalidf("%s: %w", path, err)
	}
	return entries, nil
}

var (
	// entryPattern splits a line into a key, which is in one of the first two groups, and a value. The first group
	// lets a plain key be followed by no-break spaces, which text pasted from a web page may have.
	entryPattern  = regexp.MustCompile(`^(?:([\w.-]+)\p{Zs}+|((?:\\.|[^ \t\f=:\\])+))[ \t\f]*[=:]?[ \t\f]*(.*)`)
	escapePattern = regexp.MustCompile(`(?:\\u[[:xdigit:]]{4})+|\\.`)
	lineEnding    = regexp.MustCompile(`\r\n?|\n`)
)

func parseProperties(content []byte) (entries []Property, err error) {
	if len(content) > maxFileBytes {
		return nil, fmt.Errorf("a settings file has at most %d bytes", maxFileBytes)
	}
	text, err := decodeText(content)
	if err != nil {
		return nil, err
	}
	// The added line ends an entry that the file's last line continues.
	lines := append(lineEnding.Split(text, -1), "")
	for i := 0; i < len(lines); i++ {
		number, line := i+1, trimIndent(lines[i])
		var joined strings.Builder
		for isEntry := !isBlankOrComment(line); isEntry && isContinued(line); line = trimIndent(lines[i]) {
			joined.WriteString(line[:len(line)-1])
			i++
		}
		line = joined.String() + line
		if isBlankOrComment(line) {
			continue
		}
		match := entryPattern.FindStringSubmatch(line)
		if match == nil {
			return nil, fmt.Errorf("line %d: a value has no key", number)
		}
		key, keyOK := unescape(match[1] + match[2])
		value, valueOK := unescape(match[3])
		if !keyOK || !valueOK {
			return nil, fmt.Errorf(`line %d: \u needs four hex digits; write a backslash as \\`, number)
		}
		entries = append(entries, Property{Key: key, Value: value, Line: number})
	}
	return entries, nil
}

// trimIndent also drops byte-order marks, which are left in the middle of a text when files are concatenated.
func trimIndent(line string) string {
	return strings.TrimLeftFunc(line, func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
}

func isBlankOrComment(line string) bool { return line == "" || line[0] == '#' || line[0] == '!' }

func isContinued(line string) bool { return (len(line)-len(strings.TrimRight(line, `\`)))%2 == 1 }

// unescape replaces Java's backslash escapes. It reports false for a \u that lacks its four hex digits.
func unescape(text string) (string, bool) {
	ok := true
	text = escapePattern.ReplaceAllStringFunc(text, func(escape string) string {
		if i := strings.IndexByte("tnrf", escape[1]); i >= 0 {
			return "\t\n\r\f"[i : i+1]
		} else if escape[1] != 'u' {
			return escape[1:]
		}
		units, _ := hex.DecodeString(strings.ReplaceAll(escape, `\u`, "")) // The pattern has checked the digits.
		ok = ok && len(units) > 0
		return fromUTF16(units, binary.BigEndian)
	})
	return text, ok
}

// fromUTF16 gives each stray surrogate its own U+FFFD, as every release has. x/text's decoder merges some of them.
func fromUTF16(content []byte, order binary.ByteOrder) string {
	units := make([]uint16, len(content)/2)
	_, _ = binary.Decode(content, order, units) // It fails only if content is too short.
	return string(utf16.Decode(units))
}

// decodeText reads UTF-8, UTF-16 of either byte order with or without a byte-order mark, and Java's ISO-8859-1.
// Each of these is a released promise, which is why this file, unlike any other, has its encoding detected.
func decodeText(content []byte) (string, error) {
	var order binary.ByteOrder
	switch {
	case len(content) < 2:
	case content[1] == 0 || string(content[:2]) == "\xff\xfe":
		order = binary.LittleEndian
	case content[0] == 0 || string(content[:2]) == "\xfe\xff":
		order = binary.BigEndian
	}
	if order != nil {
		if len(content)%2 != 0 {
			return "", errors.New("the file looks like UTF-16, but ends inside a character")
		}
		content = []byte(fromUTF16(content, order))
	}
	if bytes.IndexByte(content, 0) >= 0 {
		return "", errors.New("not a text file in UTF-8, UTF-16 or ISO-8859-1")
	}
	// Each line is judged by itself, so that one stray byte in a comment does not change how the rest is read.
	var text []byte
	for line := range bytes.Lines(bytes.TrimPrefix(content, []byte("\ufeff"))) {
		if !utf8.Valid(line) {
			line, _ = charmap.ISO8859_1.NewDecoder().Bytes(line) // Every byte is a character.
		}
		text = append(text, line...)
	}
	return strings.TrimSuffix(string(text), "\x1a"), nil // DOS tools end a file with Ctrl-Z.
}
