// Package metadata keeps RemoteLogSegmentMetadata in a bbolt file: an index of
// the bucket, plus copies and deletes in progress.
//
// A write that returns nil is durable. A Store is safe for concurrent use, and
// what it returns belongs to the caller. Ids are in Kafka's 22-character form.
//
// The index can be rebuilt from the bucket, so a damaged file is not fatal: it is
// renamed to end in ".damaged", and the Store goes on empty, with Complete false.
package metadata

import (
	"bytes"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	bolt "go.etcd.io/bbolt"
	bolterrors "go.etcd.io/bbolt/errors"

	"github.com/tiercel/tiercel/internal/durable"
)

// Version is the version of the file's format.
const Version = 1

var (
	// ErrNotFound means that the store has no such record.
	ErrNotFound = errors.New("no such segment")
	// ErrTransition means that a segment may not enter that state from its own.
	ErrTransition = errors.New("illegal change of state")
	// ErrDamaged means that the call met damage, and the Store is now empty.
	ErrDamaged = errors.New("the metadata file was damaged, and is being rebuilt")
)

var (
	headerBucket     = []byte("header")
	idsBucket        = []byte("ids")
	segmentsBucket   = []byte("segments")
	epochsBucket     = []byte("epochs")
	partitionsBucket = []byte("partitions")
	pendingBucket    = []byte("pending")
	doomedBucket     = []byte("doomed")
	journalBucket    = []byte("journal")
	dataBuckets      = [][]byte{idsBucket, segmentsBucket, epochsBucket, partitionsBucket, pendingBucket, doomedBucket, journalBucket}

	versionKey = []byte("version")
	sourceKey  = []byte("source")
	serverKey  = []byte("server")
	// displacedKey marks a file that was created when another store's file was set aside.
	displacedKey = []byte("displaced")
	completeKey  = []byte("complete")
)

// Options are the arguments of Open.
type Options struct {
	Path string
	// Source names the bucket that is indexed. A file made for another one is
	// renamed to end in ".other", since its deletes must not be carried out here.
	Source string
	// Server, if set, names the service that holds the bucket, and is compared as Source is.
	// A file that records no server is taken to belong to this one.
	Server string
	// Log, if set, is told when a file is set aside.
	Log *slog.Logger
}

// Store is an open metadata file.
type Store struct {
	options    Options
	generation atomic.Int64
	// swap is locked for writing only while db is replaced.
	swap sync.RWMutex
	db   *bolt.DB

	queueLock  sync.Mutex
	queue      []*write
	commitLock sync.Mutex
}

const otherSuffix = ".other"

var errOtherSource = errors.New("it indexes another bucket")

// Open opens or creates the file. It refuses one of a newer version.
func Open(options Options) (*Store, error) {
	if options.Log == nil {
		options.Log = slog.New(slog.DiscardHandler)
	}
	s := &Store{options: options}
	err := s.open()
	if errors.Is(err, errOtherSource) && s.neverUsed() {
		err = s.bringBackOther()
	}
	if errors.Is(err, ErrDamaged) || errors.Is(err, errOtherSource) {
		err = s.setAside(err)
	}
	if err != nil {
		if s.db != nil {
			_ = s.db.Close()
		}
		return nil, fmt.Errorf("%s: %w", options.Path, err)
	}
	return s, nil
}

// Close waits for calls in progress.
func (s *Store) Close() error {
	s.swap.Lock()
	defer s.swap.Unlock()
	return s.db.Close()
}

func (s *Store) open() error {
	return guard(func() error {
		db, err := bolt.Open(s.options.Path, 0o600, &bolt.Options{Timeout: time.Second, FreelistType: bolt.FreelistMapType})
		if _, fromSystem := errors.AsType[syscall.Errno](err); errors.Is(err, bolterrors.ErrTimeout) {
			return errors.New("another process has it open")
		} else if err != nil && !fromSystem {
			return fmt.Errorf("%w: %w", ErrDamaged, err)
		} else if err != nil {
			return err
		}
		s.db = db
		var empty bool
		err = db.View(func(tx *bolt.Tx) (err error) { empty, err = s.checkHeader(tx); return err })
		if err == nil && empty {
			err = errors.Join(db.Update(s.create), durable.SyncDir(filepath.Dir(s.options.Path)))
		}
		if err != nil || s.options.Server == "" {
			return err
		}
		return s.addToHeader(serverKey, s.options.Server)
	})
}

// addToHeader writes only if the key is missing, so that a file on a full disk still opens.
func (s *Store) addToHeader(key []byte, value string) error {
	var present bool
	err := s.db.View(func(tx *bolt.Tx) error { present = tx.Bucket(headerBucket).Get(key) != nil; return nil })
	if err != nil || present {
		return err
	}
	return s.db.Update(func(tx *bolt.Tx) error { return tx.Bucket(headerBucket).Put(key, []byte(value)) })
}

// neverUsed reports whether the file displaced another store's, and has recorded nothing since.
// That is what a start with a mistyped store leaves behind.
func (s *Store) neverUsed() (unused bool) {
	err := guard(func() error {
		return s.db.View(func(tx *bolt.Tx) error {
			header := tx.Bucket(headerBucket)
			unused = header.Get(displacedKey) != nil && header.Get(completeKey) == nil
			for _, name := range dataBuckets {
				first, _ := tx.Bucket(name).Cursor().First()
				unused = unused && first == nil
			}
			return nil
		})
	})
	return err == nil && unused
}

