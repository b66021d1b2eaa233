package kafkaapi

import (
	"context"
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/ids"
)

func init() {
	offer(api{key: kmsg.AlterConfigs, oldest: 0, newest: 2}, (*Server).alterConfigs)
	offer(api{key: kmsg.IncrementalAlterConfigs, oldest: 0, newest: 1}, (*Server).incrementalAlterConfigs)
}

// alteration is a change of one resource's settings.
type alteration struct {
	resource
	// values has nil for a key to delete.
	values map[string]*string
	// replaces is true if the keys that are left out are deleted too.
	replaces bool
	// err is what is wrong with the request.
	err error
}

func (a *alteration) add(key string, value *string) {
	if _, repeated := a.values[key]; repeated {
		a.err = refuse(kerr.InvalidRequest, "%.100q is named more than once", key)
	}
	a.values[key] = value
}

func (s *Server) alterConfigs(c *call, request *kmsg.AlterConfigsRequest) (kmsg.Response, error) {
	var changes []alteration
	for _, r := range request.Resources {
		a := alteration{resource: resource{r.ResourceType, r.ResourceName}, values: map[string]*string{}, replaces: true}
		for _, setting := range r.Configs {
			a.add(setting.Name, setting.Value)
		}
		changes = append(changes, a)
	}
	reply := kmsg.NewPtrAlterConfigsResponse()
	var err error
	reply.Resources, err = s.alterAll(c, changes, request.ValidateOnly)
	return reply, err
}

func (s *Server) incrementalAlterConfigs(c *call, request *kmsg.IncrementalAlterConfigsRequest) (kmsg.Response, error) {
	var changes []alteration
	for _, r := range request.Resources {
		a := alteration{resource: resource{r.ResourceType, r.ResourceName}, values: map[string]*string{}}
		for _, setting := range r.Configs {
			switch {
			case setting.Op == kmsg.IncrementalAlterConfigOpDelete:
				a.add(setting.Name, nil)
			case setting.Value == nil:
				a.err = refuse(kerr.InvalidRequest, "%.100q has no value", setting.Name)
			// The one list has one possible entry, so appending to it is checked as setting it is.
			case setting.Op == kmsg.IncrementalAlterConfigOpSet,
				setting.Op == kmsg.IncrementalAlterConfigOpAppend && setting.Name == "cleanup.policy":
				a.add(setting.Name, setting.Value)
			default:
				a.err = refuse(kerr.InvalidConfig, "%.100q can only be set or deleted", setting.Name)
			}
		}
		changes = append(changes, a)
	}
	answers, err := s.alterAll(c, changes, request.ValidateOnly)
	reply := kmsg.NewPtrIncrementalAlterConfigsResponse()
	for _, answer := range answers {
		reply.Resources = append(reply.Resources, kmsg.IncrementalAlterConfigsResponseResource(answer))
	}
	return reply, err
}

func (s *Server) alterAll(c *call, changes []alteration, validateOnly bool) ([]kmsg.AlterConfigsResponseResource, error) {
	answers := make([]kmsg.AlterConfigsResponseResource, len(changes))
	repeated := repeats(changes, func(a alteration) resource { return a.resource })
	work := newChanges(c)
	for i, a := range changes {
		work.start(func(ctx context.Context) {
			err := errRepeated
			if !repeated[a.resource] {
				err = s.alter(ctx, c, a, validateOnly)
			}
			answers[i].ResourceType, answers[i].ResourceName = a.kind, a.name
			answers[i].ErrorCode, answers[i].ErrorMessage = s.outcome(c, a.resource, err, kerr.KafkaStorageError)
		})
	}
	return answers, work.wait()
}

func (s *Server) alter(ctx context.Context, c *call, a alteration, validateOnly bool) error {
	topic, err := s.alterable(ctx, c, a.resource)
	if err != nil {
		return err
	} else if a.err != nil {
		return a.err
	}
	set, dropped := map[string]string{}, []string{}
	if a.replaces {
		dropped = slices.Collect(maps.Keys(s.Settings.Overrides(topic)))
		dropped = slices.DeleteFunc(dropped, func(key string) bool { return a.values[key] != nil })
	}
	for key, value := range a.values {
		if value == nil {
			dropped = append(dropped, key)
		} else {
			set[key] = *value
		}
	}
	warnings, err := s.Settings.Alter(topic, set, dropped, validateOnly)
	if err == nil && !validateOnly {
		s.Log.Info("settings altered", "topic", topic, "overrides", s.Settings.Overrides(topic))
		for _, warning := range warnings {
			s.Log.Warn(warning, "topic", topic)
		}
	}
	return err
}

// alterable returns the topic whose settings a resource stands for, or "" for the sidecar's.
// It refuses a topic for some of whose partitions a setting would have no effect.
func (s *Server) alterable(ctx context.Context, c *call, r resource) (topic string, _ error) {
	switch {
	case r.isBroker() && c.rights.Topic(auth.Admin, ""):
		return "", nil
	case r.isBroker():
		return "", refuse(kerr.ClusterAuthorizationFailed, "altering the broker needs the admin right to every topic")
	case r.kind != kmsg.ConfigResourceTypeTopic:
		return "", refuse(kerr.InvalidRequest, "only topics and the broker 0 have settings")
	}
	if err := s.may(c, auth.Admin, r.name); err != nil {
		return "", err
	}
	if err := s.checkWritable(ctx, ids.Partition{Topic: r.name}); err != nil {
		return "", err
	}
	// While the store is down, the logs that are here can still be set.
	layout, _ := s.directory.Layout(ctx, r.name)
	if p, elsewhere := s.foreignLog(r.name, layout); elsewhere {
		return "", refuse(kerr.PolicyViolation, "%s is hosted by another sidecar, which would not get "+
			"these settings: use `tiercel configs` on each sidecar that hosts the topic", p)
	}
	return r.name, nil
}
