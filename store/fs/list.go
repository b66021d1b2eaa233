package fs

import (
	"context"
	"os"
	"path"
	"slices"
	"strings"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
)

// List implements [store.Bucket]. A page reads only the directories that lead
// to its keys.
func (b *Bucket) List(ctx context.Context, req store.ListRequest) (store.Listing, error) {
	l := lister{ctx: ctx, req: req}
	err := b.do(ctx, "list", req.Prefix, rules.Prefix(req.Prefix), func(root *os.Root) error {
		l.root = root
		return l.walk(req.Prefix)
	})
	if err != nil {
		return store.Listing{}, err
	}
	return l.page, nil
}

// lister fills one page. Its token is the last key or prefix of the page before.
type lister struct {
	ctx  context.Context
	root *os.Root
	req  store.ListRequest
	page store.Listing
	last string
}

func (l *lister) walk(prefix string) error {
	keys, err := l.children(prefix)
	if err != nil {
		return err
	}
	for _, key := range keys {
		switch {
		case l.page.Next != "":
			return nil
		case strings.HasSuffix(key, "/") && !l.req.Shallow:
			if key > l.req.Token || strings.HasPrefix(l.req.Token, key) {
				err = l.walk(key)
			}
		case key <= l.req.Token:
		case strings.HasSuffix(key, "/"):
			err = l.addPrefix(key)
		default:
			err = l.addObject(key)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (l *lister) addObject(key string) error {
	info, err := l.root.Stat(key)
	if absent(err) {
		return nil
	}
	if err == nil && info.Mode().IsRegular() && l.makeRoom(key) {
		l.page.Objects = append(l.page.Objects, store.Object{Key: key, Size: info.Size(), Modified: info.ModTime()})
	}
	return err
}

func (l *lister) addPrefix(prefix string) error {
	found, err := l.holdsObject(prefix)
	if found && l.makeRoom(prefix) {
		l.page.Prefixes = append(l.page.Prefixes, prefix)
	}
	return err
}

// makeRoom ends the page if key does not fit in it.
func (l *lister) makeRoom(key string) bool {
	if len(l.page.Objects)+len(l.page.Prefixes) == rules.PageLimit(l.req) {
		l.page.Next = l.last
		return false
	}
	l.last = key
	return true
}

// holdsObject reports whether any object is under prefix. A crash can leave directories that hold none.
func (l *lister) holdsObject(prefix string) (bool, error) {
	keys, err := l.children(prefix)
	for _, key := range keys {
		if !strings.HasSuffix(key, "/") {
			return true, nil
		}
		if found, err := l.holdsObject(key); found || err != nil {
			return found, err
		}
	}
	return false, err
}

// children returns the keys directly under prefix. Directories end in a slash,
// which also sorts them as S3 would.
func (l *lister) children(prefix string) ([]string, error) {
	if err := l.ctx.Err(); err != nil {
		return nil, err
	}
	entries, err := readDir(l.root, path.Clean(prefix))
	if err != nil {
		return nil, err
	}
	keys := make([]string, 0, len(entries))
	for _, entry := range entries {
		key := prefix + entry.Name()
		// A volume's lost+found is readable only by root.
		if key == stagingDir || key == "lost+found" {
			continue
		}
		isDir := entry.IsDir()
		if entry.Type()&os.ModeSymlink != 0 {
			// Skipping a link that leads outside would report its objects as absent.
			info, err := l.root.Stat(key)
			if err != nil {
				return nil, err
			}
			isDir = info.IsDir()
		}
		if isDir {
			key += "/"
		}
		keys = append(keys, key)
	}
	slices.Sort(keys)
	return keys, nil
}
