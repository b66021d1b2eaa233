package tier_test

import (
	"os"
	"regexp"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestTheManualsCodeIsThatOfTheExamples(t *testing.T) {
	page, examples := must(os.ReadFile("../docs/localog.md")), must(os.ReadFile("example_test.go"))
	blocks := regexp.MustCompile("(?s)```go\n(.*?)```").FindAllSubmatch(page, -1)
	require.NotEmpty(t, blocks)
	for _, block := range blocks {
		require.Contains(t, string(examples), string(block[1]))
	}
}
