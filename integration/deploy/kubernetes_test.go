package deploy

import (
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	appsv1 "k8s.io/api/apps/v1"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
	"k8s.io/apimachinery/pkg/util/validation"
)

// checkManifest decodes each document as the API server does with strict field validation. The types are those of
// Kubernetes 1.29, the oldest release that the manifests support.
func checkManifest(text string) error {
	scheme := runtime.NewScheme()
	failures := errors.Join(corev1.AddToScheme(scheme), appsv1.AddToScheme(scheme))
	decoder := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer()
	for document := range strings.SplitSeq(text, "\n---\n") {
		object, _, err := decoder.Decode([]byte(document), nil, nil)
		switch object := object.(type) {
		case *appsv1.StatefulSet:
			err = errors.Join(err, checkPod(object.Spec.Template.Spec, object.Spec.VolumeClaimTemplates))
		case *appsv1.Deployment:
			err = errors.Join(err, checkPod(object.Spec.Template.Spec, nil))
		}
		failures = errors.Join(failures, err)
	}
	return failures
}

// checkPod applies two rules of the API server that the types do not express.
func checkPod(pod corev1.PodSpec, claims []corev1.PersistentVolumeClaim) (failures error) {
	var volumes []string
	for _, volume := range pod.Volumes {
		volumes = append(volumes, volume.Name)
	}
	for _, claim := range claims {
		volumes = append(volumes, claim.Name)
	}
	for _, container := range slices.Concat(pod.InitContainers, pod.Containers) {
		for _, mount := range container.VolumeMounts {
			if !slices.Contains(volumes, mount.Name) {
				failures = errors.Join(failures, fmt.Errorf("the pod has no volume %q", mount.Name))
			}
		}
		for _, port := range container.Ports {
			for _, problem := range validation.IsValidPortName(port.Name) {
				failures = errors.Join(failures, fmt.Errorf("the port name %q %s", port.Name, problem))
			}
		}
	}
	return failures
}

func TestManifestsFitKubernetesSchema(t *testing.T) {
	paths, err := filepath.Glob(filepath.Join(repository, "deploy/kubernetes/*.yaml"))
	require.NoError(t, err)
	require.NotEmpty(t, paths)
	for _, path := range paths {
		require.NoError(t, checkManifest(readFile(t, path)), path)
	}
}

func TestSchemaCheckFindsMistakes(t *testing.T) {
	manifest := readFile(t, repository, "deploy/kubernetes/kafka.yaml")
	for _, mistake := range []struct{ right, wrong, message string }{
		{"startupProbe:", "startProbe:", `unknown field "spec.template.spec.initContainers[0].startProbe"`},
		{"readOnly:", "readonly:", "unknown field"},
		{`value: "true"`, "value: true", "cannot unmarshal bool"},
		{"memory: 1Gi", "memory: 1GiB", "quantities must match"},
		{"replicas: 1", "replicas: 1\n  replicas: 2", "already set"},
		{"apps/v1", "apps/v2", "no kind"},
		{"{name: tiercel-data, mountPath", "{name: tiercel-disk, mountPath", "no volume"},
		{"tiercel-metrics, containerPort", "tiercel-http-metrics, containerPort", "15 characters"},
	} {
		require.ErrorContains(t, checkManifest(strings.Replace(manifest, mistake.right, mistake.wrong, 1)),
			mistake.message)
	}
}
