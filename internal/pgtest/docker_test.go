package pgtest

import (
	"context"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

func TestAProviderKeepsItsServerUntilClose(t *testing.T) {
	t.Parallel()
	stopped := filepath.Join(t.TempDir(), "stopped")
	ctx, cancel := context.WithCancel(t.Context())
	server, err := startProvider(ctx, exec.Command("sh", "-c", `echo the-url; read _; touch "$0"`, stopped))
	cancel() // the context bounds only the start
	require.NoError(t, err)
	require.Equal(t, "the-url", server.URL)
	require.NoFileExists(t, stopped)
	require.NoError(t, server.Close())
	require.FileExists(t, stopped)

	_, err = startProvider(t.Context(), exec.Command("sh", "-c", "exit 3"))
	require.ErrorContains(t, err, "exit status 3")
	_, err = startProvider(ctx, exec.Command("sh", "-c", "read _"))
	require.ErrorIs(t, err, context.Canceled)
}
