package kafka_test

import (
	"bytes"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// waitLimit ends a wait for an event that never comes. It is far longer than anything takes.
const waitLimit = 3 * time.Minute

// process is a program that can be started again and again, with one log.
type process struct {
	t       testing.TB
	name    string
	logPath string
	cmd     *exec.Cmd
	exited  chan struct{}
}

func newProcess(t testing.TB, name string) *process {
	dir := t.TempDir()
	if kept := os.Getenv("TIERCEL_TEST_KAFKA_LOGS"); kept != "" {
		dir = filepath.Join(kept, t.Name())
		require.NoError(t, os.MkdirAll(dir, 0o750))
	}
	p := &process{t: t, name: name, logPath: filepath.Join(dir, name+".log")}
	t.Cleanup(func() {
		p.kill()
		if t.Failed() {
			lines := strings.Split(p.log(), "\n")
			t.Logf("the end of %s:\n%s", p.logPath, strings.Join(lines[max(0, len(lines)-30):], "\n"))
		}
	})
	return p
}

func (p *process) run(cmd *exec.Cmd) {
	p.t.Helper()
	log, err := os.OpenFile(p.logPath, os.O_CREATE|os.O_WRONLY|os.O_APPEND, 0o600)
	require.NoError(p.t, err)
	defer log.Close()
	if cmd.Stderr = log; cmd.Stdout == nil {
		cmd.Stdout = log
	}
	require.NoError(p.t, cmd.Start())

	// If the test dies, the pipe closes without a line, and the shell kills the program.
	guard := exec.Command("sh", "-c", `read _ || kill -9 "$0"`, strconv.Itoa(cmd.Process.Pid))
	guard.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	dismiss, err := guard.StdinPipe()
	require.NoError(p.t, err)
	require.NoError(p.t, guard.Start())
	exited := make(chan struct{})
	p.cmd, p.exited = cmd, exited
	go func() {
		_ = cmd.Wait()
		fmt.Fprintln(dismiss)
		_ = guard.Wait()
		close(exited)
	}()
}

func (p *process) running() bool {
	select {
	case <-p.exited:
		return false
	default:
		return p.cmd != nil
	}
}

func (p *process) kill() { p.end(syscall.SIGKILL) }

func (p *process) stop() { p.end(syscall.SIGTERM) }

func (p *process) end(signal syscall.Signal) {
	if p.running() {
		_ = p.cmd.Process.Signal(signal)
		receive(p.t, p.name+" to exit", p.exited)
	}
}

func (p *process) log() string {
	content, _ := os.ReadFile(p.logPath)
	return string(content)
}

// await polls until check returns nil.
func await(t testing.TB, what string, check func() error) {
	t.Helper()
	began := time.Now()
	for err := check(); err != nil; err = check() {
		if time.Since(began) > waitLimit {
			t.Fatalf("waited %s for %s: %v", waitLimit, what, err)
		}
		time.Sleep(200 * time.Millisecond)
	}
}

// errUnless returns nil if ok, and otherwise an error that shows what was seen.
func errUnless(ok bool, seen any) error {
	if ok {
		return nil
	}
	return fmt.Errorf("saw %+v", seen)
}

func receive[T any](t testing.TB, what string, from <-chan T) (value T) {
	t.Helper()
	select {
	case value = <-from:
	case <-time.After(waitLimit + time.Minute):
		t.Fatalf("waited too long for %s", what)
	}
	return value
}

// output runs a program to its end, and returns what it printed.
func output(t testing.TB, cmd *exec.Cmd) string {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	stdout, err := cmd.Output()
	require.NoError(t, err, "%s\n%s", cmd, &stderr)
	return string(stdout)
}
