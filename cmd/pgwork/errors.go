package main

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"strings"

	"github.com/jackc/pgx/v5/pgconn"

	"github.com/pgwork/pgwork"
)

// usageError is a mistake in the command line or in the input.
type usageError struct{ error }

func usagef(format string, a ...any) error { return usageError{fmt.Errorf(format, a...)} }

const (
	exitFailure     = 1
	exitUsage       = 2
	exitNotFound    = 3
	exitConflict    = 4
	exitSchema      = 5
	exitUnhealthy   = 6
	exitInterrupted = 130
)

func exitCode(err error) int {
	_, misused := errors.AsType[usageError](err)
	switch {
	case err == nil:
		return 0
	case errors.Is(err, context.Canceled):
		return exitInterrupted
	case misused || errors.Is(err, pgwork.ErrInvalid):
		return exitUsage
	case errors.Is(err, pgwork.ErrNotFound):
		return exitNotFound
	case errors.Is(err, pgwork.ErrConflict):
		return exitConflict
	case errors.Is(err, pgwork.ErrSchema):
		return exitSchema
	case errors.Is(err, errUnhealthy):
		return exitUnhealthy
	}
	return exitFailure
}

// passwords matches the password in a connection string. An error quotes one that was given in the wrong place.
var passwords = regexp.MustCompile(`(?i)(://[^\s:/]*:).*(@)|(password\s*=\s*).*`)

// describe returns an error's message for the terminal.
func describe(err error) string {
	if errors.Is(err, context.Canceled) {
		return "interrupted"
	}
	text := passwords.ReplaceAllString(strings.ReplaceAll(err.Error(), "pgwork: ", ""), "${1}${3}xxxxx${2}")
	if _, ok := errors.AsType[*pgconn.ConnectError](err); ok {
		return safe(strings.Join(strings.Fields(text), " ")) +
			"\nThe database is named by --database-url or DATABASE_URL, or by PGHOST, PGUSER, PGDATABASE and the like."
	}
	return safe(text)
}
