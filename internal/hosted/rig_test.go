package hosted

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/store"
)

var errOutage = fmt.Errorf("injected: %w", store.ErrUnavailable)

func openSettings(t testing.TB, dataDir string, set ...string) *config.Live {
	static, err := config.Load(config.Sources{Set: append([]string{"data.dir=" + dataDir}, set...)})
	require.NoError(t, err)
	settings, err := config.OpenLive(static)
	require.NoError(t, err)
	return settings
}
