package release_test

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/testenv"
)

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

func checkManual(t *testing.T, served scrape) {
	manual := checkedIn(t, "docs/monitoring.md")
	require.ElementsMatch(t, captures(`(?m)^# TYPE (tiercel_\w+)`, served.text), captures("(?m)^\\| `(tiercel_\\w+)", manual))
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

func checkQueries(t *testing.T, served scrape) {
	const metric = `\b((?:tiercel|process)_\w+)`
	labels := served.labels()
	for _, path := range []string{"docs/monitoring.md", "deploy/grafana/tiercel.json", "deploy/prometheus/alerts.yml"} {
		for _, name := range captures(metric, checkedIn(t, path)) {
			assert.True(t, labels[name] != nil || strings.HasSuffix(path, ".md") && labels[name+"_bucket"] != nil, "%s names %s", path, name)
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

	// As recording rules, the dashboard's queries are parsed too.
	rules := "groups:\n- name: dashboard\n  rules:\n"
	variables := strings.NewReplacer("$__rate_interval", "1m", "$__range", "6h")
	for i, query := range dashboardQueries(t) {
		rules += fmt.Sprintf("  - {record: query%d, expr: %q}\n", i, variables.Replace(query))
	}
	path := filepath.Join(t.TempDir(), "dashboard.yml")
	require.NoError(t, os.WriteFile(path, []byte(rules), 0o600))
	run(t, dir, "promtool", "check", "rules", path)
}

// load wants settings that draw no warning.
func load(t *testing.T, properties string, environ ...string) config.Config {
	path := filepath.Join(t.TempDir(), "tiercel.properties")
	require.NoError(t, os.WriteFile(path, []byte(properties), 0o600))
	static, err := config.Load(config.Sources{File: path, Environ: environ})
	require.NoError(t, err)
	require.Empty(t, static.Warnings())
	return static.Config()
}

func TestSystemdUnit(t *testing.T) {
	t.Parallel()
	unit, settings := checkedIn(t, "deploy/systemd/tiercel.service"), load(t, checkedIn(t, "deploy/systemd/tiercel.properties"))
	require.Contains(t, unit, "\nStateDirectory="+strings.TrimPrefix(settings.DataDir, "/var/lib/")+"\n")
	if _, err := exec.LookPath("systemd-analyze"); err != nil {
		t.Skipf("SKIPPED: the unit's syntax is not checked, since this %s has no systemd-analyze", runtime.GOOS)
	}
	path := filepath.Join(t.TempDir(), "tiercel.service")
	require.NoError(t, os.WriteFile(path, []byte(strings.ReplaceAll(unit, "/usr/local/bin/tiercel", testenv.Binary(t))), 0o600))
	// An unknown key is only a warning.
	output, err := exec.CommandContext(t.Context(), "systemd-analyze", "verify", path).CombinedOutput()
	require.NoError(t, err, "%s", output)
	require.NotContains(t, string(output), "tiercel.service")
}

type container struct {
	RestartPolicy string `yaml:"restartPolicy"`
	Env           []struct{ Name, Value string }
	Mounts        []mount `yaml:"volumeMounts"`
	Startup       probe   `yaml:"startupProbe"`
	Liveness      probe   `yaml:"livenessProbe"`
}

type mount struct {
	Name     string
	Path     string `yaml:"mountPath"`
	ReadOnly bool   `yaml:"readOnly"`
}

type probe struct {
	Get struct{ Path, Port string } `yaml:"httpGet"`
}

func (c container) environ() (environ []string) {
	for _, variable := range c.Env {
		environ = append(environ, variable.Name+"="+variable.Value)
	}
	return environ
}

func TestKubernetesExample(t *testing.T) {
	// The documents have no field in common, so one value takes them all.
	var example struct {
		Data map[string]string
		Spec struct {
			Template struct {
				Spec struct {
					Sidecars   []container `yaml:"initContainers"`
					Containers []container
				}
			}
		}
	}
	for document := range strings.SplitSeq(checkedIn(t, "deploy/kubernetes/kafka.yaml"), "\n---\n") {
		require.NoError(t, yaml.Unmarshal([]byte(document), &example))
	}
	sidecar, broker := example.Spec.Template.Spec.Sidecars[0], example.Spec.Template.Spec.Containers[0]
	settings := load(t, example.Data["tiercel.properties"], sidecar.environ()...)

	require.Equal(t, "Always", sidecar.RestartPolicy)
	require.True(t, strings.HasPrefix(settings.Listen, "127.0.0.1:"))
	require.Contains(t, broker.environ(), "KAFKA_RSM_CONFIG_ADDRESS="+settings.Listen)
	for path, probe := range map[string]probe{"/readyz": sidecar.Startup, "/healthz": sidecar.Liveness} {
		require.Equal(t, path, probe.Get.Path)
		require.Equal(t, ":"+probe.Get.Port, settings.MetricsListen, "a probe comes to the pod's address")
	}
	for _, volume := range broker.Mounts {
		require.Contains(t, sidecar.Mounts, mount{volume.Name, volume.Path, true})
		require.Contains(t, settings.SegmentRoots, volume.Path)
	}
	require.True(t, slices.ContainsFunc(sidecar.Mounts, func(m mount) bool { return !m.ReadOnly && strings.HasPrefix(settings.DataDir, m.Path) }))
}
