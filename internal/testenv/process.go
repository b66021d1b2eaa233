package testenv

import (
	"io"
	"os"
	"os/exec"
	"sync"
	"syscall"
)

// tether is a shell that acts when a pipe from this process closes, as it does
// however this process ends. It needs no goroutine, so leak checks see nothing.
type tether struct {
	cmd  *exec.Cmd
	pipe io.Closer
	once sync.Once
}

// tethers keeps the garbage collector from closing their pipes.
var tethers sync.Map

// atExit runs a command when the tether is stopped or this process ends.
func atExit(env []string, command ...string) (*tether, error) {
	return startTether(`read _; exec "$@"`, append(os.Environ(), env...), nil, command)
}

// supervise runs a command until the tether is stopped or this process ends.
// If it exits first, the log ends with exitMark.
func supervise(env []string, log *os.File, command ...string) (*tether, error) {
	const script = `exec 3<&0; "$@" & server=$!
		{ read _ <&3; kill -9 $server; } & watcher=$!
		wait $server; kill $watcher 2>/dev/null; echo ` + exitMark
	return startTether(script, env, log, command)
}

const exitMark = "the-server-has-exited"

func startTether(script string, env []string, log *os.File, command []string) (*tether, error) {
	cmd := exec.Command("/bin/sh", append([]string{"-c", script, "sh"}, command...)...)
	cmd.Env = env
	if log != nil {
		cmd.Stdout, cmd.Stderr = log, log
	}
	// In a group of its own, the shell outlives Ctrl-C and cleans up.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
	pipe, err := cmd.StdinPipe()
	if err != nil {
		return nil, err
	}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	t := &tether{cmd: cmd, pipe: pipe}
	tethers.Store(t, nil)
	return t, nil
}

func (t *tether) stop() {
	t.once.Do(func() {
		t.pipe.Close()
		_ = t.cmd.Wait()
		tethers.Delete(t)
	})
}
