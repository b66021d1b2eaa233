package storeclient

import (
	"errors"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/store"
)

// useSource replaces the test's keys with a source of credentials: a role at a mock of STS, a mock of a container's
// endpoint, or a process. The mock gives every request the same answer.
func (r *rig) useSource(t *testing.T, source string, status int, code string) {
	mock := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		if source == "container" {
			w.Header().Set("Content-Type", "application/json")
			w.WriteHeader(status)
			fmt.Fprintf(w, `{"code": %q, "message": "no"}`, code)
			return
		}
		w.WriteHeader(status)
		fmt.Fprintf(w, "<ErrorResponse><Error><Code>%s</Code><Message>no</Message></Error></ErrorResponse>", code)
	}))
	t.Cleanup(mock.Close)
	const role = "arn:aws:iam::123456789012:role/tiercel"
	dir := t.TempDir()
	profile := map[string]string{
		"web identity":  "role_arn = " + role + "\nweb_identity_token_file = " + dir + "/token",
		"missing token": "role_arn = " + role + "\nweb_identity_token_file = " + dir + "/missing",
		"role": "role_arn = " + role + "\nsource_profile = base\n" +
			"[profile base]\naws_access_key_id = key\naws_secret_access_key = secret",
		"process": "credential_process = false",
	}[source]
	require.NoError(t, os.WriteFile(filepath.Join(dir, "token"), []byte("token"), 0o600))
	require.NoError(t, os.WriteFile(filepath.Join(dir, "config"), []byte("[default]\n"+profile+"\n"), 0o600))
	t.Setenv("AWS_ACCESS_KEY_ID", "")
	t.Setenv("AWS_CONFIG_FILE", filepath.Join(dir, "config"))
	t.Setenv("AWS_ENDPOINT_URL_STS", mock.URL)
	t.Setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", mock.URL)
	t.Setenv("AWS_MAX_ATTEMPTS", "1")
	r.reopen()
}

func TestASourceOfCredentialsThatRefusesIsNotAnOutage(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		for _, c := range []struct {
			source  string
			status  int
			code    string
			refused bool
		}{
			{"web identity", 403, "AccessDenied", true},
			{"web identity", 400, "ExpiredTokenException", true},
			{"role", 403, "AccessDenied", true},
			{"container", 400, "AccessDeniedException", true},
			{"missing token", 500, "missing", true},
			{"process", 500, "credential_process", true},
			{"web identity", 400, "IDPCommunicationError", false},
			{"role", 400, "Throttling", false},
			{"role", 503, "ServiceUnavailable", false},
		} {
			t.Run(c.source+" "+c.code, func(t *testing.T) {
				r.useSource(t, c.source, c.status, c.code)
				_, err := Check(t.Context(), unretried{r.Bucket}, r.options)
				require.ErrorContains(t, err, "the source of the store's credentials")
				require.ErrorContains(t, err, c.code)
				require.Equal(t, c.refused, errors.Is(err, store.ErrDenied), err)
				require.Equal(t, !c.refused, errors.Is(err, store.ErrUnavailable), err)
				var health Health
				health.Checked(nil)
				health.Observe(err)
				require.ErrorIs(t, health.Err(), err, "status shows it, even after a check that passed")
			})
		}
		require.Zero(t, r.proxy.Total().Requests)
	})
}
