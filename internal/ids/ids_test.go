package ids

import (
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestBothFormsOfAnIDAreOne(t *testing.T) {
	for _, text := range []string{"-_8AAAAAAAAAAAAAAAAAAQ", "fbff0000-0000-0000-0000-000000000001", "FBFF0000-0000-0000-0000-000000000001"} {
		id, err := ParseID(text)
		require.NoError(t, err)
		assert.Equal(t, ID{0: 0xfb, 1: 0xff, 15: 1}, id)
	}
	for _, text := range []string{"", "AAAAAAAAAAAAAAAAAAAAAA", "+/8AAAAAAAAAAAAAAAAAAQ", "AAAAAAAAAAAAAAAAAAAB\n\n", "../../../../../../../x"} {
		_, err := ParseID(text)
		assert.Error(t, err, "%q", text)
	}
}
