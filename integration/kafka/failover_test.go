package kafka_test

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
)

// The first leader has the older release, as halfway through a rolling upgrade.
// Its sidecar shares no disk with it, and takes only mutual TLS.
func TestKafkaSurvivesLosingABrokerAndThenTheCluster(t *testing.T) {
	all := releases(t)
	store, c := newBucket(t), newCluster(t, all[len(all)-1], all[0])
	survivor, lost := c.brokers[0], c.brokers[1]
	localSidecar := newSidecarBeside(survivor, store)
	serverCert, serverKey := selfSigned(t, "sidecar")
	brokerCert, brokerKey := selfSigned(t, "broker")
	remoteSidecar := newSidecar(t, store, "sidecar-of-"+lost.name,
		"tls.cert.file="+serverCert, "tls.key.file="+serverKey,
		"tls.client.ca.file="+brokerCert, "auth.write.identities=broker")
	lost.tierThrough(remoteSidecar.address)
	lost.set("rsm.config.shared.disk=false", "rsm.config.tls.ca.file="+serverCert,
		"rsm.config.tls.cert.file="+brokerCert, "rsm.config.tls.key.file="+brokerKey)
	localSidecar.start()
	remoteSidecar.start()
	c.start()
	c.createTiered("orders")
	h := history{}
	c.produceMixed("orders", h)
	c.awaitTiered(lost, "orders")
	c.awaitTiered(survivor, "orders")
	c.awaitReplicas("orders", lost.id, 2)
	require.NotEmpty(t, lost.copiedSegments())

	t.Log("the leader and its sidecar die, with their disks")
	lost.kill()
	remoteSidecar.kill()
	require.NoError(t, os.RemoveAll(lost.dir))
	require.NoError(t, os.RemoveAll(remoteSidecar.dir))
	c.awaitReplicas("orders", survivor.id, 1)
	c.requireHistory("orders", h)
	h.addAborted(c.produce("orders", 1200, 1000, "transaction=doomed"))
	c.do("abort", "doomed")
	h.add(c.produce("orders", 2500, 1000, "codec=lz4"))
	tiered := c.awaitTiered(survivor, "orders")

	t.Log("the wiped replica catches up, and leads again")
	remoteSidecar.start()
	c.start()
	c.awaitReplicas("orders", survivor.id, 2)
	lost.awaitLog("Updated the epoch cache from remote tier")
	c.lead("orders", lost, survivor)
	require.Equal(t, tiered, c.offsets("orders"))
	// These take the leader epoch past any that a new cluster starts with.
	for range 3 {
		c.lead("orders", survivor, lost)
		c.lead("orders", lost, survivor)
	}
	h.add(c.produce("orders", 1500, 1000))
	c.tierAll("orders")
	c.requireHistory("orders", h)

	t.Log("everything but the bucket is lost")
	for _, p := range []*process{
		lost.process, survivor.process, remoteSidecar.process, localSidecar.process, c.process,
	} {
		p.kill()
	}
	for _, dir := range []string{lost.dir, survivor.dir, remoteSidecar.dir, localSidecar.dir} {
		require.NoError(t, os.RemoveAll(dir))
	}
	reader := newSidecar(t, store, "reader", "store.read.only=true")
	reader.start()
	reader.requireConsume("orders", h)
	output(t, store.tiercel([]string{"verify", "--deep"}))
	t.Run("restored", func(t *testing.T) { requireRestores(t, store, h, all) })
}

// requireRestores follows the steps for restoring a partition in docs/kafka.md.
func requireRestores(t *testing.T, store *bucket, h history, all []release) {
	c := newCluster(t, all[len(all)-1], all[0])
	added, restored := c.brokers[0], c.brokers[1]
	for _, b := range c.brokers {
		newSidecarBeside(b, store, "store.url=s3://"+store.Bucket+"/rebuilt").start()
		b.set("producer.id.expiration.check.interval.ms=300")
	}
	c.start()
	topicID := c.do("create", "orders", strconv.Itoa(restored.id))[0]
	c.offsets("orders")
	restored.stop()
	require.NoError(t, os.RemoveAll(restored.partitionDir("orders")))
	output(t, store.tiercel([]string{"restore", "--topic", "orders", "--partition", "0", "--to", restored.dir, "--as-topic-id=" + topicID}))
	c.start()
	c.requireHistory("orders", h)

	t.Log("the restored topic replicates, takes new records, and is tiered again")
	c.lead("orders", restored, added)
	// The new cluster hands out the old one's producer ids again.
	c.do("alter-brokers", "producer.id.expiration.ms=1000")
	for _, b := range c.brokers {
		await(t, b.name+" to forget the old producers", func() error {
			left, err := c.try("producers", "orders", strconv.Itoa(b.id))
			return errUnless(err == nil && len(left) == 0, fmt.Sprint(left, err))
		})
	}
	c.do("alter-brokers", "producer.id.expiration.ms=86400000")
	h.add(c.produce("orders", 10, 100))
	c.lead("orders", added, restored)
	h.add(c.produce("orders", 10, 100))
	c.do("alter", "orders", "remote.storage.enable=true")
	c.tierAll("orders")
	c.requireHistory("orders", h)
	c.requireSeeks("orders", h[uncommitted])
}

// lead waits until both brokers are in sync under that leader.
func (c *cluster) lead(topic string, leader, follower *broker) {
	c.t.Helper()
	c.do("reassign", topic, fmt.Sprint(leader.id, ",", follower.id))
	await(c.t, leader.name+" to lead, with "+follower.name+" in sync", func() error {
		_, refused := c.try("elect", topic)
		lines, err := c.try("replicas", topic)
		return errUnless(err == nil && lines[0] == fmt.Sprint(leader.id, 2), fmt.Sprint(lines, refused, err))
	})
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
