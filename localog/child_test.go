package localog

import (
	"bufio"
	"errors"
	"fmt"
	"log"
	"os"
	"os/exec"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"
)

// childJobVariable makes the test binary run a job in place of its tests.
const childJobVariable = "LOCALOG_TEST_CHILD"

func runChild(job string, args []string) {
	jobs := map[string]func([]string) error{"append": appendUntilKilled, "partitions": hostManyPartitions, "pour": pourUntilKilled}
	if err := jobs[job](args); err != nil {
		log.Fatal(err)
	}
	os.Exit(0)
}

func child(job string, args ...string) *exec.Cmd {
	cmd := exec.Command(os.Args[0], args...)
	cmd.Env = append(os.Environ(), childJobVariable+"="+job)
	cmd.Stderr = os.Stderr
	return cmd
}

// killAt kills a child once it has printed a number of at least target, and returns the last that it printed.
func killAt(t testing.TB, cmd *exec.Cmd, target int64) (last int64) {
	out, err := cmd.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, cmd.Start())
	for lines := bufio.NewScanner(out); lines.Scan(); {
		last, err = strconv.ParseInt(lines.Text(), 10, 64)
		if err != nil || last >= target {
			_ = cmd.Process.Kill()
		}
	}
	require.ErrorContains(t, cmd.Wait(), "killed")
	require.GreaterOrEqual(t, last, target)
	return last
}

func killableOptions() Options {
	opts := quiet(segmentsOf(5000))
	opts.limits = smallLimits
	return opts
}

func appendUntilKilled(args []string) error {
	l, err := Open(args[0], killableOptions())
	for err == nil {
		end := l.Offsets().End
		_, err = l.Append(sizedBatch(end, 200), AppendOptions{Buffered: end%7 != 0})
		if err == nil {
			_, err = fmt.Println(end + 1)
		}
	}
	return err
}

func TestKillLosesNoAppendThatReturned(t *testing.T) {
	dir, end := partitionDir(t), int64(0)
	for round := range int64(10) {
		acknowledged := killAt(t, child("append", dir), end+5+3*round)
		l := open(t, dir, killableOptions())
		end = l.Offsets().End
		require.GreaterOrEqual(t, end, acknowledged)
		require.Equal(t, filled(0, end), readAll(t, l))
		require.LessOrEqual(t, l.Stats().BytesScanned, smallLimits.recoveryBytes)
		checkFiles(t, l)
	}
}

func hostManyPartitions(args []string) error {
	const partitions = 2000
	if err := unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1024, Max: 1024}); err != nil {
		return err
	}
	for round := range int64(2) {
		m, err := OpenManager(args, quiet(segmentsOf(300)))
		if err != nil {
			return err
		}
		var group errgroup.Group
		group.SetLimit(64)
		for i := range int32(partitions) {
			group.Go(func() error {
				l, err := m.Log(Partition{"events", i})
				if round == 0 {
					l, err = m.Create(Partition{"events", i}, Origin{})
				}
				if err != nil {
					return err
				}
				if _, err := l.Append(sizedBatch(round, 200), buffered); err != nil {
					return err
				}
				if content, err := readFrom(l, 0); err != nil || string(content) != string(filled(0, round+1)) {
					return fmt.Errorf("partition %d has %d bytes: %w", i, len(content), err)
				}
				return nil
			})
		}
		if err := errors.Join(group.Wait(), m.Close()); err != nil {
			return err
		}
	}
	return nil
}

func TestLarge2000PartitionsUnder1024Descriptors(t *testing.T) {
	skipIfShort(t)
	require.NoError(t, child("partitions", t.TempDir()).Run())
}

func skipIfShort(t *testing.T) {
	if testing.Short() {
		t.Skip("SKIPPED under -short")
	}
}
