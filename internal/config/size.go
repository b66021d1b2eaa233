package config

import (
	"errors"
	"fmt"
	"math/big"
	"regexp"
	"strings"
)

var (
	sizePattern = regexp.MustCompile(`^([+-]?[0-9]{1,40}(?:\.[0-9]{1,40})?)[\p{Zs}\t]*([A-Za-z]*)$`)
	unitPattern = regexp.MustCompile(`^(?:([kmgtpe])(i?))?b?$`)

	errNotSize = errors.New("write a count of bytes, or a number and a unit such as 4GiB or 500MB")
	errTooBig  = errors.New("it does not fit in 64 bits")
)

// ParseSize reads a count of bytes, or a number with a unit. KiB, MiB, GiB and
// so on are powers of 1024; kB, MB and GB are powers of 1000. The B is
// optional, and a fraction of a byte is dropped.
func ParseSize(text string) (int64, error) {
	size, err := parseSignedSize(strings.TrimSpace(text))
	if err == nil && size < 0 {
		err = errors.New("it is negative")
	}
	if err != nil {
		return 0, invalidf("%.64q is not a size: %w", text, err)
	}
	return size, nil
}

func parseSignedSize(text string) (int64, error) {
	match := sizePattern.FindStringSubmatch(text)
	if match == nil {
		return 0, errNotSize
	}
	number, unit := match[1], match[2]
	parts := unitPattern.FindStringSubmatch(strings.ToLower(unit))
	if parts == nil || parts[1] == "" && strings.Contains(number, ".") {
		return 0, errNotSize
	}
	if unit == "m" || unit == "g" || unit == "t" {
		// The JVM and Docker read these as powers of 1024, and in SI they are not prefixes for sizes at all.
		return 0, fmt.Errorf("the unit %s is ambiguous: write %[2]siB or %[2]sB", unit, strings.ToUpper(unit))
	}
	base := int64(1000)
	if parts[2] == "i" {
		base = 1024
	}
	size, _ := new(big.Rat).SetString(number)
	if parts[1] != "" {
		for range 1 + strings.Index("kmgtpe", parts[1]) {
			size.Mul(size, big.NewRat(base, 1))
		}
	}
	whole := new(big.Int).Quo(size.Num(), size.Denom())
	if !whole.IsInt64() {
		return 0, errTooBig
	}
	return whole.Int64(), nil
}

// formatSize prints a count of bytes, followed by the same in MiB, GiB or TiB if that is a whole number.
func formatSize(size int64) string {
	for i, unit := range []string{"TiB", "GiB", "MiB"} {
		if shift := 40 - 10*i; size > 0 && size%(1<<shift) == 0 {
			return fmt.Sprintf("%d (%d %s)", size, size>>shift, unit)
		}
	}
	return fmt.Sprint(size)
}
