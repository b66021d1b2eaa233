package s3core

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"net/url"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/aws/retry"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
	"github.com/aws/aws-sdk-go-v2/credentials/processcreds"
	"github.com/aws/smithy-go"
	"github.com/aws/smithy-go/logging"

	"github.com/tiercel/tiercel/store"
)

func loadAWSConfig(ctx context.Context, region string) (aws.Config, error) {
	shared, err := config.LoadDefaultConfig(ctx,
		config.WithRegion(region),
		config.WithDefaultRegion("us-east-1"),
		// The "auto" mode would call the instance metadata service here.
		config.WithDefaultsMode(aws.DefaultsModeStandard),
		config.WithLogger(logging.Nop{}),
		config.WithCredentialsCacheOptions(func(o *aws.CredentialsCacheOptions) { o.ExpiryWindow = time.Minute }))
	if err != nil {
		return aws.Config{}, fmt.Errorf("read the AWS configuration: %w", err)
	}
	return shared, nil
}

// credentialChain is the AWS chain, read again when the store refuses what it
// gave. That also picks up a credentials file that has been rewritten.
type credentialChain struct {
	shared   atomic.Pointer[aws.Config]
	worked   atomic.Bool
	reloaded atomic.Pointer[time.Time]
}

func newCredentialChain(shared aws.Config) *credentialChain {
	c := &credentialChain{}
	c.shared.Store(&shared)
	return c
}

func (c *credentialChain) retrieve(ctx context.Context) (aws.Credentials, error) {
	provider := c.shared.Load().Credentials
	credentials, err := provider.Retrieve(ctx)
	if err == nil {
		c.worked.Store(true)
		return credentials, nil
	}
	return aws.Credentials{}, c.explain(provider, err)
}

// explain tells a source of credentials that refuses, which needs an operator, from one that is down for a while.
func (c *credentialChain) explain(provider aws.CredentialsProvider, err error) error {
	message := err.Error()
	if reply, ok := errors.AsType[smithy.APIError](err); ok {
		message = reply.ErrorCode() + ": " + reply.ErrorMessage()
	}
	// A source that gives no reason counts as set up wrongly only if it has never worked.
	refused := !c.worked.Load()
	reply, answered := errors.AsType[httpError](err)
	_, fromProcess := errors.AsType[*processcreds.ProviderError](err)
	_, unreachable := errors.AsType[*url.Error](err)
	switch {
	case aws.IsCredentialsProvider(provider, (*ec2rolecreds.Provider)(nil)):
		// An instance role is the chain's last resort, when nothing is configured.
		if refused {
			return &replyError{kind: store.ErrDenied, code: noCredentials, message: "the AWS chain has no credentials"}
		}
	case fromProcess:
		// Its message can quote the process's output, secrets included.
		message = "the credential_process failed, or printed something other than credentials"
	case unreachable, errors.Is(err, context.Canceled), errors.Is(err, context.DeadlineExceeded):
		refused = false
	case answered:
		status := reply.HTTPStatusCode()
		refused = status/100 == 4 && status != http.StatusRequestTimeout && status != http.StatusTooManyRequests &&
			!isTransient(err)
	}
	message = printable(message, aws.Credentials{})
	if refused {
		return &replyError{kind: store.ErrDenied, code: credentialsRefused, message: message}
	}
	return &replyError{kind: store.ErrUnavailable, code: credentialsUnavailable, message: message}
}

type httpError interface {
	error
	HTTPStatusCode() int
}

// isTransient recognises the passing failures that STS reports with status 400.
func isTransient(err error) bool {
	reply, ok := errors.AsType[smithy.APIError](err)
	if !ok {
		return false
	}
	_, throttled := retry.DefaultThrottleErrorCodes[reply.ErrorCode()]
	return throttled || reply.ErrorCode() == "IDPCommunicationError"
}

// replace reads the chain again, at most once a second, and reports whether a retry may have other credentials.
func (c *credentialChain) replace(ctx context.Context, refused aws.Credentials) bool {
	now := time.Now()
	if last := c.reloaded.Load(); (last == nil || now.Sub(*last) > time.Second) && c.reloaded.CompareAndSwap(last, &now) {
		if shared, err := loadAWSConfig(ctx, c.shared.Load().Region); err == nil {
			c.shared.Store(&shared)
		}
	}
	fresh, err := c.retrieve(ctx)
	if err != nil {
		return errors.Is(err, store.ErrUnavailable)
	}
	return fresh.AccessKeyID != refused.AccessKeyID || fresh.SecretAccessKey != refused.SecretAccessKey ||
		fresh.SessionToken != refused.SessionToken
}

// Credentials returns those with which a Client must sign the call of ctx.
func Credentials(ctx context.Context) aws.Credentials { return exchangeOf(ctx).credentials }
