package release_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"
	"go.yaml.in/yaml/v3"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testcerts"
)

// manifest has the fields of a file in deploy/kubernetes that concern Tiercel. The module integration/deploy checks
// the files against Kubernetes' schema.
type manifest struct {
	Data map[string]string
	Spec struct {
		Template struct {
			Pod struct {
				Security struct {
					User int `yaml:"runAsUser"`
				} `yaml:"securityContext"`
				Sidecars   []container `yaml:"initContainers"`
				Containers []container
			} `yaml:"spec"`
		}
	}
}

type container struct {
	RestartPolicy string `yaml:"restartPolicy"`
	Args          []string
	Env           []struct{ Name, Value string }
	Ports         []port
	Mounts        []mount `yaml:"volumeMounts"`
	Startup       probe   `yaml:"startupProbe"`
	Liveness      probe   `yaml:"livenessProbe"`
}

type port struct {
	Name   string
	Number string `yaml:"containerPort"`
}

type mount struct {
	Name     string
	Path     string `yaml:"mountPath"`
	ReadOnly bool   `yaml:"readOnly"`
}

type probe struct {
	Get struct{ Path, Port string } `yaml:"httpGet"`
}

// readManifest decodes all of a file's documents into one value, since each fills other fields of it.
func readManifest(t *testing.T, name string) (m manifest) {
	for document := range strings.SplitSeq(checkedIn(t, "deploy/kubernetes/"+name), "\n---\n") {
		require.NoError(t, yaml.Unmarshal([]byte(document), &m))
	}
	return m
}

// tiercel returns Tiercel's container, which is the first in both manifests.
func (m manifest) tiercel() container {
	return slices.Concat(m.Spec.Template.Pod.Sidecars, m.Spec.Template.Pod.Containers)[0]
}

func (m manifest) settings(t *testing.T) config.Config {
	return loadSettings(t, m.Data["tiercel.properties"], m.tiercel().environ()...)
}

func (c container) environ() (environ []string) {
	for _, variable := range c.Env {
		environ = append(environ, variable.Name+"="+variable.Value)
	}
	return environ
}

func TestProbesReachTheMetricsPort(t *testing.T) {
	for _, name := range []string{"kafka.yaml", "shared.yaml"} {
		m := readManifest(t, name)
		for path, probe := range map[string]probe{"/readyz": m.tiercel().Startup, "/healthz": m.tiercel().Liveness} {
			require.Equal(t, path, probe.Get.Path, name)
			require.Equal(t, ":"+probe.Get.Port, m.settings(t).MetricsListen, "a probe connects to the pod's address")
		}
	}
}

func TestKafkaPodConnectsItsBrokerAndSidecar(t *testing.T) {
	m := readManifest(t, "kafka.yaml")
	sidecar, broker, settings := m.tiercel(), m.Spec.Template.Pod.Containers[0], m.settings(t)
	require.Equal(t, "Always", sidecar.RestartPolicy)
	require.True(t, strings.HasPrefix(settings.Listen, "127.0.0.1:"))
	require.Contains(t, broker.environ(), "KAFKA_RSM_CONFIG_ADDRESS="+settings.Listen)
	for _, volume := range broker.Mounts {
		require.Contains(t, sidecar.Mounts, mount{volume.Name, volume.Path, true})
		require.Contains(t, settings.SegmentRoots, volume.Path)
	}
	// By default Kafka's own topics need three brokers.
	for _, setting := range []string{
		"OFFSETS_TOPIC_REPLICATION_FACTOR", "TRANSACTION_STATE_LOG_REPLICATION_FACTOR", "TRANSACTION_STATE_LOG_MIN_ISR",
		"RLMM_CONFIG_REMOTE_LOG_METADATA_TOPIC_REPLICATION_FACTOR", "RLMM_CONFIG_REMOTE_LOG_METADATA_TOPIC_MIN_ISR",
	} {
		require.Contains(t, broker.environ(), "KAFKA_"+setting+"=1")
	}
}

// pod runs Tiercel's container in a chroot, as the manifest's user and with its arguments, environment and settings.
// Like a read-only root file system, the chroot lets that user write only to the writable mounts.
type pod struct {
	manifest
	t     *testing.T
	root  string
	store testenv.S3
}

func newPod(t *testing.T, name string) *pod {
	if os.Geteuid() != 0 {
		testenv.Skip(t, "root, to run the sidecar in a chroot as the pod's user")
	}
	p := &pod{manifest: readManifest(t, name), t: t, root: t.TempDir(), store: testenv.MinIO(t)}
	p.install("/usr/local/bin/tiercel", readFile(t, testenv.Binary(t)))
	p.install("/etc/tiercel/tiercel.properties", []byte(p.Data["tiercel.properties"]))
	require.NoError(t, os.Mkdir(filepath.Join(p.root, "tmp"), 0o755))
	for _, volume := range p.tiercel().Mounts {
		require.NoError(t, os.MkdirAll(filepath.Join(p.root, volume.Path), 0o755))
	}
	return p
}

