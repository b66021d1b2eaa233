package kafkaapi

import (
	"context"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
)

func init() {
	offer(api{key: kmsg.DescribeConfigs, oldest: 1, newest: 4}, (*Server).describeConfigs)
}

var configSources = map[config.Source]kmsg.ConfigSource{
	config.SourceTopic:   kmsg.ConfigSourceDynamicTopicConfig,
	config.SourceBroker:  kmsg.ConfigSourceDynamicDefaultBrokerConfig,
	config.SourceStatic:  kmsg.ConfigSourceStaticBrokerConfig,
	config.SourceDefault: kmsg.ConfigSourceDefaultConfig,
}

// resource is a topic or a broker.
type resource struct {
	kind kmsg.ConfigResourceType
	name string
}

func (s *Server) describeConfigs(c *call, request *kmsg.DescribeConfigsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrDescribeConfigsResponse()
	reply.Resources = make([]kmsg.DescribeConfigsResponseResource, len(request.Resources))
	local, seen, work := s.localLogs(), map[resource]bool{}, newLookups(c)
	for i, asked := range request.Resources {
		r := resource{asked.ResourceType, asked.ResourceName}
		repeated := seen[r]
		seen[r] = true
		work.start(func(ctx context.Context) {
			var entries []config.Entry
			var err error = kerr.InvalidRequest
			if !repeated {
				entries, err = s.settingsOf(ctx, c, r, len(local[r.name]) > 0)
			}
			answer := &reply.Resources[i]
			answer.ResourceType, answer.ResourceName = r.kind, r.name
			answer.ErrorCode = s.code(c, r.name, err, kerr.KafkaStorageError)
			for _, entry := range entries {
				if len(asked.ConfigNames) == 0 || slices.Contains(asked.ConfigNames, entry.Name) {
					answer.Configs = append(answer.Configs, describeEntry(entry, request.IncludeSynonyms))
				}
			}
		})
	}
	return reply, work.wait()
}

// settingsOf returns none for a topic that is not hosted here, since none of this sidecar's apply to it.
func (s *Server) settingsOf(ctx context.Context, c *call, r resource, hostedHere bool) ([]config.Entry, error) {
	switch {
	case r.kind == kmsg.ConfigResourceTypeTopic:
		if err := s.mayRead(c, r.name); err != nil {
			return nil, err
		} else if hostedHere {
			return s.Settings.Describe(r.name), nil
		}
		_, err := s.locate(ctx, c, ids.Partition{Topic: r.name})
		return nil, err
	case r.kind != kmsg.ConfigResourceTypeBroker || r.name != "" && r.name != "0":
		return nil, kerr.InvalidRequest
	case !c.rights.Topic(auth.Read, ""):
		return nil, kerr.ClusterAuthorizationFailed
	}
	// The empty name asks for what was altered for all brokers.
	return slices.DeleteFunc(s.Settings.Describe(""), func(entry config.Entry) bool {
		return r.name == "" && entry.Source != config.SourceBroker
	}), nil
}

func describeEntry(entry config.Entry, withSynonyms bool) kmsg.DescribeConfigsResponseResourceConfig {
	value := func(text string) *string {
		if entry.Sensitive {
			return nil
		}
		return &text
	}
	described := kmsg.DescribeConfigsResponseResourceConfig{
		Name: entry.Name, Value: value(entry.Value), Source: configSources[entry.Source],
		ReadOnly: entry.ReadOnly, IsSensitive: entry.Sensitive,
	}
	for _, synonym := range entry.Synonyms {
		if withSynonyms {
			described.ConfigSynonyms = append(described.ConfigSynonyms,
				kmsg.DescribeConfigsResponseResourceConfigConfigSynonym{
					Name: synonym.Name, Value: value(synonym.Value), Source: configSources[synonym.Source],
				})
		}
	}
	return described
}
