package config

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/magiconair/properties"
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

// parseProperties joins continued lines itself, since the library mishandles
// them after CRLF and inside keys, and keeps no line numbers.
func parseProperties(content []byte) ([]Property, error) {
	if len(content) > maxFileBytes {
		return nil, fmt.Errorf("a settings file has at most %d bytes", maxFileBytes)
	}
	text, err := decodeText(content)
	if err != nil {
		return nil, err
	}
	var entries []Property
	lines := strings.Split(strings.NewReplacer("\r\n", "\n", "\r", "\n").Replace(text), "\n")
	for i := 0; i < len(lines); i++ {
		first, piece := i+1, trimIndent(lines[i])
		if piece == "" || piece[0] == '#' || piece[0] == '!' {
			continue
		}
		var line strings.Builder
		for isContinued(piece) {
			line.WriteString(piece[:len(piece)-1])
			if piece = ""; i+1 < len(lines) {
				i++
				piece = trimIndent(lines[i])
			}
		}
		line.WriteString(piece)
		parsed, err := parseLine(line.String())
		if err != nil {
			return nil, fmt.Errorf("line %d: %w", first, err)
		}
		for key, value := range parsed {
			entries = append(entries, Property{Key: key, Value: value, Line: first})
		}
	}
	return entries, nil
}

// trimIndent also drops byte-order marks, which joining files leaves mid-text.
func trimIndent(line string) string {
	return strings.TrimLeftFunc(line, func(r rune) bool { return unicode.IsSpace(r) || unicode.Is(unicode.Cf, r) })
}

func isContinued(line string) bool {
	return (len(line)-len(strings.TrimRight(line, `\`)))%2 == 1
}

var (
	// escapes matches a surrogate pair, or any other escape so as to skip it.
	escapes = regexp.MustCompile(`\\u([dD][89abAB][[:xdigit:]]{2})\\u([dD][c-fC-F][[:xdigit:]]{2})|\\.`)
	// separator matches the first = or : and the spaces before it, which text
	// pasted from a web page may have as no-break spaces.
	separator = regexp.MustCompile(`^([\w.-]+)\p{Zs}+([=:]?)`)
)

func parseLine(line string) (map[string]string, error) {
	if strings.IndexAny(line, "=:") == 0 {
		return nil, errors.New("a value has no key")
	}
	line = separator.ReplaceAllString(line, "$1 $2")
	// The library would decode each half of a pair to U+FFFD.
	line = escapes.ReplaceAllStringFunc(line, func(escape string) string {
		if len(escape) != len(`\ud83d\ude00`) {
			return escape
		}
		high, _ := strconv.ParseInt(escape[2:6], 16, 32)
		low, _ := strconv.ParseInt(escape[8:], 16, 32)
		return string(utf16.DecodeRune(rune(high), rune(low)))
	})
	loader := properties.Loader{Encoding: properties.UTF8, DisableExpansion: true}
	parsed, err := loader.LoadBytes([]byte(line))
	if err != nil {
		return nil, errors.New(`\u needs four hex digits; write a backslash as \\`)
	}
	return parsed.Map(), nil
}

// decodeText reads UTF-8, UTF-16 of either order with or without a byte-order
// mark, and otherwise Java's ISO-8859-1.
func decodeText(content []byte) (string, error) {
	var text string
	switch order := utf16Order(content); {
	case order != nil:
		if len(content)%2 != 0 {
			return "", errors.New("the file looks like UTF-16, but ends inside a character")
		}
		units := make([]uint16, len(content)/2)
		for i := range units {
			units[i] = order.Uint16(content[2*i:])
		}
		text = string(utf16.Decode(units))
	case utf8.Valid(content):
		text = string(content)
	default:
		// By line, so that one stray byte in a comment does not change the rest.
		var lines strings.Builder
		for line := range bytes.Lines(bytes.TrimPrefix(content, []byte("\ufeff"))) {
			if utf8.Valid(line) {
				lines.Write(line)
				continue
			}
			for _, b := range line {
				lines.WriteRune(rune(b))
			}
		}
		text = lines.String()
	}
	if strings.Contains(text, "\x00") {
		return "", errors.New("not a text file in UTF-8, UTF-16 or ISO-8859-1")
	}
	// DOS tools end a file with Ctrl-Z.
	return strings.TrimSuffix(text, "\x1a"), nil
}

func utf16Order(content []byte) binary.ByteOrder {
	switch {
	case len(content) < 2:
		return nil
	case content[0] == 0xff && content[1] == 0xfe, content[1] == 0:
		return binary.LittleEndian
	case content[0] == 0xfe && content[1] == 0xff, content[0] == 0:
		return binary.BigEndian
	}
	return nil
}