func (p *pod) install(path string, content []byte) {
	require.NoError(p.t, os.MkdirAll(filepath.Join(p.root, filepath.Dir(path)), 0o755))
	require.NoError(p.t, os.WriteFile(filepath.Join(p.root, path), content, 0o755))
}

// command replaces only the addresses, so that the container stays on loopback and uses the test's bucket.
func (p *pod) command(args ...string) *exec.Cmd {
	user := p.Spec.Template.Pod.Security.User
	require.NotZero(p.t, user)
	run(p.t, p.root, "chmod", "-R", "a+rX", ".")
	for _, volume := range p.tiercel().Mounts {
		if !volume.ReadOnly {
			require.NoError(p.t, os.Chown(filepath.Join(p.root, volume.Path), user, user))
		}
	}
	cmd := exec.CommandContext(p.t.Context(), "/usr/local/bin/tiercel", args...)
	cmd.Env = slices.Concat(p.tiercel().environ(), p.store.Env(), []string{
		"TIERCEL_LISTEN=127.0.0.1:0", "TIERCEL_METRICS_LISTEN=127.0.0.1:0",
		"TIERCEL_STORE_URL=s3://" + p.store.Bucket + "/cluster", "TIERCEL_STORE_ENDPOINT=" + p.store.Endpoint,
	})
	credential := &syscall.Credential{Uid: uint32(user), Gid: uint32(user)}
	cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Chroot: p.root, Credential: credential}
	return cmd
}

func (p *pod) start() *sidecar { return launch(p.t, p.command(p.tiercel().Args...)) }

// requireVerifies runs the command that docs/install.md gives for kubectl exec.
func (p *pod) requireVerifies() {
	output, err := p.command("verify", "--deep", "--config", "/etc/tiercel/tiercel.properties").CombinedOutput()
	require.NoError(p.t, err, "%s", output)
	require.Contains(p.t, string(output), "No damage in 1 segment")
}

func TestKafkaPodTiersAndVerifies(t *testing.T) {
	t.Parallel()
	p := newPod(t, "kafka.yaml")
	const logDirs = "/var/lib/kafka/data/logs"
	require.Contains(t, p.Spec.Template.Pod.Containers[0].environ(), "KAFKA_LOG_DIRS="+logDirs)
	request := brokerSegment(t, filepath.Join(p.root, logDirs), "events", 0, noisyBatches(0, 2, 1000))
	request.LogPath = strings.TrimPrefix(request.LogPath, p.root)
	_, err := p.start().copy(request)
	require.NoError(t, err)
	p.requireVerifies()
}

// The kubelet starts the broker only after the sidecar's startup probe has passed.
func TestKafkaPodStartsWithAKeyThatTheStoreRefuses(t *testing.T) {
	t.Parallel()
	p := newPod(t, "kafka.yaml")
	p.store.AccessKey = "no-longer-valid"
	s := p.start()
	s.requireHealthy()
	s.awaitMetrics(map[string]int{"store_available": 0})
	require.Contains(t, s.log(), "InvalidAccessKeyId")
	require.Contains(t, s.call(testenv.Binary(t), "status"), "InvalidAccessKeyId")
}

func TestSharedPodServesOnlyItsBrokersAndOperators(t *testing.T) {
	t.Parallel()
	p, authority := newPod(t, "shared.yaml"), testcerts.NewAuthority(t)
	settings := p.settings(t)
	require.Contains(t, p.tiercel().Ports, port{"grpc", strings.TrimPrefix(settings.Listen, ":")})
	require.False(t, settings.ListenInsecure)
	certificate, key := authority.IssueServer(t)
	p.install(settings.TLS.CertFile, readFile(t, certificate))
	p.install(settings.TLS.KeyFile, readFile(t, key))
	p.install(settings.TLS.ClientCAFile, readFile(t, authority.File))
	s := p.start()
	require.Equal(t, 200, s.statusOf(t, p.tiercel().Startup.Get.Path))

	// Like a broker with shared.disk=false, upload streams files that the pod cannot see.
	upload := []string{"upload", "--all", partitionDir(t, "events", textRecords("broker", 0, 2))}
	callAs := func(name string, args ...string) (string, error) {
		args = append(slices.Clone(args), "--server", s.target, "--tls-ca", authority.File)
		if name != "" {
			certificate, key := authority.Issue(t, testcerts.Named(name))
			args = append(args, "--tls-cert", certificate, "--tls-key", key)
		}
		cmd := exec.CommandContext(t.Context(), testenv.Binary(t), args...)
		cmd.Env = noStore.Env()
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	for name, refusal := range map[string]string{"": "certificate", "stranger": "right"} {
		output, err := callAs(name, upload...)
		require.Error(t, err)
		require.Contains(t, output, refusal)
	}
	output, err := callAs("kafka", upload...)
	require.NoError(t, err, output)
	output, err = callAs("tiercel-admin", "configs", "--broker-defaults", "--alter", "--add-config",
		"fetch.max.bytes=8MiB")
	require.NoError(t, err, output)
	p.requireVerifies()
}
