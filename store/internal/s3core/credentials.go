package s3core

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/config"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
	"github.com/aws/aws-sdk-go-v2/credentials/processcreds"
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
	if _, ok := errors.AsType[*processcreds.ProviderError](err); ok {
		// Its message can quote the process's output, secrets and all.
		err = errors.New("the credential_process failed, or printed something other than credentials")
	}
	// An instance role is the chain's last resort, when nothing is configured.
	if !c.worked.Load() && aws.IsCredentialsProvider(provider, (*ec2rolecreds.Provider)(nil)) {
		return aws.Credentials{}, &replyError{kind: store.ErrDenied, code: "NoCredentials", message: "the AWS chain has no credentials"}
	}
	return aws.Credentials{}, fmt.Errorf("%w: get credentials: %s", store.ErrUnavailable, err.Error())
}

// replace reports whether there now are credentials other than the refused ones.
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
