package cluster

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"

	"github.com/tiercel/tiercel/internal/ids"
)

var ordersID, metadataID = ids.ID{1}, ids.ID{2}

func recorded() *Snapshot {
	return &Snapshot{
		ClusterID: "c", MetadataTopicID: metadataID,
		Topics: []Topic{{
			Name: "orders", ID: ordersID, Tiered: true, Replicas: 1, SegmentBytes: 1000,
			Settings:   map[string]string{"remote.storage.enable": "true"},
			Partitions: []Partition{{Start: 10, LocalStart: 40, TieredEnd: 50, End: 60, LocalBytes: 2000, WaitingSinceMs: 1}},
		}},
		Groups: []Group{{"g", []Offset{{"orders", ordersID, 0, 55, ""}}}},
	}
}

// seeing returns an observation in which nothing but the list of topics could be read.
func seeing(topicIDs ...ids.ID) *observation {
	o := &observation{clusterID: "c", metadataTopicID: metadataID, topics: map[string]Topic{}}
	for _, id := range topicIDs {
		o.topics["orders"] = Topic{Name: "orders", ID: id, Replicas: 1, Partitions: make([]Partition, 1)}
	}
	return o
}

func listed(offset int64) kadm.ListedOffsets {
	return kadm.ListedOffsets{"orders": {0: {Offset: offset}}}
}

func TestWhatCannotBeReadKeepsItsValue(t *testing.T) {
	dying := seeing(ordersID)
	dying.ends = kadm.ListedOffsets{"orders": {0: {Err: kerr.LeaderNotAvailable}}}
	dying.groups = kadm.FetchOffsetsResponses{"g": {Err: kerr.CoordinatorNotAvailable}}
	newLeader := seeing(ordersID)
	newLeader.starts, newLeader.lastTiered = listed(0), listed(-1)
	hidden := seeing()
	hidden.groups = kadm.FetchOffsetsResponses{"g": {}}
	for _, o := range []*observation{dying, newLeader, hidden} {
		assert.Equal(t, *recorded(), o.merge(recorded(), nil, 99))
	}
}

func TestAGroupGoesWhenItsCoordinatorSaysSo(t *testing.T) {
	o := seeing(ordersID)
	o.groups = kadm.FetchOffsetsResponses{"g": {}}
	assert.Empty(t, o.merge(recorded(), nil, 99).Groups)
}

func TestATopicIsDeletedOnlyAfterTwoLookupsInTheSameCluster(t *testing.T) {
	o := seeing(ids.ID{3})
	o.unknown = map[ids.ID]bool{ordersID: true}
	once := o.merge(recorded(), nil, 99)
	assert.True(t, once.Topic("orders", ordersID).Live())
	assert.Equal(t, ids.ID{3}, once.Current("orders").ID)
	twice := o.merge(&once, o.unknown, 99)
	assert.True(t, twice.Topic("orders", ordersID).Orphaned())
	assert.Empty(t, twice.Groups)

	o.metadataTopicID = ids.ID{}
	reformatted := o.merge(&once, o.unknown, 99)
	assert.True(t, reformatted.Topic("orders", ordersID).Live())
	assert.NotEmpty(t, reformatted.Groups)
}

func TestAnotherClusterIsToldByEitherID(t *testing.T) {
	o := seeing()
	require.NoError(t, o.checkSame(recorded()))
	o.metadataTopicID = ids.ID{9}
	require.ErrorIs(t, o.checkSame(recorded()), ErrOtherCluster)
	o.metadataTopicID, o.clusterID = metadataID, "d"
	require.ErrorIs(t, o.checkSame(recorded()), ErrOtherCluster)
}

func TestLagIsBehindOnlyPastTheActiveSegment(t *testing.T) {
	assert.Equal(t, Lag{Offsets: 10, Bytes: 1000}, recorded().Topics[0].Lag(0))
	o := seeing(ordersID)
	o.ends, o.localBytes = listed(80), map[ids.Partition]int64{{Topic: "orders"}: 4000}
	stuck := o.merge(recorded(), nil, 99).Topics[0]
	assert.Equal(t, Lag{Offsets: 30, Bytes: 3000, Behind: true}, stuck.Lag(0))
	assert.EqualValues(t, 1, stuck.Partitions[0].WaitingSinceMs)
	o.lastTiered = listed(69)
	assert.EqualValues(t, 99, o.merge(recorded(), nil, 99).Topics[0].Partitions[0].WaitingSinceMs)
}

func TestAClientsPropertiesAreReadOrRefusedWithoutTheirPassword(t *testing.T) {
	const login = "sasl.jaas.config=org.apache.kafka.common.security.scram.ScramLoginModule required \\\r\n" +
		"  username=\"tiercel\" \\\r\n  password='s3 cret';\r\n"
	for text, problem := range map[string]string{
		"\ufeffsecurity.protocol = sasl_ssl\r\nsasl.mechanism=SCRAM-SHA-512\r\n" + login: "",
		"security.protocol=SASL_PLAINTEXT\nsasl.mechanism=GSSAPI\n" + login:              "sasl.mechanism must be",
		"security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN\n":                       "a username and a password",
		"security.protocol=TLS\n":                                      "security.protocol must be",
		"security.protocol=SSL\nssl.truststore.location=" + os.DevNull: "only PEM files",
	} {
		path := filepath.Join(t.TempDir(), "client.properties")
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		options, err := securityOptions(path)
		if problem == "" {
			require.NoError(t, err)
			assert.Len(t, options, 2)
		} else {
			require.ErrorContains(t, err, problem)
			assert.NotContains(t, err.Error(), "cret")
		}
	}
}
