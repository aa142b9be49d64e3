package main

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/pgwork/pgwork/internal/bounds"
)

func TestALongLineIsMeasuredAsItWouldBeStored(t *testing.T) {
	t.Parallel()
	parents := strings.Repeat("1,", bounds.MaxParents-1) + "1"
	assert.NoError(t, checkLineSize([]byte(`{"after":[`+parents+`],"after_finished":[]}`)))
	assert.ErrorContains(t, checkLineSize([]byte(`{"after":[`+parents+`],"After_Finished":[2]}`)), "1000001 parents")

	escapes := strings.Repeat("<", (bounds.MaxPayloadBytes-4)/6)
	assert.NoError(t, checkLineSize([]byte(`{"payload":[ "`+escapes+`" ]}`)))
	assert.ErrorContains(t, checkLineSize([]byte(`{"payload":[ "x`+escapes+`" ]}`)), "16777217 bytes")
}
