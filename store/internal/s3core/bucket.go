package s3core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/internal/rules"
)

type bucket struct {
	*Session
	client Client

	confirmsCRC                     atomic.Bool
	puts, creates, parts, completes checksumSupport
}

// Bucket returns a store.Bucket that sends its requests through client. It is also an io.Closer.
func (s *Session) Bucket(client Client) store.Bucket { return &bucket{Session: s, client: client} }

// Close drops idle connections.
func (b *bucket) Close() error {
	b.transport.CloseIdleConnections()
	return nil
}

// describe adds the operation and the key to an error. Methods defer it.
func (b *bucket) describe(err *error, operation, key string) {
	if *err != nil {
		*err = fmt.Errorf("%s %q: %w", operation, "s3://"+b.Config.Bucket+"/"+b.Config.Prefix+key, *err)
	}
}

func (b *bucket) Put(ctx context.Context, req store.PutRequest) (err error) {
	defer b.describe(&err, "put", req.Key)
	if err := rules.Put(req); err != nil {
		return err
	}
	class := cmp.Or(req.StorageClass, b.Config.StorageClass)
	_, unconfirmed, err := b.sendChecked(ctx, &b.puts, req.Body, req.CRC32C, func(ctx context.Context, body Payload) error {
		return b.client.Put(ctx, b.Config.Prefix+req.Key, class, body, req.IfAbsent)
	})
	if unconfirmed {
		return fmt.Errorf("%w: it has stopped confirming checksums", store.ErrUnavailable)
	}
	return err
}

func (b *bucket) Get(ctx context.Context, req store.GetRequest) (_ io.ReadCloser, err error) {
	defer b.describe(&err, "get", req.Key)
	if err := rules.Get(req); err != nil {
		return nil, err
	}
	x := &exchange{stream: true}
	r := &reader{ctx: ctx, bucket: b, key: req.Key, exchange: x}
	err = b.do(ctx, x, func(ctx context.Context) (err error) {
		r.body, err = b.client.Get(ctx, b.Config.Prefix+req.Key, rangeHeader(req))
		return err
	})
	if err != nil {
		return nil, err
	}
	if err := r.seek(req); err != nil {
		r.Close()
		return nil, err
	}
	return r, nil
}

func (b *bucket) List(ctx context.Context, req store.ListRequest) (_ store.Listing, err error) {
	defer b.describe(&err, "list", req.Prefix)
	if err := rules.Prefix(req.Prefix); err != nil {
		return store.Listing{}, err
	}
	prefix, delimiter := b.Config.Prefix+req.Prefix, ""
	if req.Shallow {
		delimiter = "/"
	}
	var whole store.Listing
	var truncated bool
	err = b.do(ctx, &exchange{document: "ListBucketResult"}, func(ctx context.Context) (err error) {
		whole, truncated, err = b.client.List(ctx, prefix, delimiter, req.Token, rules.PageLimit(req))
		return err
	})
	if err != nil {
		return store.Listing{}, err
	}
	var page store.Listing
	if truncated {
		if page.Next = whole.Next; page.Next == "" || page.Next == req.Token {
			return store.Listing{}, errEndless
		}
	}
	for _, object := range whole.Objects {
		// Consoles make empty objects that end in a slash, to show as folders.
		if strings.HasPrefix(object.Key, prefix) && !strings.HasSuffix(object.Key, "/") {
			object.Key = object.Key[len(b.Config.Prefix):]
			page.Objects = append(page.Objects, object)
		}
	}
	for _, deeper := range whole.Prefixes {
		if strings.HasPrefix(deeper, prefix) && deeper != prefix {
			page.Prefixes = append(page.Prefixes, deeper[len(b.Config.Prefix):])
		}
	}
	// SeaweedFS sorts each directory by itself, and so "a/b" before "a-b".
	slices.SortFunc(page.Objects, func(a, b store.Object) int { return strings.Compare(a.Key, b.Key) })
	slices.Sort(page.Prefixes)
	return page, nil
}

var errEndless = errors.New("the store cut its listing short, and gave no way to continue it")

func (b *bucket) Delete(ctx context.Context, req store.DeleteRequest) (err error) {
	defer b.describe(&err, "delete", req.Key)
	if err := rules.Key(req.Key); err != nil {
		return err
	}
	err = b.do(ctx, &exchange{}, func(ctx context.Context) error { return b.client.Delete(ctx, b.Config.Prefix+req.Key) })
	if errors.Is(err, store.ErrNotFound) {
		return nil
	}
	return err
}
