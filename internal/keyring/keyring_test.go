package keyring

import (
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestRotationLosesNoKey(t *testing.T) {
	path := filepath.Join(t.TempDir(), "keyring")
	require.NoError(t, Init(path))
	keys, err := Open(path)
	require.NoError(t, err)
	old, err := keys.NewKey("segment")
	require.NoError(t, err)
	require.ErrorContains(t, Init(path), "exists")

	var rotations sync.WaitGroup
	for range 8 {
		rotations.Go(func() { assert.NoError(t, Rotate(path)) })
	}
	rotations.Wait()
	f, err := read(path)
	require.NoError(t, err)
	assert.Len(t, f.Keys, 9)
	newer, err := keys.NewKey("segment")
	require.NoError(t, err)
	assert.NotEqual(t, old.KeyID, newer.KeyID)
	key, err := keys.Unwrap(old, "segment")
	require.NoError(t, err)
	assert.Len(t, key, keyBytes)
	info, err := os.Stat(path)
	require.NoError(t, err)
	assert.EqualValues(t, 0o600, info.Mode().Perm())
}

func FuzzKeyring(f *testing.F) {
	key := strings.Repeat("s", 43) + "="
	f.Add([]byte("\ufeff{\"version\":1,\r\n\"active\":\"a\",\"keys\":[{\"id\":\"a\",\"key\":\"" + key + "\"}]}"))
	f.Add([]byte(`{"version":1,"active":"a","keys":[{"id":"a","created":"` + key + `"}]}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		if f, err := parse(text); err != nil {
			require.NotContains(t, err.Error(), "ssss")
		} else {
			require.Len(t, f.key(f.Active), keyBytes)
		}
	})
}
