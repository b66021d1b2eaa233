package config

import (
	"flag"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var update = flag.Bool("update", false, "rewrite the tables in docs/settings.md")

func TestSettingsPageIsCurrent(t *testing.T) {
	const (
		path   = "../../docs/settings.md"
		marker = "<!-- The rest is generated from internal/config/table.go: go test ./internal/config -update -->\n"
	)
	page, err := os.ReadFile(path)
	require.NoError(t, err)
	intro, _, found := strings.Cut(string(page), marker)
	require.True(t, found, "the page has lost its marker")
	want := intro + marker + reference()
	if *update {
		require.NoError(t, os.WriteFile(path, []byte(want), 0o644))
		return
	}
	require.Equal(t, want, string(page), "run: go test ./internal/config -update")
}

// reference returns the table of settings in Markdown, a section per heading.
func reference() string {
	var page strings.Builder
	for _, section := range table {
		fmt.Fprintf(&page, "\n## %s\n\n| key | default | accepts | meaning |\n|---|---|---|---|\n", section.title)
		for _, s := range section.settings {
			keys := "`" + s.key + "`"
			if s.alterable() {
				keys += " (live)"
			}
			for _, other := range s.also {
				keys += "<br>or `" + other.key + "`"
			}
			if s.topicKey != "" {
				keys += "<br>per topic `" + s.topicKey + "`"
			}
			fmt.Fprintf(&page, "| %s | %s | %s | %s |\n", keys, describeDefault(s), strings.ReplaceAll(s.field.want, "*", "`*`"), s.doc)
		}
	}
	return page.String()
}

func describeDefault(s *setting) string {
	switch n, err := parseInteger(s.def); {
	case s.def == "":
		return "not set"
	case s.def == never:
		return "2^63-1"
	case s.def == oneWeek:
		return s.def + " (7 days)"
	case err == nil:
		return formatSize(n)
	}
	return "`" + s.def + "`"
}
