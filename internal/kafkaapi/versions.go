package kafkaapi

import (
	"maps"
	"slices"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func init() {
	offer(api{key: kmsg.ApiVersions, oldest: 0, newest: 3}, (*Server).apiVersions)
}

func (*Server) apiVersions(*call, *kmsg.ApiVersionsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrApiVersionsResponse()
	for _, key := range slices.Sorted(maps.Keys(apis)) {
		reply.ApiKeys = append(reply.ApiKeys, apis[key].versions())
	}
	return reply, nil
}

// unsupportedAPIVersions tells a newer client, in version 0, which versions to try.
func unsupportedAPIVersions() kmsg.Response {
	reply := kmsg.NewPtrApiVersionsResponse()
	reply.ErrorCode = kerr.UnsupportedVersion.Code
	reply.ApiKeys = append(reply.ApiKeys, apis[kmsg.ApiVersions].versions())
	return reply
}

func (a api) versions() kmsg.ApiVersionsResponseApiKey {
	return kmsg.ApiVersionsResponseApiKey{ApiKey: a.key.Int16(), MinVersion: a.oldest, MaxVersion: a.newest}
}
