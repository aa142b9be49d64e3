// Command container starts PostgreSQL in Docker for package pgtest. It prints the server's URL, and
// removes the container when its standard input ends.
//
// It is a program in a module of its own because whatever a package's tests import lands in the
// go.sum of everyone who imports that package, and testcontainers brings some fifty modules.
//
// Its arguments are passed to the server.
package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log"
	"os"

	"github.com/testcontainers/testcontainers-go"
	"github.com/testcontainers/testcontainers-go/modules/postgres"
)

func main() {
	if err := run(context.Background()); err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context) (err error) {
	container, err := postgres.Run(ctx, "postgres:18-alpine", testcontainers.WithCmdArgs(os.Args[1:]...), postgres.BasicWaitStrategies())
	defer func() { err = errors.Join(err, testcontainers.TerminateContainer(container)) }()
	if err != nil {
		return err
	}
	dbURL, err := container.ConnectionString(ctx, "sslmode=disable")
	if err != nil {
		return err
	}
	fmt.Println(dbURL)
	_, err = io.Copy(io.Discard, os.Stdin)
	return err
}
