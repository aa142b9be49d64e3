package otelpgwork

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"go.opentelemetry.io/otel/codes"
	semconv "go.opentelemetry.io/otel/semconv/v1.45.0"
	"go.opentelemetry.io/otel/trace"

	"github.com/pgwork/pgwork"
)

// errorType sorts errors into a few kinds, for error.type. A success or a snooze has none.
func errorType(err error) string {
	if err == nil || snoozed(err) {
		return ""
	}
	switch _, permanent := errors.AsType[*pgwork.PermanentError](err); {
	case permanent:
		return "permanent"
	case errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	case errors.Is(err, pgwork.ErrClaimLost):
		return "claim_lost"
	case errors.Is(err, context.Canceled):
		return "canceled"
	case errors.Is(err, pgwork.ErrInvalid):
		return "invalid"
	}
	return semconv.ErrorTypeOther.Value.AsString()
}

func snoozed(err error) bool {
	_, ok := errors.AsType[*pgwork.SnoozeError](err)
	return ok
}

func markFailed(span trace.Span, err error, failure string) {
	if failure != "" && span.IsRecording() {
		span.SetAttributes(semconv.ErrorTypeKey.String(failure))
		span.SetStatus(codes.Error, strings.ToValidUTF8(fmt.Sprintf("%.1024v", err), "\uFFFD"))
	}
}
