package aiven

import (
	"bytes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/rsa"
	"crypto/sha256"
	"crypto/sha3"
	"crypto/x509"
	"encoding/base64"
	"encoding/pem"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/segment"
)

const (
	// sealBytes is the nonce and the tag around each encrypted chunk.
	sealBytes       = 12 + 16
	maxKeyFileBytes = 1 << 20
)

// privateKeys are the plugin's RSA keys, by id.
type privateKeys map[string]*rsa.PrivateKey

// loadKeys reads the entries of store.aiven.keys.
func loadKeys(entries []string) (privateKeys, error) {
	keys := privateKeys{}
	for _, entry := range entries {
		id, path, _ := strings.Cut(entry, "=")
		if keys[id] != nil {
			return nil, fmt.Errorf("store.aiven.keys: the id %q is given twice", id)
		}
		key, err := readKey(path)
		if err != nil {
			return nil, fmt.Errorf("store.aiven.keys: key %q in %q: %w", id, path, err)
		}
		keys[id] = key
	}
	return keys, nil
}

func readKey(path string) (*rsa.PrivateKey, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	text, err := io.ReadAll(io.LimitReader(file, maxKeyFileBytes))
	if err != nil {
		return nil, err
	}
	// This passes over a byte-order mark, which would hide the first block.
	text = text[max(bytes.Index(text, []byte("-----BEGIN")), 0):]
	for block, rest := pem.Decode(text); block != nil; block, rest = pem.Decode(rest) {
		switch block.Type {
		case "RSA PRIVATE KEY":
			return x509.ParsePKCS1PrivateKey(block.Bytes)
		case "PRIVATE KEY":
			key, err := x509.ParsePKCS8PrivateKey(block.Bytes)
			if rsaKey, ok := key.(*rsa.PrivateKey); ok || err != nil {
				return rsaKey, err
			}
		}
	}
	return nil, errors.New("want an RSA private key in PEM with no passphrase, as in the plugin's private.key.file")
}

// encryption is the manifest's field of that name.
type encryption struct {
	// DataKey is the id of an RSA key, a colon, and the segment's key under that key.
	DataKey string `json:"dataKey"`
	AAD     []byte `json:"aad"`
}

// unlocked is what a segment's own key gives.
type unlocked struct {
	cipher   cipher.AEAD
	cacheKey []byte
}

// unwrap decrypts the segment's key. That takes a millisecond, so it is done only for a segment that is read.
func (s *stored) unwrap() (u unlocked, err error) {
	dataKey := []byte(s.id.Dir())
	if s.encryption != nil {
		dataKey, err = s.encryption.decryptKey(s.source.keys, s.url(segment.ManifestName))
		if err != nil {
			return u, err
		}
		u.cipher, err = keyring.NewCipher(dataKey)
		if err != nil {
			return u, errkind.DataLoss.Errorf("%s is damaged: dataKey: %w", s.url(segment.ManifestName), err)
		}
	}
	u.cacheKey, err = hkdf.Key(sha256.New, dataKey, nil, "tiercel disk cache", 32)
	return u, err
}

func (e *encryption) decryptKey(keys privateKeys, manifestURL string) ([]byte, error) {
	cut := strings.LastIndexByte(e.DataKey, ':')
	wrapped, err := base64.StdEncoding.DecodeString(e.DataKey[cut+1:])
	if cut < 0 || err != nil {
		return nil, errkind.DataLoss.Errorf("%s is damaged: dataKey is not a key id, a colon and base64", manifestURL)
	}
	id := e.DataKey[:cut]
	if keys[id] == nil {
		return nil, errkind.Precondition.Errorf("%s is encrypted under the key %.100q, which store.aiven.keys lacks",
			manifestURL, id)
	}
	dataKey, err := rsa.DecryptOAEP(sha3.New512(), nil, keys[id], wrapped, nil)
	if err != nil {
		return nil, errkind.Precondition.Errorf("the key %q in store.aiven.keys does not decrypt %s: "+
			"it is another key than the plugin had under that id, or the manifest is damaged", id, manifestURL)
	}
	return dataKey, nil
}
