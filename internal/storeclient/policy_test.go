package storeclient

import (
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/minio/minio-go/v7/pkg/credentials"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/store"
)

func TestDocumentedPolicyAllowsThePrefixAndNoOther(t *testing.T) {
	manual, err := os.ReadFile(filepath.Join(testenv.ModuleDir(), "docs", "stores.md"))
	require.NoError(t, err)
	policy := regexp.MustCompile("(?s)## Permissions.*?```json(.*?)```").FindSubmatch(manual)
	require.NotNil(t, policy)

	assume := func(t *testing.T, r *rig, policy string) {
		policy = strings.NewReplacer("my-bucket", r.server.Bucket, "cluster-1", r.options.Driver).Replace(policy)
		role := credentials.STSAssumeRole{
			Client:      &http.Client{Transport: &http.Transport{DisableKeepAlives: true}},
			STSEndpoint: r.server.Endpoint,
			Options: credentials.STSAssumeRoleOptions{
				AccessKey: r.server.AccessKey, SecretKey: r.server.SecretKey, Location: r.server.Region,
				Policy: policy,
			},
		}
		session, err := role.RetrieveWithCredContext(nil)
		require.NoError(t, err)
		t.Setenv("AWS_ACCESS_KEY_ID", session.AccessKeyID)
		t.Setenv("AWS_SECRET_ACCESS_KEY", session.SecretAccessKey)
		t.Setenv("AWS_SESSION_TOKEN", session.SessionToken)
		r.reopen()
	}
	onServer(t, testenv.OwnMinIO(t).S3, func(t *testing.T, r *rig) {
		for _, action := range []string{"s3:ListBucketMultipartUploads", "s3:ListMultipartUploadParts"} {
			assume(t, r, regexp.MustCompile(`,\s*"`+action+`"`).ReplaceAllString(string(policy[1]), ""))
			r.advises("lack "+action, func(*Options) {})
		}
		assume(t, r, string(policy[1]))
		r.checksClean()
		r.works("dir")
		_, err := r.read("absent", 0, 0)
		require.ErrorIs(t, err, store.ErrNotFound)
		r.advises("lack s3:PutObject", func(o *Options) { o.URL += "-neighbour" })
	})
}
