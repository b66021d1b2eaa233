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

// journalVersion is the version of the records below. Version 1 ended each part at the end of a block, and version 2
// cuts parts at exact sizes. A release drops a journal that is newer than it knows, and starts the upload again.
const journalVersion = 2

// plan holds the choices of the first attempt, which a resumed upload must repeat.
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
	Source uint32 `json:"source"`
	// Blocks are all that have bytes in the part. A block that is split between two parts is in both records.
	Blocks []blockRecord `json:"blocks"`
}

type blockRecord struct {
	Block
	// Seal is the nonce and the tag of an encrypted block that is split between two parts, in hexadecimal.
	Seal string `json:"seal,omitempty"`
}

func (p *partRecord) part() store.Part {
	return store.Part{Number: p.Number, Size: p.Size, ETag: p.ETag, CRC32C: p.CRC32C}
}

func partName(object string, number int) string { return object + "/" + strconv.Itoa(number) }

// refusalsName holds how often the store has refused to complete an upload of this copy.
const refusalsName = "refusals"

// progress writes the plan just before its first other record, so that a small unencrypted segment needs no write.
type progress struct {
	journal Journal
	plan    plan
	resumed bool

	mu          sync.Mutex
	planWritten bool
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
	if !p.planWritten {
		// A resumed plan is written again too, because an older release would misread the records that follow.
		p.plan.Version = journalVersion
		if err := p.write(planName, p.plan); err != nil {
			return err
		}
		p.planWritten = true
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
