package config

import (
	"encoding/binary"
	"strings"
	"testing"
	"unicode/utf16"
	"unicode/utf8"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func inUTF16(text string, order binary.AppendByteOrder) string {
	var out []byte
	for _, unit := range utf16.Encode([]rune(text)) {
		out = order.AppendUint16(out, unit)
	}
	return string(out)
}

func TestPropertiesAsPeopleSaveThem(t *testing.T) {
	const clean = "data.dir=/srv/café\nlog.dirs=/a,\\\n    /b\n"
	for name, content := range map[string]string{
		"clean":                clean,
		"BOM":                  "\ufeff" + clean,
		"BOM before a comment": "\ufeff# note\n" + clean,
		"joined files":         "\ufeffdata.dir=/srv/café\n\ufefflog.dirs=/a,/b",
		"CRLF":                 strings.ReplaceAll(clean, "\n", "\r\n"),
		"CR":                   strings.ReplaceAll(clean, "\n", "\r"),
		"Ctrl-Z":               clean + "\x1a",
		"UTF-16LE":             inUTF16("\ufeff"+clean, binary.LittleEndian),
		"UTF-16BE":             inUTF16("\ufeff"+clean, binary.BigEndian),
		"UTF-16LE without BOM": inUTF16(clean, binary.LittleEndian),
		"Latin-1":              strings.ReplaceAll(clean, "é", "\xe9"),
		"Latin-1 in a comment": "# \xe9\n" + clean,
		"escape":               strings.ReplaceAll(clean, "é", `\u00e9`),
		"separators":           "  data.dir : /srv/café\n\tlog.dirs \t /a,/b",
		"no-break spaces":      "data.dir\u00a0=/srv/café\n\u00a0log.dirs\u00a0/a,/b",
		"comments":             "# a \\\ndata.dir=/srv/café\n  ! b\n\nlog.dirs=/a,/b\n#",
		"continued key":        "data.\\\n  dir=/srv/café\nlog.dirs=/a,/b\\",
	} {
		entries, err := parseProperties([]byte(content))
		require.NoError(t, err, name)
		var got []string
		for _, entry := range entries {
			got = append(got, entry.Key, entry.Value)
		}
		assert.Equal(t, []string{"data.dir", "/srv/café", "log.dirs", "/a,/b"}, got, name)
	}
}

func TestPropertiesKeepTextAndLines(t *testing.T) {
	entries, err := parseProperties([]byte("a=${HOME}/${a}\n\nb=x\\\\\nc=\\ud83d\\ude00 \\\\ud83d\nd\\\n#e\nf"))
	require.NoError(t, err)
	assert.Equal(t, []Property{{"a", "${HOME}/${a}", 1}, {"b", `x\`, 3}, {"c", `😀 \ud83d`, 4}, {"d#e", "", 5}, {"f", "", 7}}, entries)
}

func TestPropertiesEscapes(t *testing.T) {
	entries, err := parseProperties([]byte(`a\ b\=c\u003a = \t\n\r\f\é\ude00\ude00==`))
	require.NoError(t, err)
	assert.Equal(t, []Property{{"a b=c:", "\t\n\r\fé\ufffd\ufffd==", 1}}, entries)
}

func TestPropertiesRefusals(t *testing.T) {
	for content, want := range map[string]string{
		"a=1\n=2":                           "line 2: a value has no key",
		"\n\ndir=C:\\users":                 `line 3: \u needs four hex digits`,
		"\x7fELF\x02\x01\x00\x00":           "not a text file",
		"\xff\xfea\x00=":                    "ends inside a character",
		strings.Repeat("#", maxFileBytes+1): "at most 1048576 bytes",
	} {
		_, err := parseProperties([]byte(content))
		assert.ErrorContains(t, err, want)
	}
}

func FuzzProperties(f *testing.F) {
	for _, seed := range []string{"log.segment.bytes=4GiB\r\nlog.dirs=/a,\\\r\n /b", "\xff\xfea\x00=\x00", "store.url : s3://b/\\u00e9", "log.retention.hours -1", "listen=[::1]:0"} {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, content []byte) {
		entries, err := parseProperties(content)
		if err != nil {
			return
		}
		for _, entry := range entries {
			require.True(t, entry.Key != "" && utf8.ValidString(entry.Key+entry.Value))
			// Altered values are stored in canonical form, and must load again.
			for _, s := range settings {
				if canonical, err := s.field.check(s.key, entry.Value, false); err == nil && s.alterable() {
					again, err := s.field.check(s.key, canonical, false)
					require.NoError(t, err)
					require.Equal(t, canonical, again, s.key)
				}
			}
		}
	})
}
