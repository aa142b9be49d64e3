package history_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/pgwork/pgwork/test/torture/history"
)

func TestALogCutAnywhereKeepsItsWholeEvents(t *testing.T) {
	dir := t.TempDir()
	log, err := history.Create(dir, 7)
	require.NoError(t, err)
	path := filepath.Join(dir, "7.jsonl")
	log.Add(history.Event{Kind: history.Ack, Tx: 1})
	first, err := os.Stat(path)
	require.NoError(t, err)
	log.Add(history.Event{Kind: history.Ack, Tx: 2})
	both, err := os.Stat(path)
	require.NoError(t, err)
	require.NoError(t, log.Close())

	for size := both.Size(); size >= first.Size(); size-- {
		require.NoError(t, os.Truncate(path, size))
		var txs []int64
		require.NoError(t, history.Read(dir, func(e history.Event) { txs = append(txs, e.Tx) }))
		if size == both.Size() {
			require.Equal(t, []int64{1, 2}, txs)
		} else {
			require.Equal(t, []int64{1}, txs)
		}
	}
}

func TestDamageInsideALogIsAnError(t *testing.T) {
	dir := t.TempDir()
	require.NoError(t, os.WriteFile(filepath.Join(dir, "1.jsonl"), []byte("{}\n{\"kind\n{}\n"), 0o600))
	require.ErrorContains(t, history.Read(dir, func(history.Event) {}), "1.jsonl:2")
}
