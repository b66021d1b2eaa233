package bench

import (
	"flag"
	"fmt"
	"os"
	"testing"
	"time"
)

const kib, mib, gib = 1 << 10, 1 << 20, 1 << 30

// storeDelay is what the proxy adds to each request, to stand for a distant store.
const storeDelay = 30 * time.Millisecond

var (
	scale    = flag.Float64("scale", 1, "multiplies sizes and durations; 0.1 is a quick try")
	rounds   = flag.Int("rounds", 5, "how often each side of a row runs")
	profiles = flag.String("profiles", "", "a `directory` for a CPU profile of each sidecar's first seconds")
	peer     = flag.String("peer", "", "another build of tiercel, as an absolute `path`, for the rows that compare two")
	extra    = flag.String("set", "", "further settings for each sidecar, as `key=value` with spaces between")
)

func scaled[T ~int64](full T) T { return max(T(float64(full)**scale), 1) }

// roleVariable makes this program one of the helper processes that rows start.
const roleVariable = "TIERCEL_BENCH_ROLE"

func TestMain(m *testing.M) {
	role, ok := map[string]func(args []string) error{
		"plain": servePlain, "plain-kafka": servePlainKafka, "probe": probeTail,
	}[os.Getenv(roleVariable)]
	if !ok {
		os.Exit(m.Run())
	}
	if err := role(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}
