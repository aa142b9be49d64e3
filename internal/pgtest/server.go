// Package pgtest finds or starts PostgreSQL for tests, examples and benchmarks, and puts
// faults and a pooler in front of it.
//
// A test package calls [Main] from TestMain, and each test takes a [Database] of its own.
// A test that stops its server or changes its settings takes a [Cluster] instead.
// Whatever this package starts ends with the calling process, however that ends.
package pgtest

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net/url"
	"os"
	"strings"

	"github.com/jackc/pgx/v5"
)

// Server is something that speaks PostgreSQL's protocol at a URL.
type Server struct {
	// URL connects as a role that may create databases and roles.
	URL string

	close   func() error
	cluster *cluster // nil unless made by Start or Standby
}

// Find returns the server at DATABASE_URL; else a container, where Docker answers and
// PGWORK_PG_BIN doesn't ask for particular binaries; else a cluster from [Start].
func Find(ctx context.Context) (*Server, error) {
	if dbURL := os.Getenv("DATABASE_URL"); dbURL != "" {
		if _, err := parseURL(dbURL); err != nil {
			return nil, fmt.Errorf("DATABASE_URL: %w", err)
		}
		if err := execSQL(ctx, dbURL, "select"); err != nil {
			return nil, fmt.Errorf("DATABASE_URL: %w", err)
		}
		return &Server{URL: dbURL, close: func() error { return nil }}, nil
	}
	if os.Getenv("PGWORK_PG_BIN") == "" && dockerAnswers(ctx) {
		return startContainer(ctx)
	}
	return Start(ctx, Config{})
}

// Close stops and removes whatever was started for s. It may be called again.
func (s *Server) Close() error {
	closeOnce := s.close
	s.close = func() error { return nil }
	return closeOnce()
}

// CreateDatabase makes an empty database. Dropping it ends its sessions.
func (s *Server) CreateDatabase(ctx context.Context) (dbURL string, drop func() error, err error) {
	u, err := parseURL(s.URL)
	if err != nil {
		return "", nil, err
	}
	name := "pgwork_" + strings.ToLower(rand.Text()[:12])
	if err := execSQL(ctx, s.URL, "create database "+name+" template template0"); err != nil {
		return "", nil, err
	}
	u.Path = "/" + name
	return u.String(), func() error {
		return execSQL(context.WithoutCancel(ctx), s.URL, "drop database if exists "+name+" with (force)")
	}, nil
}

func parseURL(dbURL string) (*url.URL, error) {
	u, err := url.Parse(dbURL)
	if err != nil || (u.Scheme != "postgres" && u.Scheme != "postgresql") {
		// The parser's error would repeat the password.
		return nil, errors.New("want a URL such as postgres://user:password@host:5432/database")
	}
	return u, nil
}

// viaLoopback returns dbURL as reached, without TLS, through a listener at addr.
func viaLoopback(dbURL, addr string) (string, error) {
	u, err := parseURL(dbURL)
	if err != nil {
		return "", err
	}
	query := u.Query()
	query.Del("host")
	query.Del("port")
	query.Set("sslmode", "disable")
	u.Host, u.RawQuery = addr, strings.ReplaceAll(query.Encode(), "+", "%20")
	return u.String(), nil
}

// execSQL runs statements one by one on a connection of their own.
func execSQL(ctx context.Context, dbURL string, statements ...string) error {
	ctx, cancel := context.WithTimeout(ctx, waitTimeout)
	defer cancel()
	conn, err := pgx.Connect(ctx, dbURL)
	if err != nil {
		return err
	}
	defer conn.Close(ctx)
	for _, sql := range statements {
		if _, err := conn.Exec(ctx, sql); err != nil {
			return fmt.Errorf("%s: %w", sql, err)
		}
	}
	return nil
}
