package integration

import (
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// The table of packages is the one statement of the import order. `make lint` runs this test.
func TestImportsFollowTheLayersOfTheArchitecturePage(t *testing.T) {
	page, err := os.ReadFile("../docs/architecture.md")
	require.NoError(t, err)
	layers, quoted := map[string]int{}, regexp.MustCompile("`([^`]+)`")
	for _, row := range regexp.MustCompile(`(?m)^\| (\d+) \| (`+"`.*)").FindAllStringSubmatch(string(page), -1) {
		names, job, _ := strings.Cut(row[2], " | ")
		layer, _ := strconv.Atoi(row[1])
		for _, name := range quoted.FindAllStringSubmatch(names, -1) {
			layers[name[1]] = layer
		}
		// A package's own internal parts are named in its description, and share its layer.
		for _, name := range quoted.FindAllStringSubmatch(job, -1) {
			if strings.Contains(name[1], "/internal/") {
				layers[name[1]] = layer
			}
		}
	}
	const module = "github.com/tiercel/tiercel/"
	listed, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Imports " "}}`, "../...").Output()
	require.NoError(t, err)
	for line := range strings.Lines(string(listed)) {
		paths := strings.Fields(line)
		from := strings.TrimPrefix(paths[0], module)
		if strings.HasPrefix(from, "integration") || strings.HasPrefix(from, "internal/testenv") {
			continue
		}
		assert.Contains(t, layers, from, "docs/architecture.md does not name this package")
		for _, path := range paths[1:] {
			to, ours := strings.CutPrefix(path, module)
			ownPart := strings.Contains(to, "/internal/") && layers[to] == layers[from]
			if ours && !ownPart {
				assert.Greater(t, layers[to], layers[from], "%s imports %s", from, to)
			}
		}
	}
}
