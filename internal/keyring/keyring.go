// Package keyring keeps the master keys that wrap each segment's own key.
package keyring

import (
	"crypto/aes"
	"crypto/cipher"

	"github.com/tiercel/tiercel/internal/errkind"
)

// Keyring is a keyring file. It is read at each use, so a rotation needs no
// restart. A nil Keyring has no keys.
type Keyring struct {
	path string
}

// Wrapped is a segment's key, encrypted by a master key.
type Wrapped struct {
	KeyID string `json:"key_id"`
	Key   []byte `json:"wrapped_key"`
}

// Open checks the file at path. An empty path gives a nil Keyring.
func Open(path string) (*Keyring, error) {
	if path == "" {
		return nil, nil
	}
	if _, err := read(path); err != nil {
		return nil, err
	}
	return &Keyring{path}, nil
}

// NewKey generates a random key, and returns it wrapped by the active master key. Unwrap needs the same owner.
func (k *Keyring) NewKey(owner string) (*Wrapped, error) {
	f, err := read(k.path)
	if err != nil {
		return nil, errkind.Precondition.Errorf("%w", err)
	}
	master, err := NewCipher(f.key(f.Active))
	if err != nil {
		return nil, err
	}
	return &Wrapped{KeyID: f.Active, Key: master.Seal(nil, nil, newKey(), []byte(owner))}, nil
}

// Unwrap returns the key inside w.
func (k *Keyring) Unwrap(w *Wrapped, owner string) ([]byte, error) {
	if k == nil {
		return nil, errkind.Precondition.Errorf("%s is encrypted under key %.40q, and store.encryption.keyring is not set", owner, w.KeyID)
	}
	f, err := read(k.path)
	if err != nil {
		return nil, errkind.Precondition.Errorf("%w", err)
	}
	if f.key(w.KeyID) == nil {
		return nil, errkind.Precondition.Errorf("%s is encrypted under key %.40q, which keyring %q lacks", owner, w.KeyID, k.path)
	}
	master, err := NewCipher(f.key(w.KeyID))
	if err != nil {
		return nil, err
	}
	key, err := master.Open(nil, nil, w.Key, []byte(owner))
	if err != nil {
		return nil, errkind.Precondition.Errorf("key %.40q in keyring %q is not the one that encrypted %s", w.KeyID, k.path, owner)
	}
	return key, nil
}

// NewCipher returns AES-256-GCM that generates a random nonce for each message, and prepends it to the ciphertext.
func NewCipher(key []byte) (cipher.AEAD, error) {
	block, err := aes.NewCipher(key)
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}
