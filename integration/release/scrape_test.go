package release_test

import (
	"io"
	"net/http"
	"regexp"
	"strconv"
	"strings"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func (s *sidecar) get(t require.TestingT, path string) (status int, body string) {
	reply, err := http.Get("http://" + s.httpAddress + path)
	require.NoError(t, err)
	defer reply.Body.Close()
	text, err := io.ReadAll(reply.Body)
	require.NoError(t, err)
	return reply.StatusCode, string(text)
}

func (s *sidecar) statusOf(t require.TestingT, path string) int {
	status, _ := s.get(t, path)
	return status
}

// scrape is one answer of /metrics.
type scrape struct {
	text string
	// values has each series' value, by its name as it is printed: name{label="value"}.
	values map[string]float64
}

func (s *sidecar) scrape(t require.TestingT) scrape {
	status, text := s.get(t, "/metrics")
	require.Equal(t, http.StatusOK, status, text)
	values := map[string]float64{}
	for line := range strings.Lines(text) {
		if cut := strings.LastIndexByte(line, ' '); line[0] != '#' {
			value, err := strconv.ParseFloat(strings.TrimSpace(line[cut:]), 64)
			require.NoError(t, err, line)
			values[line[:cut]] = value
		}
	}
	return scrape{text, values}
}

// awaitMetrics waits until each series has its value, since a metric may be counted after its call is answered.
// The names in want leave out the prefix "tiercel_".
func (s *sidecar) awaitMetrics(want map[string]int) scrape {
	s.t.Helper()
	await(s.t, func(c *assert.CollectT) {
		now := s.scrape(c)
		for series, value := range want {
			got, found := now.values["tiercel_"+series]
			assert.True(c, found && got == float64(value), "%s is %v (present: %v), want %d", series, got, found, value)
		}
	})
	return s.scrape(s.t)
}

// labels returns the label names of each metric.
func (s scrape) labels() map[string]map[string]bool {
	labels := map[string]map[string]bool{}
	for series := range s.values {
		name, _, _ := strings.Cut(series, "{")
		labels[name] = map[string]bool{}
		for _, label := range captures(`[{,](\w+)="`, series) {
			labels[name][label] = true
		}
	}
	return labels
}

// names returns each of Tiercel's metrics with its type, and with each of its labels.
func (s scrape) names() []string {
	names := captures(`(?m)^# TYPE (tiercel_\w+ \w+)`, s.text)
	for name, labels := range s.labels() {
		for label := range labels {
			if strings.HasPrefix(name, "tiercel_") {
				names = append(names, name+"{"+label+"}")
			}
		}
	}
	return names
}

// captures returns the first group of every match.
func captures(pattern, text string) (found []string) {
	for _, match := range regexp.MustCompile(pattern).FindAllStringSubmatch(text, -1) {
		found = append(found, match[1])
	}
	return found
}
