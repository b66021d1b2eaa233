package remote

import "github.com/tiercel/tiercel/internal/segment"

// Uploader returns the bucket, and the compression and encryption of what is written to it.
func (t *Tier) Uploader() segment.Uploader { return t.options.Uploader }
