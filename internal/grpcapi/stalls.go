package grpcapi

import (
	"sync"
	"time"
)

// closeIfStalled closes a connection if stop has not been called within the stall
// timeout, which is the only way to take memory back from gRPC. It does so only
// when short reports that memory or calls are running short, and otherwise checks
// again after each further timeout.
func (s *Server) closeIfStalled(conn *connection, fault string, short func() bool) (stop func()) {
	due := func() bool { return conn.open.Err() != nil || short() }
	return whenTrue(s.Settings.Config().ClientStallTimeout, due, func() {
		if conn.open.Err() == nil {
			s.Log.Warn("closing the connection of a client that "+fault, "client", conn.RemoteAddr().String())
			_ = conn.Close()
		}
	})
}

// whenTrue checks a condition after each interval, and acts once when it holds, unless stop comes first.
func whenTrue(interval time.Duration, condition func() bool, act func()) (stop func()) {
	var state struct {
		sync.Mutex
		timer   *time.Timer
		stopped bool
	}
	state.Lock()
	defer state.Unlock()
	state.timer = time.AfterFunc(interval, func() {
		state.Lock()
		defer state.Unlock()
		switch {
		case state.stopped:
		case condition():
			act()
		default:
			state.timer.Reset(interval)
		}
	})
	return func() {
		state.Lock()
		defer state.Unlock()
		state.stopped = true
		state.timer.Stop()
	}
}
