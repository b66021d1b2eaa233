package segment

import (
	"context"
	"crypto/aes"
	"crypto/cipher"
	"encoding/hex"
	"errors"

	"github.com/tiercel/tiercel/store"
)

// resume finds the multipart upload of an earlier attempt, and the parts that the store has of it.
func (w *objectWriter) resume(ctx context.Context) error {
	if !w.progress.resumed || w.exists {
		return nil
	}
	known, err := w.progress.get(w.name, &w.multipart.ID)
	if err != nil || !known {
		return err
	}
	w.multipart.Key = w.key
	parts, err := w.Bucket.ListParts(ctx, store.ListPartsRequest{Upload: w.multipart})
	if errors.Is(err, store.ErrNoUpload) {
		w.multipart = store.Upload{}
		return nil
	}
	w.listed = make(map[int]store.Part, len(parts))
	for _, part := range parts {
		w.listed[part.Number] = part
	}
	return err
}

// storedPart returns the journal's record of a part if the store still has that part, and otherwise nil.
func (w *objectWriter) storedPart(number int) (*partRecord, error) {
	listed, isListed := w.listed[number]
	if !w.progress.resumed || !isListed && !w.exists {
		return nil, nil
	}
	var old partRecord
	known, err := w.progress.get(partName(w.name, number), &old)
	if err != nil || !known || len(old.Blocks) == 0 {
		return nil, err
	}
	agrees := listed.ETag == old.ETag && listed.Size == old.Size && (listed.CRC32C == 0 || listed.CRC32C == old.CRC32C)
	// A journal of version 1 can have oversized parts, which are sent again at the exact size.
	if w.exists || agrees && old.Size <= w.partBytes {
		return &old, nil
	}
	return nil, nil
}

// The sizes of what AES-GCM puts before and after a block's ciphertext.
const nonceBytes, tagBytes = 12, 16

func sealOf(stored []byte) string {
	return hex.EncodeToString(stored[:nonceBytes]) + hex.EncodeToString(stored[len(stored)-tagBytes:])
}

// encodeAgain returns the very bytes that an earlier attempt made of a chunk, or nil if they now come out differently.
// It is needed when the store has only one of the two parts between which the block is split.
//
// This reuses a nonce, which is safe only for the same plaintext. An equal tag proves that the plaintext is the same,
// and any other result never leaves memory.
func (w *objectWriter) encodeAgain(chunk []byte, crc uint32, old blockRecord) []byte {
	c := w.codec
	if c.cipher != nil {
		seal, _ := hex.DecodeString(old.Seal)
		blockCipher, err := aes.NewCipher(c.key)
		if err != nil || len(seal) != nonceBytes+tagBytes {
			return nil
		}
		gcm, err := cipher.NewGCM(blockCipher)
		if err != nil {
			return nil // Go's FIPS-only mode allows no chosen nonce.
		}
		c.cipher = fixedNonce{gcm, seal[:nonceBytes]}
	}
	stored, block := w.encode(c, old.Position, chunk, crc)
	if block != old.Block || c.cipher != nil && sealOf(stored) != old.Seal {
		return nil
	}
	return stored
}

// fixedNonce seals in the same layout as the keyring's cipher, which draws a nonce and puts it first.
type fixedNonce struct {
	cipher.AEAD
	nonce []byte
}

func (f fixedNonce) Seal(dst, _, plaintext, additionalData []byte) []byte {
	return f.AEAD.Seal(append(dst, f.nonce...), f.nonce, plaintext, additionalData)
}
