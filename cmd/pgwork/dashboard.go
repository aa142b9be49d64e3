package main

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/url"
	"os"
	"time"

	"github.com/urfave/cli/v3"

	"github.com/pgwork/pgwork"
	"github.com/pgwork/pgwork/admin"
	"github.com/pgwork/pgwork/dashboard"
)

const tokenVariable = "PGWORK_DASHBOARD_TOKEN"

func dashboardCommand() *cli.Command {
	return &cli.Command{
		Name:  "dashboard",
		Usage: "serve the web dashboard on this machine, behind a token",
		Description: `Prints the address to open, with a new token in it. To keep one token, put it in ` + tokenVariable + `.
It speaks plain HTTP, so it listens only on loopback: reach it from elsewhere through an SSH tunnel.`,
		ArgValidator: atMostArgs(0),
		Flags: []cli.Flag{
			&cli.StringFlag{Name: "listen", Value: "127.0.0.1:7878", Usage: "a loopback `HOST:PORT`; port 0 takes any free one"},
			&cli.BoolFlag{Name: "read-only", Usage: "hide and refuse every change"},
		},
		Action: withQueue(serveDashboard),
	}
}

func serveDashboard(ctx context.Context, cmd *cli.Command, q *pgwork.Queue) error {
	address := cmd.String("listen")
	if host, _, _ := net.SplitHostPort(address); host != "localhost" && !net.ParseIP(host).IsLoopback() {
		return usagef("--listen %q is not a loopback address and port, such as 127.0.0.1:7878", address)
	}
	given := os.Getenv(tokenVariable)
	token := cmp.Or(given, rand.Text())
	authorize, err := dashboard.Token(token)
	if err != nil {
		return usagef("%s: %w", tokenVariable, err)
	}
	handler, err := dashboard.New(q, dashboard.Options{
		Authorize: authorize, ReadOnly: cmd.Bool("read-only"), Logger: slog.New(slog.NewTextHandler(cmd.Root().ErrWriter, nil)),
	})
	if err != nil {
		return err
	}
	if _, err := admin.New(q).Workers(ctx); err != nil { // fail here, rather than in the browser
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	defer listener.Close()

	link := url.URL{Scheme: "http", Host: listener.Addr().String(), Path: "/", RawQuery: "token=" + token}
	if given != "" { // the user's own secret stays out of logs
		link.RawQuery = "token=$" + tokenVariable
	}
	if err := report(cmd, map[string]string{"url": link.String()}, "Open %s (Ctrl-C stops it).", link.String()); err != nil {
		return err
	}
	server := &http.Server{Handler: handler, ReadHeaderTimeout: 10 * time.Second}
	defer context.AfterFunc(ctx, func() { _ = server.Close() })()
	if err := server.Serve(listener); !errors.Is(err, http.ErrServerClosed) {
		return err
	}
	return nil
}
