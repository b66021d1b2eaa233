// Package deploy checks the Dockerfile and the Kubernetes manifests, without a Docker engine or a cluster.
//
// It is a module of its own, so that programs which import Tiercel do not depend on Docker's and Kubernetes'
// libraries. The tests that run a sidecar with the manifests' settings are in integration/release.
package deploy