// bringBackOther replaces a file that was never used with the one that it displaced, so that a typo in the store's
// settings loses no pending deletes. Once another store has been used, the displaced file may be out of date.
func (s *Store) bringBackOther() error {
	if err := s.db.Close(); err != nil {
		return err
	}
	err := os.Rename(s.options.Path+otherSuffix, s.options.Path)
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	if err := durable.SyncDir(filepath.Dir(s.options.Path)); err != nil {
		return err
	}
	return s.open()
}

func (s *Store) checkHeader(tx *bolt.Tx) (empty bool, err error) {
	if first, _ := tx.Cursor().First(); first == nil {
		return true, nil
	}
	if info, err := os.Stat(s.options.Path); err == nil && info.Size() < tx.Size() {
		return false, fmt.Errorf("%w: it was cut short", ErrDamaged)
	}
	header := tx.Bucket(headerBucket)
	if header == nil {
		return false, fmt.Errorf("%w: it has no header", ErrDamaged)
	}
	version, _ := strconv.Atoi(string(header.Get(versionKey)))
	if version > Version {
		return false, fmt.Errorf("it has version %d, and this release reads up to version %d", version, Version)
	}
	for _, name := range dataBuckets {
		if version < 1 || tx.Bucket(name) == nil {
			return false, fmt.Errorf("%w: it has no version, or no %s", ErrDamaged, name)
		}
	}
	if string(header.Get(sourceKey)) != s.options.Source {
		return false, errOtherSource
	}
	if server := string(header.Get(serverKey)); server != "" && s.options.Server != "" && server != s.options.Server {
		return false, fmt.Errorf("%w, at %q", errOtherSource, server)
	}
	return false, nil
}

func (s *Store) create(tx *bolt.Tx) error {
	for _, name := range dataBuckets {
		if _, err := tx.CreateBucket(name); err != nil {
			return err
		}
	}
	header, err := tx.CreateBucket(headerBucket)
	if err != nil {
		return err
	}
	return errors.Join(header.Put(versionKey, []byte(strconv.Itoa(Version))), header.Put(sourceKey, []byte(s.options.Source)))
}

func (s *Store) setAside(cause error) error {
	aside := s.options.Path + ".damaged"
	if errors.Is(cause, errOtherSource) {
		aside = s.options.Path + otherSuffix
	}
	s.options.Log.Warn("setting the metadata file aside", "to", aside, "cause", cause)
	if db := s.db; db != nil {
		// A panic may have left bbolt's locks held, and then Close never returns.
		go func() { _ = guard(db.Close) }()
	}
	s.generation.Add(1)
	if err := os.Rename(s.options.Path, aside); err != nil {
		return err
	}
	err := s.open()
	if err != nil || !errors.Is(cause, errOtherSource) {
		return err
	}
	return s.addToHeader(displacedKey, "1")
}

// guard turns the panics and memory faults of bbolt on a damaged file into errors.
func guard(work func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("%w: %v", ErrDamaged, cause)
		}
	}()
	return work()
}

func (s *Store) transact(kind func(*bolt.DB, func(*bolt.Tx) error) error, work func(*bolt.Tx) error) error {
	s.swap.RLock()
	generation := s.generation.Load()
	err := guard(func() error { return kind(s.db, work) })
	s.swap.RUnlock()
	if errors.Is(err, ErrDamaged) {
		s.swap.Lock()
		defer s.swap.Unlock()
		if generation == s.generation.Load() {
			return errors.Join(err, s.setAside(err))
		}
	}
	return err
}

func (s *Store) view(work func(*bolt.Tx) error) error { return s.transact((*bolt.DB).View, work) }

type write struct {
	work func(*bolt.Tx) error
	err  error
}

// update commits together all the writes that arrived during the previous commit.
// bbolt's own Batch is not used, because it waits on a timer and commits where a panic cannot be caught.
func (s *Store) update(work func(*bolt.Tx) error) error {
	mine := &write{work: work}
	s.queueLock.Lock()
	s.queue = append(s.queue, mine)
	s.queueLock.Unlock()

	s.commitLock.Lock()
	defer s.commitLock.Unlock()
	s.queueLock.Lock()
	group := s.queue
	s.queue = nil
	s.queueLock.Unlock()
	if len(group) == 0 {
		return mine.err
	}
	err := s.transact((*bolt.DB).Update, func(tx *bolt.Tx) error {
		for _, w := range group {
			if err := w.work(tx); err != nil {
				return err
			}
		}
		return nil
	})
	for _, w := range group {
		if w.err = err; len(group) > 1 && errors.Is(err, ErrTransition) {
			w.err = s.transact((*bolt.DB).Update, w.work)
		}
	}
	return mine.err
}

// Generation rises whenever the file is set aside.
func (s *Store) Generation() int64 { return s.generation.Load() }

// Complete reports whether the whole bucket has been indexed once.
func (s *Store) Complete() (complete bool) {
	_ = s.view(func(tx *bolt.Tx) error {
		complete = tx.Bucket(headerBucket).Get(completeKey) != nil
		return nil
	})
	return complete
}

// SetComplete records that the whole bucket was indexed. It does nothing if the file
// has been set aside since generation, which is what Generation returned when the indexing began.
func (s *Store) SetComplete(generation int64) error {
	return s.update(func(tx *bolt.Tx) error {
		if generation != s.Generation() {
			return nil
		}
		return tx.Bucket(headerBucket).Put(completeKey, []byte{1})
	})
}

func deletePrefix(bucket *bolt.Bucket, prefix []byte) error {
	var keys [][]byte
	cursor := bucket.Cursor()
	for key, _ := cursor.Seek(prefix); key != nil && bytes.HasPrefix(key, prefix); key, _ = cursor.Next() {
		keys = append(keys, bytes.Clone(key))
	}
	for _, key := range keys {
		if err := bucket.Delete(key); err != nil {
			return err
		}
	}
	return nil
}
