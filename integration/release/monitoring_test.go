package release_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/tiercel/tiercel/internal/testenv"
)

// checkedIn returns the text of a file of the repository.
func checkedIn(t *testing.T, path string) string {
	return string(readFile(t, testenv.ModuleDir(), path))
}

func alertRules(t *testing.T) (names, queries []string) {
	var file struct {
		Groups []struct {
			Rules []struct{ Alert, Expr string }
		}
	}
	require.NoError(t, yaml.Unmarshal([]byte(checkedIn(t, "deploy/prometheus/alerts.yml")), &file))
	for _, group := range file.Groups {
		for _, rule := range group.Rules {
			names, queries = append(names, rule.Alert), append(queries, rule.Expr)
		}
	}
	require.NotEmpty(t, names)
	return names, queries
}

func dashboardQueries(t *testing.T) (queries []string) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	require.NoError(t, json.Unmarshal([]byte(checkedIn(t, "deploy/grafana/tiercel.json")), &dashboard))
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			queries = append(queries, target.Expr)
		}
	}
	require.NotEmpty(t, queries)
	return queries
}

// checkManual requires that docs/monitoring.md lists exactly the served metrics, each with its labels.
func checkManual(t *testing.T, served scrape) {
	manual := checkedIn(t, "docs/monitoring.md")
	require.ElementsMatch(t, captures(`(?m)^# TYPE (tiercel_\w+)`, served.text),
		captures("(?m)^\\| `(tiercel_\\w+)", manual))
	for name, labels := range served.labels() {
		delete(labels, "le")
		name = regexp.MustCompile(`_(bucket|sum|count)$`).ReplaceAllString(name, "")
		for _, documented := range captures("(?m)^\\| `"+name+"(|\\{.*?\\})`", manual) {
			assert.Len(t, captures(`(\w+)`, documented), len(labels), "the labels of %s", name)
			for _, label := range captures(`(\w+)`, documented) {
				assert.Contains(t, labels, label, name)
			}
		}
	}
}

// checkQueries requires that the manual, the alerts and the dashboard use only served metrics and labels.
func checkQueries(t *testing.T, served scrape) {
	const metric = `\b((?:tiercel|process)_\w+)`
	labels := served.labels()
	for _, path := range []string{"docs/monitoring.md", "deploy/grafana/tiercel.json", "deploy/prometheus/alerts.yml"} {
		for _, name := range captures(metric, checkedIn(t, path)) {
			assert.True(t, labels[name] != nil || strings.HasSuffix(path, ".md") && labels[name+"_bucket"] != nil,
				"%s names %s", path, name)
		}
	}
	_, queries := alertRules(t)
	for _, query := range append(queries, dashboardQueries(t)...) {
		known := []string{"job", "instance"}
		for _, name := range captures(metric, query) {
			for label := range labels[name] {
				known = append(known, label)
			}
		}
		grouped := strings.Join(captures(`\b(?:by|without|on) \((.*?)\)`, query), ",")
		assert.Subset(t, known, append(captures(`[{,](\w+)[=!]`, query), captures(`(\w+)`, grouped)...), query)
	}
}

func TestEachAlertIsExplainedAndTested(t *testing.T) {
	names, _ := alertRules(t)
	require.ElementsMatch(t, names, captures("(?m)^\\| `(Tiercel\\w+)`", checkedIn(t, "docs/monitoring.md")))
	require.ElementsMatch(t, names, captures(`- alertname: (\w+)`, checkedIn(t, "deploy/prometheus/alerts_test.yml")))
}

func TestPromtool(t *testing.T) {
	t.Parallel()
	if _, err := exec.LookPath("promtool"); err != nil {
		testenv.Missing(t, "promtool on PATH: on Debian, scripts/promtool.sh .tools/env/bin")
	}
	dir := filepath.Join(testenv.ModuleDir(), "deploy", "prometheus")
	run(t, dir, "promtool", "check", "rules", "alerts.yml")
	run(t, dir, "promtool", "test", "rules", "alerts_test.yml")

	// Debian builds promtool without Kubernetes discovery, so it gets the scrape jobs without those two lines.
	jobs := strings.NewReplacer("    kubernetes_sd_configs:\n      - role: pod\n", "",
		"alerts.yml", filepath.Join(dir, "alerts.yml")).Replace(checkedIn(t, "deploy/prometheus/prometheus.yml"))
	jobsPath := filepath.Join(t.TempDir(), "prometheus.yml")
	require.NoError(t, os.WriteFile(jobsPath, []byte(jobs), 0o600))
	run(t, dir, "promtool", "check", "config", jobsPath)

	// promtool parses the dashboard's queries if they are written as recording rules.
	rules := "groups:\n- name: dashboard\n  rules:\n"
	variables := strings.NewReplacer("$__rate_interval", "1m", "$__range", "6h")
	for i, query := range dashboardQueries(t) {
		rules += fmt.Sprintf("  - {record: query%d, expr: %q}\n", i, variables.Replace(query))
	}
	path := filepath.Join(t.TempDir(), "dashboard.yml")
	require.NoError(t, os.WriteFile(path, []byte(rules), 0o600))
	run(t, dir, "promtool", "check", "rules", path)
}

func TestScrapeJobsMatchTheAlertsAndTheDeployments(t *testing.T) {
	const path = "deploy/prometheus/prometheus.yml"
	jobs, selectors := captures(`job_name: (\S+)`, checkedIn(t, path)), 0
	_, queries := alertRules(t)
	for _, selector := range captures(`job=~?"(.*?)"`, strings.Join(queries, "\n")) {
		for _, job := range jobs {
			require.Regexp(t, "^(?:"+selector+")$", job)
			selectors++
		}
	}
	require.Positive(t, selectors)

	unit := loadSettings(t, checkedIn(t, "deploy/systemd/tiercel.properties"))
	require.Contains(t, checkedIn(t, path), fmt.Sprintf("targets: [%q]", unit.MetricsListen))
	keptPort := captures(`port_name\]\s+regex: (\S+)\s+action: keep`, checkedIn(t, path))
	require.Len(t, keptPort, 1)
	for _, name := range []string{"kafka.yaml", "shared.yaml"} {
		m := readManifest(t, name)
		scraped := port{keptPort[0], strings.TrimPrefix(m.settings(t).MetricsListen, ":")}
		require.Contains(t, m.tiercel().Ports, scraped, name)
	}
}
