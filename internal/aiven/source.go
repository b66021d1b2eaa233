// Package aiven reads, in place, the segments that Aiven's tiered-storage plugin wrote.
//
// A Source is the place that store.aiven.url names. Laid over Tiercel's own bucket, it makes those segments appear
// to package segment as foreign ones, so that the catalog, the cache and the repair tools treat both formats alike.
// Nothing is ever written there, and a segment is deleted only by its id. Everything is safe for concurrent use, and
// nothing is kept across a restart.
package aiven

import (
	"context"
	"fmt"
	"io"
	"os"
	"regexp"
	"strings"
	"sync"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/store"
)

// budgetShare is what memory.budget.bytes is divided by for one download's decoding.
const budgetShare = 4

// Source is the objects under Aiven's key.prefix.
type Source struct {
	// bucket is the prefix up to its last slash, which is dirURL. stem is the rest, and begins each topic's directory.
	bucket          store.Bucket
	dirURL, stem    string
	keys            privateKeys
	maxScratchBytes int64

	topics     topicDirs
	partitions partitionListings
}

// Open returns the source that the settings name, or nil if they name none. It takes the endpoint, ReadOnly and
// Observe from options, and sends no request.
func Open(ctx context.Context, c config.Config, options storeclient.Options) (*Source, error) {
	if c.Store.AivenURL == "" {
		return nil, nil
	}
	keys, err := loadKeys(c.Store.AivenKeys)
	if err != nil {
		return nil, err
	}
	cut := strings.LastIndexByte(c.Store.AivenURL, '/') + 1
	s := &Source{
		dirURL: c.Store.AivenURL[:cut], stem: c.Store.AivenURL[cut:], keys: keys,
		maxScratchBytes: c.MemoryBudgetBytes / budgetShare,
	}
	options.URL, options.Endpoint = s.dirURL, c.Store.Endpoint
	options.SSE, options.KMSKeyID, options.StorageClass = "", "", ""
	if dir, ok := strings.CutPrefix(s.dirURL, "file://"); ok {
		// The driver would create a missing directory.
		options.Endpoint = ""
		_, err = os.Stat(dir)
	}
	if err == nil {
		s.bucket, err = storeclient.Open(ctx, options)
	}
	if err != nil {
		return nil, fmt.Errorf("store.aiven.url: %w", err)
	}
	return s, nil
}

// Close drops the source's connections. s may be nil.
func (s *Source) Close() error {
	if s == nil {
		return nil
	}
	return s.bucket.(io.Closer).Close()
}

var (
	icebergTable    = regexp.MustCompile(`^(.*/|)(data/.*\.parquet|metadata/[^/]+)$`)
	icebergManifest = regexp.MustCompile(`(^|/)metadata/[\w-]{22}\.puffin$`)
)

// Check lists the source, and reports whether it is empty, as it is once retention has removed the last segment.
// It fails if the source cannot be listed, or is empty because the URL is plainly wrong. s may be nil.
func (s *Source) Check(ctx context.Context) (empty bool, _ error) {
	if s == nil {
		return false, nil
	}
	topics, err := s.listTopics(ctx)
	if err == nil && len(topics) == 0 {
		err = s.explainEmpty(ctx)
	}
	if err != nil {
		return false, fmt.Errorf("store.aiven.url: %w", err)
	}
	return len(topics) == 0, nil
}

func (s *Source) explainEmpty(ctx context.Context) error {
	below := ""
	if s.stem != "" {
		below = s.stem + "/"
	}
	listing, err := s.bucket.List(ctx, store.ListRequest{Prefix: below})
	if err != nil {
		return err
	}
	for _, object := range listing.Objects {
		if parts := strings.Split(object.Key, "/"); len(parts) > 3 && objectName.MatchString(parts[len(parts)-1]) {
			return errkind.Precondition.Errorf("Aiven's segments are under %q, and not under %q: give its key.prefix exactly",
				s.dirURL+strings.Join(parts[:len(parts)-3], "/")+"/", s.dirURL+s.stem)
		}
	}
	for _, object := range listing.Objects {
		if table := icebergTable.FindStringSubmatch(object.Key); table != nil {
			return s.listAll(ctx, store.ListRequest{Prefix: table[1] + "metadata/"}, func(page store.Listing) error {
				for _, object := range page.Objects {
					if icebergManifest.MatchString(object.Key) {
						return icebergError(fmt.Sprintf("%q", s.dirURL+object.Key))
					}
				}
				return nil
			})
		}
	}
	return nil
}

// objects has the suffix of each of a segment's objects, and its name in Tiercel's format. They are in the order of
// those names.
var objects = [...]struct{ suffix, name string }{
	{".indexes", segment.IndexesName}, {".rsm-manifest", segment.ManifestName}, {".log", segment.DataName},
}

// location names a segment's objects.
type location struct {
	source      *Source
	id          ids.SegmentID
	startOffset int64
}

func (l location) key(name string) string {
	key := fmt.Sprintf("%s%020d-%s", l.source.partitionDir(l.id.Partition), l.startOffset, l.id.ID)
	for _, object := range objects {
		if object.name == name {
			key += object.suffix
		}
	}
	return key
}

func (l location) url(name string) string { return l.source.dirURL + l.key(name) }

func (s *Source) topicDir(p ids.Partition) string {
	return s.stem + p.Topic + "-" + p.TopicID.String() + "/"
}

func (s *Source) partitionDir(p ids.Partition) string {
	return fmt.Sprintf("%s%d/", s.topicDir(p), p.Number)
}

func (l location) readManifest(ctx context.Context) (*segment.Manifest, error) {
	body, err := l.source.bucket.Get(ctx, store.GetRequest{Key: l.key(segment.ManifestName)})
	if err != nil {
		return nil, err
	}
	defer body.Close()
	text, err := io.ReadAll(io.LimitReader(body, maxManifestBytes+1))
	if err != nil {
		return nil, err
	}
	s := &stored{location: l}
	s.unlock = sync.OnceValues(s.unwrap)
	m, err := parseManifest(text, s)
	if err != nil {
		return nil, err
	}
	if err := l.checkCovers(ctx, m); err != nil {
		return nil, err
	}
	return m, nil
}

// checkCovers refuses a manifest that describes only a part of an object. No checksum protects a manifest, and no read
// would miss the rest: records, or the transaction index. An object that is too short fails the read that needs it.
func (l location) checkCovers(ctx context.Context, m *segment.Manifest) error {
	e, ok, err := l.source.findEntry(ctx, l.id, entry.published)
	described := map[string]int64{segment.DataName: m.DataBytes, segment.IndexesName: m.IndexesBytes}
	for i, object := range objects {
		if size, known := described[object.name]; ok && known && e.sizes[i] > size {
			return errkind.DataLoss.Errorf("%s has %d bytes, and its manifest says %d", l.url(object.name), e.sizes[i], size)
		}
	}
	return err
}

// remove deletes the manifest first, so that an interrupted delete leaves no segment with missing data.
func (l location) remove(ctx context.Context) error {
	for _, name := range []string{segment.ManifestName, segment.DataName, segment.IndexesName} {
		if err := l.source.bucket.Delete(ctx, store.DeleteRequest{Key: l.key(name)}); err != nil {
			return err
		}
	}
	return l.source.forget(ctx, l.id)
}
