package s3core

import (
	"context"
	"errors"
	"testing"

	"github.com/aws/aws-sdk-go-v2/aws"
	"github.com/aws/aws-sdk-go-v2/credentials/ec2rolecreds"
	"github.com/aws/aws-sdk-go-v2/feature/ec2/imds"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
)

type noMetadata struct{}

func (noMetadata) GetMetadata(context.Context, *imds.GetMetadataInput, ...func(*imds.Options)) (*imds.GetMetadataOutput, error) {
	return nil, errors.New("no answer")
}

func TestMissingInstanceRoleIsAMistakeUnlessItOnceWorked(t *testing.T) {
	testenv.S3{AccessKey: "key", SecretKey: "secret"}.Setenv(t)
	role := ec2rolecreds.New(func(o *ec2rolecreds.Options) { o.Client = noMetadata{} })
	chain := newCredentialChain(aws.Config{Credentials: aws.NewCredentialsCache(role)})
	_, err := chain.retrieve(t.Context())
	require.ErrorIs(t, err, store.ErrDenied)
	chain.worked.Store(true)
	_, err = chain.retrieve(t.Context())
	require.ErrorIs(t, err, store.ErrUnavailable)
}
