package config

import (
	"errors"
	"fmt"
	"log/slog"
	"math"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

const maxValueBytes = 64 << 10

// errRefused is a refusal that needs no reason beyond the description of the accepted values.
var errRefused = errors.New("refused")

// Kind is the type of a setting's canonical value.
type Kind int

// The kinds. A number has 64 bits.
const (
	Text Kind = iota
	Number
	Boolean
	List
)

// field is the type of a setting and its place in Config.
type field struct {
	kind Kind
	// want describes the accepted values, in errors and in the reference.
	want string
	// parse returns the canonical form of a value.
	parse func(text string) (string, error)
	// assign stores a canonical value.
	assign func(c *Config, value string)
	// minimum is set for numbers.
	minimum int64
}

// check parses a value that was given under key.
func (f field) check(key, text string, sensitive bool) (string, error) {
	text = strings.TrimSpace(text)
	value, err := "", checkText(text)
	if err == nil {
		value, err = f.parse(text)
	}
	if err == nil {
		return value, nil
	}
	shown := fmt.Sprintf("%.200q", text)
	// A URL may carry a password, or a signed query.
	if sensitive || strings.ContainsAny(text, "@?") {
		shown = hidden
	}
	if errors.Is(err, errRefused) {
		return "", invalidf("%s=%s: want %s", key, shown, f.want)
	}
	return "", invalidf("%s=%s: want %s; %w", key, shown, f.want, err)
}

// checkText refuses quotes, trailing comments and invisible characters. Other formats
// allow some of them, but here they would silently become part of a path or a prefix.
func checkText(text string) error {
	switch {
	case len(text) > maxValueBytes:
		return fmt.Errorf("a value has at most %d bytes", maxValueBytes)
	case !utf8.ValidString(text):
		return errors.New("it is not UTF-8")
	case strings.ContainsFunc(text, func(r rune) bool { return unicode.In(r, unicode.Cc, unicode.Cf) }):
		return errors.New("it holds a control or invisible character")
	case strings.IndexAny(text, `"'“‘`) == 0:
		return errors.New("leave out the quotes")
	case strings.Contains(text, " #"):
		return errors.New("a comment needs a line of its own")
	}
	return nil
}

func parseInteger(text string) (int64, error) {
	n, err := strconv.ParseInt(text, 10, 64)
	if err != nil {
		return 0, errRefused
	}
	return n, nil
}

func number(noun string, low, high int64, read func(string) (int64, error), store func(*Config, int64)) field {
	format := formatSize
	if noun != "a size" {
		format = func(n int64) string { return strconv.FormatInt(n, 10) }
	}
	want := fmt.Sprintf("%s from %s to %s", noun, format(low), format(high))
	if high == math.MaxInt64 {
		want = fmt.Sprintf("%s from %s to 2^63-1", noun, format(low))
	}
	return field{
		kind:    Number,
		want:    want,
		minimum: low,
		parse: func(text string) (string, error) {
			n, err := read(text)
			if err == nil && (n < low || n > high) {
				err = errRefused
			}
			return strconv.FormatInt(n, 10), err
		},
		assign: func(c *Config, value string) {
			n, _ := parseInteger(value)
			store(c, n)
		},
	}
}

func count[T int | int32 | int64](low, high T, at func(*Config) *T) field {
	return number("a whole number", int64(low), int64(high), parseInteger, func(c *Config, n int64) { *at(c) = T(n) })
}

func size(low, high int64, at func(*Config) *int64) field {
	return number("a size", low, high, parseSignedSize, func(c *Config, n int64) { *at(c) = n })
}

// sizeLimit takes every negative size as unlimited, as Kafka does.
func sizeLimit(at func(*Config) *int64) field {
	read := func(text string) (int64, error) {
		n, err := parseSignedSize(text)
		return max(n, unlimited), err
	}
	return number("a size", unlimited, math.MaxInt64, read, func(c *Config, n int64) { *at(c) = n })
}

func millis(low int64, at func(*Config) *int64) field {
	return number("milliseconds", low, math.MaxInt64, parseInteger, func(c *Config, n int64) { *at(c) = n })
}

// duration caps a value at about 292 years, which is the longest time.Duration.
func duration(low int64, at func(*Config) *time.Duration) field {
	return number("milliseconds", low, math.MaxInt64, parseInteger, func(c *Config, n int64) {
		*at(c) = time.Duration(min(n, int64(math.MaxInt64/time.Millisecond))) * time.Millisecond
	})
}

func choice(options []string, assign func(*Config, string)) field {
	last := len(options) - 1
	return field{
		want: strings.Join(options[:last], ", ") + " or " + options[last],
		parse: func(text string) (string, error) {
			if text = strings.ToLower(text); !slices.Contains(options, text) {
				return "", errRefused
			}
			return text, nil
		},
		assign: assign,
	}
}

func oneOf(at func(*Config) *string, options ...string) field {
	return choice(options, func(c *Config, value string) { *at(c) = value })
}

func boolean(at func(*Config) *bool) field {
	f := choice([]string{"true", "false"}, func(c *Config, value string) { *at(c) = value == "true" })
	f.kind = Boolean
	return f
}

func level(at func(*Config) *slog.Level) field {
	return choice([]string{"debug", "info", "warn", "error"}, func(c *Config, value string) { _ = at(c).UnmarshalText([]byte(value)) })
}

// syntax is a kind of string: what it accepts, and its canonical form.
type syntax struct {
	want  string
	parse func(string) (string, error)
}

func required(s syntax, at func(*Config) *string) field {
	return field{want: s.want, parse: s.parse, assign: func(c *Config, value string) { *at(c) = value }}
}

// optional is a string that is left empty if the value is empty or "off".
func optional(s syntax, at func(*Config) *string) field {
	f := required(s, at)
	f.parse = func(text string) (string, error) {
		if text == "" || strings.EqualFold(text, "off") {
			return "", nil
		}
		return s.parse(text)
	}
	return f
}

func list(s syntax, atLeast int, at func(*Config) *[]string) field {
	return field{
		kind: List,
		want: "a comma list, each " + s.want,
		parse: func(text string) (string, error) {
			var items []string
			for item := range strings.SplitSeq(text, ",") {
				if item = strings.TrimSpace(item); item == "" {
					continue
				}
				item, err := s.parse(item)
				if err != nil {
					return "", err
				}
				if strings.Contains(item, ",") {
					return "", fmt.Errorf("%q holds a comma", item)
				}
				if !slices.Contains(items, item) {
					items = append(items, item)
				}
			}
			if len(items) < atLeast {
				return "", errors.New("the list is empty")
			}
			return strings.Join(items, ","), nil
		},
		assign: func(c *Config, value string) {
			*at(c) = strings.FieldsFunc(value, func(r rune) bool { return r == ',' })
		},
	}
}
