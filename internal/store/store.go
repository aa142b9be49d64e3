// Package store calls the functions of the schema. It holds no policy.
package store

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// ErrSchema says that the database's schema is not one that this release can use.
var ErrSchema = errors.New("pgwork: the schema is missing or of the wrong version")

// DB runs one statement that returns one row.
type DB interface {
	QueryRow(ctx context.Context, sql string, args ...any) pgx.Row
}

// Schema is the name of a queue's schema.
type Schema string

// SQL puts the quoted name in place of each "pgwork." in a statement.
func (s Schema) SQL(statement string) string {
	return strings.ReplaceAll(statement, "pgwork.", pgx.Identifier{string(s)}.Sanitize()+".")
}

// Explain adds the cure to an error that a missing schema or grant, or a pooler, caused. It keeps the cause.
func (s Schema) Explain(err error) error {
	switch {
	case err == nil || errors.Is(err, ErrSchema):
		return err
	case HasCode(err, codeNoSchema, codeNoFunction, codeNoTable):
		return fmt.Errorf("%w: run Migrate, or \"pgwork migrate\", for schema %q: %w", ErrSchema, string(s), err)
	case HasCode(err, codeNoStatement, codeStatementExists):
		return fmt.Errorf("pgwork: behind a transaction pooler, add default_query_exec_mode=exec to the connection "+
			"string, or set the pooler's max_prepared_statements: %w", err)
	case HasCode(err, codeNoPrivilege):
		return fmt.Errorf("pgwork: this role lacks a grant on schema %q (see \"Roles\" in docs/production.md): %w", string(s), err)
	}
	return err
}

// NeedsRepair reports whether an error will recur until someone mends the schema or its grants.
func NeedsRepair(err error) bool {
	return errors.Is(err, ErrSchema) || HasCode(err, codeNoSchema, codeNoFunction, codeNoTable, codeNoPrivilege)
}

// Locked reports whether a statement gave way to another transaction's lock.
func Locked(err error) bool { return HasCode(err, codeLockTimeout, codeDeadlock) }

// Refused reports whether the database will never take a statement's arguments.
func Refused(err error) bool { return HasCode(err, classBadData, classConstraint, codeTooDeep) }

// overOwnLimit reports whether a role's or a database's own limit refused a connection, and not the server's.
func overOwnLimit(err error) bool {
	pgErr, ok := errors.AsType[*pgconn.PgError](err)
	return ok && pgErr.Code == codeTooManyConnections && (pgErr.Routine == "InitializeSessionUserId" || pgErr.Routine == "CheckMyDatabase")
}

// loginRefused reports whether the server knows no such role, password or database. PgBouncer has one
// code for all of its errors, passing ones too, so only its words tell.
func loginRefused(err error) bool {
	_, connecting := errors.AsType[*pgconn.ConnectError](err)
	return HasCode(err, classLogin, codeNoDatabase) ||
		connecting && HasCode(err, codeProtocol) && poolerRefusal.MatchString(err.Error())
}

var poolerRefusal = regexp.MustCompile(`(?i)authentication failed|auth failed|login rejected|no such (user|database)|database ".*" does not exist`)

// SQLSTATEs, and classes of them.
const (
	codeNoSchema           = "3F000"
	codeNoDatabase         = "3D000"
	codeNoFunction         = "42883"
	codeNoTable            = "42P01"
	codeNoPrivilege        = "42501"
	codeNoStatement        = "26000"
	codeStatementExists    = "42P05"
	codeLockTimeout        = "55P03"
	codeDeadlock           = "40P01"
	codeTooDeep            = "54001"
	codeTooManyConnections = "53300"
	codeProtocol           = "08P01"
	classBadData           = "22"
	classConstraint        = "23"
	classLogin             = "28"
)

// serverError is an error from PostgreSQL, as pgx and lib/pq both report one.
type serverError interface {
	error
	SQLState() string
}

// HasCode reports whether err is PostgreSQL's, with a SQLSTATE that starts with one of these.
func HasCode(err error, prefixes ...string) bool {
	pgErr, ok := errors.AsType[serverError](err)
	return ok && slices.ContainsFunc(prefixes, func(p string) bool { return strings.HasPrefix(pgErr.SQLState(), p) })
}

// column projects rows onto one of their fields.
func column[R, V any](rows []R, field func(R) V) []V {
	values := make([]V, len(rows))
	for i, row := range rows {
		values[i] = field(row)
	}
	return values
}

func nullIfZero[V comparable](v V) *V {
	var zero V
	if v == zero {
		return nil
	}
	return &v
}
