package auth

import (
	"crypto/tls"
	"crypto/x509"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
)

func TestPrefixesLimitTopicsAndGroupsApart(t *testing.T) {
	p, err := newPolicy(config.Auth{
		Read: []string{"*"}, Write: []string{"a=b"},
		TopicPrefixes: []string{"a=b=orders.", "a=b=billing.", "*=public.", "ops="}, GroupPrefixes: []string{"a=b=team-"},
	})
	require.NoError(t, err)
	rightsOf := func(names ...string) Rights {
		certificate := &x509.Certificate{DNSNames: names, NotAfter: time.Now().Add(time.Hour)}
		r, err := (&Guard{policy: p}).RightsOf(&tls.ConnectionState{VerifiedChains: [][]*x509.Certificate{{certificate}}})
		require.NoError(t, err)
		return r
	}
	limited, stranger, ops := rightsOf("a=b", "second"), rightsOf("stranger"), rightsOf("ops")
	assert.True(t, limited.Topic(Write, "orders.eu") && limited.Topic(Read, "billing.x") && limited.Group(Read, "team-1"))
	assert.False(t, limited.Topic(Admin, "orders.eu") || limited.Topic(Read, "public.x") || limited.Topic(Read, "") || limited.Group(Read, "x"))
	assert.True(t, stranger.Topic(Read, "public.x") && stranger.Group(Read, "x"))
	assert.False(t, stranger.Topic(Read, "orders.eu") || stranger.Topic(Write, "public.x"))
	assert.True(t, ops.Topic(Read, "orders.eu") && ops.Topic(Read, ""))
	assert.False(t, Rights{}.Topic(Read, "t") || Rights{}.Group(Read, "g"))
}

func TestAMistypedIdentityInThePrefixesIsRefused(t *testing.T) {
	_, err := newPolicy(config.Auth{Read: []string{"alice"}, TopicPrefixes: []string{"alcie=a."}})
	assert.ErrorContains(t, err, `auth.topic.prefixes names "alcie"`)
}

func TestTheKafkaListenerIsNeverOpenByAccident(t *testing.T) {
	c := config.Config{Listen: "127.0.0.1:0", Kafka: config.Kafka{Listen: "0.0.0.0:9092"}}
	_, err := New(c, quiet)
	assert.ErrorContains(t, err, "kafka.listen=0.0.0.0:9092 is not a loopback address")
	c.ListenInsecure = true
	_, err = New(c, quiet)
	assert.NoError(t, err)
}
