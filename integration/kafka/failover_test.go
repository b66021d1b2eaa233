package kafka_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"maps"
	"net"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// The first leader has the older release, as halfway through a rolling upgrade.
// Its sidecar shares no disk with it, and takes only mutual TLS.
func TestKafkaSurvivesLosingABrokerAndThenTheCluster(t *testing.T) {
	all := releases(t)
	store, c := newBucket(t), newCluster(t, all[len(all)-1], all[0])
	survivor, victim := c.brokers[0], c.brokers[1]
	near := beside(survivor, store)
	serverCert, serverKey := selfSigned(t, "sidecar")
	brokerCert, brokerKey := selfSigned(t, "broker")
	far := newSidecar(t, store, "sidecar-of-"+victim.name, "tls.cert.file="+serverCert, "tls.key.file="+serverKey,
		"tls.client.ca.file="+brokerCert, "auth.write.identities=broker")
	victim.tierThrough(far.address)
	victim.set("rsm.config.shared.disk=false", "rsm.config.tls.ca.file="+serverCert,
		"rsm.config.tls.cert.file="+brokerCert, "rsm.config.tls.key.file="+brokerKey)
	near.start()
	far.start()
	c.start()
	c.createTiered("orders")
	h := history{}
	c.produceMixed("orders", h)
	c.awaitTiered(victim, "orders")
	c.awaitTiered(survivor, "orders")
	c.awaitReplicas("orders", victim.id, 2)
	require.NotEmpty(t, victim.copiedSegments())

	t.Log("the leader and its sidecar die, with their disks")
	victim.kill()
	far.kill()
	require.NoError(t, os.RemoveAll(victim.dir))
	require.NoError(t, os.RemoveAll(far.dir))
	c.awaitReplicas("orders", survivor.id, 1)
	c.requireHistory("orders", h)
	c.produceMixed("orders", h)
	tiered := c.awaitTiered(survivor, "orders")

	t.Log("the wiped replica catches up, and leads again")
	far.start()
	c.start()
	c.awaitReplicas("orders", survivor.id, 2)
	victim.awaitLog("Updated the epoch cache from remote tier")
	c.do("elect", "orders")
	c.awaitReplicas("orders", victim.id, 2)
	require.Equal(t, tiered, c.offsets("orders"))
	h.add(c.produce("orders", 1500, 1000))
	c.tierAll("orders")
	c.requireHistory("orders", h)

	t.Log("everything but the bucket is lost")
	for _, p := range []*process{victim.process, survivor.process, far.process, near.process, c.process} {
		p.kill()
	}
	for _, dir := range []string{victim.dir, survivor.dir, far.dir, near.dir} {
		require.NoError(t, os.RemoveAll(dir))
	}
	reader := newSidecar(t, store, "reader", "store.read.only=true")
	reader.start()
	reader.requireConsume("orders", h)
	output(t, store.tiercel([]string{"verify", "--deep"}))
	for _, r := range all {
		t.Run("restored to "+string(r), func(t *testing.T) { requireRestores(t, r, store, h) })
	}
}

// requireRestores follows the drill in docs/kafka.md.
func requireRestores(t *testing.T, r release, store *bucket, restored history) {
	c := newCluster(t, r)
	b := c.brokers[0]
	s := beside(b, store, "store.url=s3://"+store.Bucket+"/rebuilt-"+string(r))
	s.start()
	c.start()
	topicID := c.create("orders")
	b.stop()
	require.NoError(t, os.RemoveAll(b.partitionDir("orders")))
	output(t, store.tiercel([]string{"restore", "--topic", "orders", "--partition", "0", "--to", b.dir, "--as-topic-id=" + topicID}))
	c.start()
	c.requireHistory("orders", restored)

	h := maps.Clone(restored)
	h.add(c.produce("orders", 10, 100))
	c.do("alter", "orders", "remote.storage.enable=true")
	c.tierAll("orders")
	c.requireHistory("orders", h)
	c.requireSeeks("orders", h[uncommitted])
}

// selfSigned writes a certificate that is its own authority, and its SEC 1 key.
func selfSigned(t testing.TB, name string) (certFile, keyFile string) {
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	require.NoError(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: name}, DNSNames: []string{name}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
	}
	cert, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	require.NoError(t, err)
	der, err := x509.MarshalECPrivateKey(key)
	require.NoError(t, err)
	certFile, keyFile = filepath.Join(t.TempDir(), name+".crt"), filepath.Join(t.TempDir(), name+".key")
	require.NoError(t, os.WriteFile(certFile, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: cert}), 0o600))
	require.NoError(t, os.WriteFile(keyFile, pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}), 0o600))
	return certFile, keyFile
}
