package envelope

import (
	"bytes"
	"encoding/json"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
)

var notes = Format{Name: "note", Version: 1, MaxBytes: 100}

func TestTheStoredFormIsFixed(t *testing.T) {
	text, err := notes.Encode(123456789)
	require.NoError(t, err)
	// 0xe3069283 is the published check value of CRC-32C.
	require.Equal(t, `{"version":1,"crc32c":3808858755,"content":123456789}`+"\n", string(text))
}

func TestReformattingIsHarmlessAndAFlippedBitIsNeverMisread(t *testing.T) {
	want := map[string]int{"offset": 42}
	text, err := notes.Encode(want)
	require.NoError(t, err)
	var indented bytes.Buffer
	require.NoError(t, json.Indent(&indented, text, "", " "))
	var got map[string]int
	require.NoError(t, notes.Decode("here", indented.Bytes(), &got))
	require.Equal(t, want, got)

	for bit := range 8 * len(text) {
		damaged, got := bytes.Clone(text), map[string]int{}
		damaged[bit/8] ^= 1 << (bit % 8)
		if notes.Decode("here", damaged, &got) == nil {
			require.Equal(t, want, got, "%q", damaged)
		}
	}
}

func TestRefusalsHaveTheirKind(t *testing.T) {
	for text, want := range map[string]errkind.Kind{
		`{"version":2,"crc32c":"new"}`:                                                     errkind.Precondition,
		`{"version":1,"crc32c":1,"content":123456789}`:                                     errkind.DataLoss,
		`{"crc32c":3808858755,"content":123456789}`:                                        errkind.DataLoss,
		`{"version":1,"crc32c":3808858755,"content":12`:                                    errkind.DataLoss,
		`{"version":1,"crc32c":3808858755,"content":123456789}` + strings.Repeat(" ", 100): errkind.DataLoss,
	} {
		require.Equal(t, want, errkind.KindOf(notes.Decode("here", []byte(text), new(int))), text)
	}
	_, err := notes.Encode(strings.Repeat("x", 100))
	require.Equal(t, errkind.Exhausted, errkind.KindOf(err))
}

func TestPutNeverReplacesAnObject(t *testing.T) {
	bucket, err := fs.Open(t.TempDir())
	require.NoError(t, err)
	var got string
	require.ErrorIs(t, notes.Get(t.Context(), bucket, "key", &got), store.ErrNotFound)
	require.NoError(t, notes.Put(t.Context(), bucket, "key", "first"))
	require.ErrorIs(t, notes.Put(t.Context(), bucket, "key", "second"), store.ErrExists)
	require.NoError(t, notes.Get(t.Context(), bucket, "key", &got))
	require.Equal(t, "first", got)
}
