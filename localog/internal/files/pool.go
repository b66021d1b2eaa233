// Package files lets any number of files share a bounded number of descriptors.
//
// A descriptor is held only during one system call, so waiting for one cannot
// deadlock. A file with unsynced writes is synced before its descriptor is
// taken away, because the kernel may forget a write error once nobody has the
// file open. A failed sync fails every later use of that file. Everything is
// safe for concurrent use, but one File must not be synced twice at once.
package files

import (
	"container/list"
	"errors"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/vfs"
)

// idleTimeout is how long an unused descriptor stays open, at least.
const idleTimeout = time.Minute

var (
	// ErrSync marks a failed sync, after which written bytes may be lost.
	ErrSync = errors.New("sync failed")
	// ErrRetired means that the File was closed for good.
	ErrRetired = errors.New("file is closed")
)

// Pool is a filesystem with a limit on open descriptors.
type Pool struct {
	FS           vfs.FS
	Syncs        atomic.Int64
	BytesWritten atomic.Int64

	mu      sync.Mutex
	changed sync.Cond
	limit   int
	open    int
	// Files that are open and not in use, least recently used first.
	clean, dirty list.List
	sweeper      *time.Timer
	sweeps       int64
}

// NewPool returns a pool that never has more than limit files open.
func NewPool(fs vfs.FS, limit int) *Pool {
	p := &Pool{FS: fs, limit: limit}
	p.changed.L = &p.mu
	return p
}

// Open returns the number of open descriptors.
func (p *Pool) Open() int {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.open
}

// acquire returns f's descriptor, which release must give back.
func (p *Pool) acquire(f *File) (vfs.File, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		switch {
		case f.err != nil:
			return nil, f.err
		case f.open != nil:
			f.leaveIdle()
			f.users++
			return f.open, nil
		case f.busy > 0:
			p.changed.Wait()
		case p.open < p.limit:
			if err := p.openFile(f); err != nil {
				return nil, err
			}
		default:
			p.makeRoom()
		}
	}
}

func (p *Pool) release(f *File, wrote bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	f.dirty = f.dirty || wrote
	f.users--
	if f.users > 0 {
		return
	}
	f.idleList, f.idleSince = &p.clean, p.sweeps
	if f.dirty {
		f.idleList = &p.dirty
	}
	f.idle = f.idleList.PushBack(f)
	if p.sweeper == nil {
		p.sweeper = time.AfterFunc(idleTimeout, p.sweep)
	}
	p.changed.Broadcast()
}

// unlocked runs slow work on f without the pool's lock. Meanwhile nobody opens f.
func (p *Pool) unlocked(f *File, work func()) {
	f.busy++
	p.mu.Unlock()
	work()
	p.mu.Lock()
	f.busy--
	p.changed.Broadcast()
}

func (p *Pool) openFile(f *File) (err error) {
	var open vfs.File
	path, flag := f.path, f.flag
	p.open++
	p.unlocked(f, func() { open, err = p.FS.Open(path, flag) })
	if err != nil {
		p.open--
		return err
	}
	f.open = open
	f.flag &^= os.O_CREATE | os.O_TRUNC
	return nil
}

// makeRoom closes one idle file, or waits for a change.
func (p *Pool) makeRoom() {
	victim := p.clean.Front()
	if victim == nil {
		victim = p.dirty.Front()
	}
	if victim == nil {
		p.changed.Wait()
		return
	}
	p.closeFile(victim.Value.(*File))
}

func (p *Pool) closeFile(f *File) {
	f.leaveIdle()
	open, mustSync := f.open, f.dirty && f.err == nil
	f.open, f.dirty = nil, false
	var err error
	p.unlocked(f, func() {
		if mustSync {
			err = p.sync(open)
		}
		open.Close()
	})
	if f.err == nil {
		f.err = err
	}
	p.open--
}

// sweep closes the clean files that nobody has used since the sweep before.
func (p *Pool) sweep() {
	p.mu.Lock()
	defer p.mu.Unlock()
	for e := p.clean.Front(); e != nil && e.Value.(*File).idleSince < p.sweeps; e = p.clean.Front() {
		p.closeFile(e.Value.(*File))
	}
	p.sweeps++
	p.sweeper = nil
	if p.clean.Len() > 0 {
		p.sweeper = time.AfterFunc(idleTimeout, p.sweep)
	}
}
