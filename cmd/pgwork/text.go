package main

import (
	"fmt"
	"strconv"
	"strings"
	"time"
	"unicode"
	"unicode/utf8"
)

// isTerminalControl reports whether a character could move the cursor, start an escape sequence or reorder text.
func isTerminalControl(r rune) bool {
	return unicode.IsControl(r) || r > unicode.MaxLatin1 && unicode.In(r, unicode.Bidi_Control, unicode.Zl, unicode.Zp)
}

func escapeWith(text string, escape func(rune) string) string {
	if utf8.ValidString(text) && !strings.ContainsFunc(text, isTerminalControl) {
		return text
	}
	var b strings.Builder
	for _, r := range text {
		if isTerminalControl(r) {
			b.WriteString(escape(r))
		} else {
			b.WriteRune(r)
		}
	}
	return b.String()
}

// safe makes any text one line that a terminal only displays. Text from a job or a file must pass
// through it, as it does in report and printList.
func safe(text string) string {
	return escapeWith(text, func(r rune) string { return strings.Trim(strconv.QuoteRuneToASCII(r), "'") })
}

func shorten(text string, runes int) string {
	if short := fmt.Sprintf("%.*s", runes, text); short != text {
		return short + "…"
	}
	return text
}

const timestampLayout = "2006-01-02 15:04:05 MST"

func timestamp(t time.Time) string {
	if t.IsZero() {
		return ""
	}
	return t.Local().Format(timestampLayout)
}

func nonzero[N int | int64](n N) string {
	if n == 0 {
		return ""
	}
	return fmt.Sprint(n)
}

func plural[N int | int64](n N, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprintf("%d %s", n, noun)
}
