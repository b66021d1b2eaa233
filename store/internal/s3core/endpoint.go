package s3core

import (
	"cmp"
	"context"
	"errors"
	"net"
	"net/url"
	"os"
	"regexp"
	"slices"
	"strings"

	"github.com/aws/aws-sdk-go-v2/aws"
)

// configuredEndpoint returns the endpoint that the environment or the AWS profile gives for S3, if any.
func configuredEndpoint(ctx context.Context, shared aws.Config) string {
	type source interface {
		GetServiceBaseEndpoint(ctx context.Context, service string) (string, bool, error)
	}
	if endpoint := cmp.Or(os.Getenv("AWS_ENDPOINT_URL_S3"), os.Getenv("AWS_ENDPOINT_URL")); endpoint != "" {
		return endpoint
	}
	for _, candidate := range shared.ConfigSources {
		if s, ok := candidate.(source); ok {
			if endpoint, found, _ := s.GetServiceBaseEndpoint(ctx, "S3"); found {
				return endpoint
			}
		}
	}
	return aws.ToString(shared.BaseEndpoint)
}

// chooseVariant reads the FIPS and dual-stack settings from the environment or, failing that, the profile.
func (s *Session) chooseVariant(ctx context.Context, shared aws.Config) error {
	type source interface {
		GetUseFIPSEndpoint(context.Context) (aws.FIPSEndpointState, bool, error)
		GetUseDualStackEndpoint(context.Context) (aws.DualStackEndpointState, bool, error)
	}
	var fips, dualStack bool
	for _, candidate := range slices.Backward(shared.ConfigSources) {
		if from, ok := candidate.(source); ok {
			if state, found, _ := from.GetUseFIPSEndpoint(ctx); found {
				fips = state == aws.FIPSEndpointStateEnabled
			}
			if state, found, _ := from.GetUseDualStackEndpoint(ctx); found {
				dualStack = state == aws.DualStackEndpointStateEnabled
			}
		}
	}
	// An endpoint that is given is used as it is, so it must itself be the variant that was asked for.
	switch endpoint := strings.ToLower(s.Config.Endpoint); {
	case endpoint == "":
		s.FIPS, s.DualStack = fips, dualStack
	case fips && !strings.Contains(endpoint, "s3-fips."):
		return errors.New("AWS_USE_FIPS_ENDPOINT or the profile's use_fips_endpoint is true, but the endpoint is not " +
			"one of S3's FIPS endpoints: leave the endpoint out, or set AWS_USE_FIPS_ENDPOINT=false")
	case dualStack && !strings.Contains(endpoint, ".dualstack."):
		return errors.New("AWS_USE_DUALSTACK_ENDPOINT or the profile's use_dualstack_endpoint is true, but the " +
			"endpoint is not one of S3's dual-stack endpoints: leave it out, or set AWS_USE_DUALSTACK_ENDPOINT=false")
	}
	return nil
}

var (
	awsHost = regexp.MustCompile(`^s3(-fips)?(\.dualstack)?([.-][a-z0-9-]+)?\.amazonaws\.com(\.cn)?$`)
	// awsPartition finds the start of a region's name in the partitions other than the commercial one.
	awsPartition = regexp.MustCompile(`^(cn|us-gov|(us|eu)-iso[a-z]?|eusc)-`)
)

// Server names the service within which the bucket's name is unique, in the same way for every spelling of its
// endpoint. The scheme is left out, so turning TLS on changes nothing. All endpoints of one AWS partition share a name.
func (s *Session) Server() string {
	endpoint, _ := url.Parse(s.Config.Endpoint) // NewSession has checked it.
	host, port := strings.TrimSuffix(strings.ToLower(endpoint.Hostname()), "."), endpoint.Port()
	switch {
	case host == "" || awsHost.MatchString(host):
		return "AWS " + cmp.Or(strings.TrimSuffix(awsPartition.FindString(s.Config.Region), "-"), "commercial")
	case port == "", endpoint.Scheme == "http" && port == "80", endpoint.Scheme == "https" && port == "443":
		return host
	}
	return net.JoinHostPort(host, port)
}
