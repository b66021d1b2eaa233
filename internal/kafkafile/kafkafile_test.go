package kafkafile

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/text/encoding/unicode"
)

func savedForms(t *testing.T, clean string) []string {
	wide, err := unicode.UTF16(unicode.LittleEndian, unicode.UseBOM).NewEncoder().String(clean)
	require.NoError(t, err)
	return []string{
		clean, "\ufeff" + clean, wide, clean + "\n\n",
		strings.ReplaceAll(clean, "\n", "\r\n"), strings.ReplaceAll(clean, "\n", " \n"), strings.ReplaceAll(clean, " ", "\t"),
	}
}

func TestTextFilesReadTheSameHoweverTheyWereSaved(t *testing.T) {
	for _, text := range savedForms(t, "0\n2\n1 0\n4 530\n") {
		epochs, err := ParseEpochs([]byte(text))
		require.NoError(t, err, "%q", text)
		assert.Equal(t, []EpochStart{{1, 0}, {4, 530}}, epochs, "%q", text)
	}
	for _, text := range savedForms(t, "version: 0\ntopic_id: -_8AAAAAAAAAAAAAAAAAAQ") {
		id, err := ParseTopicID([]byte(text))
		require.NoError(t, err, "%q", text)
		assert.Equal(t, "-_8AAAAAAAAAAAAAAAAAAQ", id, "%q", text)
	}
}

func TestADamagedEpochFileIsRefused(t *testing.T) {
	for _, text := range []string{"1\n0\n", "0\n2\n1 0\n", "0\n2\n4 0\n4 5\n", "0\n2\n1 5\n2 0\n", "0\n1\n-1 0\n", "0\n1\n1\n"} {
		_, err := ParseEpochs([]byte(text))
		assert.Error(t, err, "%q", text)
	}
}

func TestASideDirectoryKeepsItsPartitionWithinTheNameLimit(t *testing.T) {
	name := SideDirName(strings.Repeat("t", 249), 12, [16]byte{1}, StrayDir)
	assert.Len(t, name, MaxNameBytes)
	_, partition, kind, ok := ParseDirName(name)
	assert.Equal(t, []any{int32(12), StrayDir, true}, []any{partition, kind, ok})
}

func FuzzEpochs(f *testing.F) {
	f.Add([]byte("0\n2\n1 0\n4 530\n"))
	f.Add([]byte("\ufeff0\r\n1\r\n1 0"))
	f.Fuzz(func(t *testing.T, text []byte) {
		if epochs, err := ParseEpochs(text); err == nil {
			again, err := ParseEpochs(FormatEpochs(epochs))
			require.NoError(t, err)
			require.Equal(t, epochs, again)
		}
	})
}
