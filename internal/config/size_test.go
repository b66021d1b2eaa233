package config

import (
	"math"
	"strconv"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestParseSize(t *testing.T) {
	for text, want := range map[string]int64{
		"0": 0, "010": 10, "+7": 7, " 12 ": 12, "12B": 12, "9223372036854775807": math.MaxInt64,
		"4GiB": 4 << 30, "4Gi": 4 << 30, "4 gib": 4 << 30, "4\u00a0GiB": 4 << 30, "4.5GiB": 9 << 29, "1TiB": 1 << 40, "7EiB": 7 << 60,
		"500MB": 500e6, "500M": 500e6, "500mb": 500e6, "1k": 1000, "1KB": 1000, "1KiB": 1024, "0.1KiB": 102,
		"9007199254740993B": 1<<53 + 1,
	} {
		got, err := ParseSize(text)
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for text, reason := range map[string]string{
		"": "unit such as", "GiB": "unit such as", "1.5": "unit such as", "1.024B": "unit such as", "1,024": "unit such as", "1,5GiB": "unit such as",
		"1_000": "unit such as", "0x10": "unit such as", "1e6": "unit such as", "10L": "unit such as", "4iB": "unit such as",
		"4g": "write GiB or GB", "512m": "write MiB or MB", "-1": "negative", "9223372036854775808": "64 bits", "8EiB": "64 bits",
	} {
		_, err := ParseSize(text)
		assert.ErrorIs(t, err, ErrInvalid, text)
		assert.ErrorContains(t, err, reason, text)
	}
}

func FuzzParseSize(f *testing.F) {
	for _, seed := range []string{"0", "010", "4.5GiB", "500 MB", "-1", "8EiB", "9223372036854775807"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		size, err := ParseSize(text)
		if err != nil {
			require.ErrorIs(t, err, ErrInvalid)
			return
		}
		require.GreaterOrEqual(t, size, int64(0))
		if plain, err := strconv.ParseInt(text, 10, 64); err == nil {
			require.Equal(t, plain, size)
		}
		again, err := ParseSize(strconv.FormatInt(size, 10))
		require.NoError(t, err)
		require.Equal(t, size, again)
	})
}
