package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/schollz/progressbar/v3"
	"github.com/urfave/cli/v3"
	"golang.org/x/term"
)

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

// newProgress returns a bar that counts jobs on standard error, if that is a terminal. A total of -1
// is unknown. Stop it with Finish, which clears it, before printing anything else.
func newProgress(cmd *cli.Command, doing string, total int64) *progressbar.ProgressBar {
	w := cmd.Root().ErrWriter
	if !isTerminal(w) {
		w = io.Discard
	}
	return progressbar.NewOptions64(total,
		progressbar.OptionSetWriter(w), progressbar.OptionSetDescription(doing), progressbar.OptionClearOnFinish(),
		progressbar.OptionShowCount(), progressbar.OptionThrottle(100*time.Millisecond), progressbar.OptionSetSpinnerChangeInterval(0))
}

// standardInput returns standard input as a reader that Ctrl-C interrupts.
func standardInput(ctx context.Context, cmd *cli.Command) io.ReadCloser {
	r, w := io.Pipe()
	context.AfterFunc(ctx, func() { w.CloseWithError(ctx.Err()) })
	go func() {
		_, err := io.Copy(w, cmd.Root().Reader)
		w.CloseWithError(err)
	}()
	return r
}

// confirm returns an error unless the answer is yes.
func confirm(ctx context.Context, cmd *cli.Command, question string) error {
	_, _ = fmt.Fprintf(cmd.Root().ErrWriter, "%s [y/N] ", question)
	in := standardInput(ctx, cmd)
	defer in.Close()
	answer, _ := bufio.NewReader(in).ReadString('\n')
	switch strings.ToLower(strings.TrimSpace(answer)) {
	case "y", "yes":
		return nil
	}
	return errors.Join(errors.New("nothing was changed"), ctx.Err())
}
