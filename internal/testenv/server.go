package testenv

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"testing"
)

// Server is an S3 server process that one test owns.
type Server struct {
	S3

	t       testing.TB
	launch  launcher
	dir     string
	process *watchdog
	// release removes dir and gives up the port, which stays reserved while the server is stopped.
	release func()
}

// launcher returns the command that serves s's endpoint and credentials, and keeps its files in dir.
type launcher func(s S3, dir string) (command, env []string, err error)

// Stop kills the server as kill -9 does, and waits until it has gone.
func (s *Server) Stop() {
	if s.process != nil {
		s.process.stop()
		s.process = nil
	}
}

// Start brings a stopped server back, on the same port with the same data, and
// waits until it answers.
func (s *Server) Start() {
	s.t.Helper()
	if s.process == nil {
		must(s.t, s.start())
	}
}

func ownServer(t testing.TB, region string, launch launcher) *Server {
	t.Helper()
	s, err := startServer(region, launch)
	must(t, err)
	t.Cleanup(func() {
		s.Stop()
		s.release()
	})
	s.t, s.S3 = t, s.withBucket(t)
	return s
}

func startServer(region string, launch launcher) (*Server, error) {
	port, releasePort, err := reservePort()
	if err != nil {
		return nil, err
	}
	dir, removeDir, err := scratchDir()
	if err != nil {
		releasePort()
		return nil, err
	}
	s := &Server{S3: newAccount(port, region), launch: launch, dir: dir, release: func() {
		removeDir()
		releasePort()
	}}
	if err := s.start(); err != nil {
		s.release()
		return nil, err
	}
	return s, nil
}

func (s *Server) start() error {
	command, env, err := s.launch(s.S3, s.dir)
	if err != nil {
		return err
	}
	log, err := os.Create(filepath.Join(s.dir, "server.log"))
	if err != nil {
		return err
	}
	defer log.Close()
	env = append(env, "HOME="+s.dir, "TMPDIR="+s.dir, "PATH="+os.Getenv("PATH"), "AWS_EC2_METADATA_DISABLED=true")
	if s.process, err = supervise(env, log, command...); err != nil {
		return err
	}
	err = s.await(func() error {
		if output, _ := os.ReadFile(log.Name()); bytes.Contains(output, []byte(exitMark)) {
			return fmt.Errorf("%s exited:\n%s", command[0], output)
		}
		return nil
	})
	if err != nil {
		s.Stop()
	}
	return err
}
