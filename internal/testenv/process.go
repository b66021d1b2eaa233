package testenv

import (
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
)

// watchdog is a shell that cleans up when a pipe from this process closes. The pipe closes however this process
// ends, even by kill -9. A watchdog needs no goroutine, so it does not trip a check for leaked goroutines.
type watchdog struct {
	cmd  *exec.Cmd
	pipe io.Closer
	once sync.Once
}

// watchdogs holds the running ones, so that the garbage collector does not close their pipes.
var watchdogs sync.Map

// atExit runs a command when the watchdog is stopped or this process ends.
func atExit(env []string, command ...string) (*watchdog, error) {
	return startWatchdog(`read _; exec "$@"`, append(os.Environ(), env...), nil, command)
}

// supervise runs a command until the watchdog is stopped or this process ends.
// If the command exits first, the log ends with exitMark.
func supervise(env []string, log *os.File, command ...string) (*watchdog, error) {
	const script = `exec 3<&0; "$@" & server=$!
		{ read _ <&3; kill -9 $server; } & watcher=$!
		wait $server; kill $watcher 2>/dev/null; echo ` + exitMark
	return startWatchdog(script, env, log, command)
}

const exitMark = "the-server-has-exited"

func startWatchdog(script string, env []string, log *os.File, command []string) (*watchdog, error) {
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "sh"}, command...)...)
	cmd.Env = env
	if log != nil {
		cmd.Stdout, cmd.Stderr = log, log
	}
	// The shell gets a process group of its own, so that it survives Ctrl-C and can clean up.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	pipe, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	w := &watchdog{cmd: cmd, pipe: pipe}
	watchdogs.Store(w, nil)
	return w, nil
}

// stop returns when the clean-up has finished.
func (w *watchdog) stop() {
	w.once.Do(func() {
		w.pipe.Close()
		_ = w.cmd.Wait()
		watchdogs.Delete(w)
	})
}
