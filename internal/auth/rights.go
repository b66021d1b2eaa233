package auth

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/tiercel/tiercel/internal/config"
)

// Operation is a kind of request, and the right to make it. Each right includes those before it.
type Operation int

// The operations. A public one needs no right, and not even a certificate.
const (
	public Operation = iota
	Read
	Write
	Admin
)

func (o Operation) String() string { return [...]string{"no", "read", "write", "admin"}[o] }

// anyone is the identity of every client with a trusted certificate.
const anyone = "*"

// Rights are what one client may do. The zero value allows nothing.
type Rights struct {
	highest Operation
	// topics and groups are the prefixes of the names that it may use.
	topics, groups []string
	names          []string
}

var (
	unlimited  = []string{""}
	everything = Rights{highest: Admin, topics: unlimited, groups: unlimited}
)

// Topic reports whether the client may do something to a topic. The name "" stands for every topic, since
// only a client that is not limited by prefix has rights to it.
func (r Rights) Topic(o Operation, name string) bool { return r.allows(o, r.topics, name) }

// Any reports whether the client may do something to some topic.
func (r Rights) Any(o Operation) bool { return r.highest >= o }

// Group reports whether the client may do something to a consumer group.
func (r Rights) Group(o Operation, name string) bool { return r.allows(o, r.groups, name) }

func (r Rights) allows(o Operation, prefixes []string, name string) bool {
	return r.highest >= o && slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// policy has the settings, by identity.
type policy struct {
	highest        map[string]Operation
	topics, groups map[string][]string
}

func newPolicy(settings config.Auth) (*policy, error) {
	p := &policy{highest: map[string]Operation{}}
	for granted, names := range [][]string{Read: settings.Read, Write: settings.Write, Admin: settings.Admin} {
		for _, name := range names {
			p.highest[name] = Operation(granted)
		}
	}
	var topicsErr, groupsErr error
	p.topics, topicsErr = p.parsePrefixes("auth.topic.prefixes", settings.TopicPrefixes)
	p.groups, groupsErr = p.parsePrefixes("auth.group.prefixes", settings.GroupPrefixes)
	return p, errors.Join(topicsErr, groupsErr)
}

// parsePrefixes refuses an unknown identity, since a mistyped one would leave its client unlimited.
func (p *policy) parsePrefixes(key string, entries []string) (map[string][]string, error) {
	prefixes := map[string][]string{}
	for _, entry := range entries {
		cut := strings.LastIndexByte(entry, '=')
		name := entry[:cut]
		if name != anyone && p.highest[name] == public && p.highest[anyone] == public {
			return nil, fmt.Errorf("%s names %q, which is in none of the auth.*.identities", key, name)
		}
		prefixes[name] = append(prefixes[name], entry[cut+1:])
	}
	return prefixes, nil
}

// RightsOf returns the rights of a connection's client. state is nil without TLS. Call
// it for each request, since a connection can outlive the certificate that opened it.
func (g *Guard) RightsOf(state *tls.ConnectionState) (Rights, error) {
	if g.policy == nil {
		return everything, nil
	}
	if state == nil || len(state.VerifiedChains) == 0 {
		return Rights{}, errors.New("this sidecar needs a client certificate from an authority in its tls.client.ca.file")
	}
	certificate := state.VerifiedChains[0][0]
	if time.Now().After(certificate.NotAfter) {
		return Rights{}, fmt.Errorf("the client certificate expired at %s; connect again with a new one", certificate.NotAfter.Format(time.RFC3339))
	}
	r := Rights{highest: g.policy.highest[anyone], names: identities(certificate)}
	for _, name := range r.names {
		r.highest = max(r.highest, g.policy.highest[name])
	}
	r.topics, r.groups = prefixesOf(g.policy.topics, r.names), prefixesOf(g.policy.groups, r.names)
	return r, nil
}

// prefixesOf returns the prefixes to which a certificate is limited. It is limited if any of its identities
// is. Otherwise a second identity in it, or a right that is given to everyone, would lift the limit.
func prefixesOf(byIdentity map[string][]string, names []string) (prefixes []string) {
	for _, name := range names {
		prefixes = append(prefixes, byIdentity[name]...)
	}
	if prefixes == nil {
		prefixes = byIdentity[anyone]
	}
	if prefixes == nil {
		return unlimited
	}
	return prefixes
}

// identities returns the common name, and the DNS, email and URI names.
func identities(certificate *x509.Certificate) []string {
	names := slices.Concat([]string{certificate.Subject.CommonName}, certificate.DNSNames, certificate.EmailAddresses)
	for _, uri := range certificate.URIs {
		names = append(names, uri.String())
	}
	return slices.DeleteFunc(names, func(name string) bool { return name == "" })
}
