package segment

import (
	"encoding/json"
	"strconv"
	"sync"

	"github.com/tiercel/tiercel/store"
)

// Journal durably keeps one upload's progress. It is safe for concurrent use.
type Journal interface {
	// Get returns nil for a name that was never put.
	Get(name string) ([]byte, error)
	Put(name string, value []byte) error
	Clear() error
}

// journalVersion changes with the records below. A journal of another version
// is dropped, which costs only the resume.
const journalVersion = 1

// plan is what a resumed upload must do as the first attempt did.
type plan struct {
	Version   int    `json:"version"`
	Size      int64  `json:"size"`
	PartBytes int64  `json:"part_bytes"`
	Layout    Layout `json:"layout"`
}

// partRecord describes a part and the chunks that it was made from.
type partRecord struct {
	Number int    `json:"number"`
	ETag   string `json:"etag"`
	Size   int64  `json:"size"`
	CRC32C uint32 `json:"crc32c"`
	// Source is the checksum of the chunks' checksums.
	Source uint32  `json:"source"`
	Blocks []Block `json:"blocks"`
}

func (p *partRecord) part() store.Part {
	return store.Part{Number: p.Number, Size: p.Size, ETag: p.ETag, CRC32C: p.CRC32C}
}

func partName(object string, number int) string { return object + "/" + strconv.Itoa(number) }

// progress is a Journal that writes its plan only when it first has something
// to say, so that a small plain segment costs it nothing.
type progress struct {
	journal Journal
	plan    plan
	resumed bool

	mu      sync.Mutex
	planned bool
}

const planName = "plan"

func (p *progress) get(name string, into any) (bool, error) {
	value, err := p.journal.Get(name)
	if err != nil || value == nil {
		return false, err
	}
	return json.Unmarshal(value, into) == nil, nil
}

func (p *progress) put(name string, value any) error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !p.planned && !p.resumed {
		if err := p.write(planName, p.plan); err != nil {
			return err
		}
		p.planned = true
	}
	return p.write(name, value)
}

func (p *progress) write(name string, value any) error {
	text, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return p.journal.Put(name, text)
}
