package store

import (
	"fmt"
	"strings"
	"unicode"
	"unicode/utf16"
)

// encoding says what a worker's text needs in a database or on a connection that isn't UTF8.
type encoding struct {
	// foreign says that text arrives in an encoding other than UTF-8. See from_any_client.
	foreign bool
	// maxRune is the highest character that is sure to be stored.
	maxRune rune
}

// queueEncoding reads it. Under one encoding of single bytes at both ends, any UTF-8 passes unconverted.
func (w *Worker) queueEncoding(tx *pipeline) {
	tx.queue(`select client not in ('UTF8', 'SQL_ASCII'),
		case when 'SQL_ASCII' in (client, server) then $1::integer
		     when client = server and (client = 'UTF8' or pg_catalog.pg_encoding_max_length(pg_catalog.pg_char_to_encoding(client)) = 1) then $1
		     when client = 'UTF8' and server = 'LATIN1' then $2
		     else $3 end
		from pg_catalog.pg_client_encoding() client, pg_catalog.getdatabaseencoding() server`,
		unicode.MaxRune, unicode.MaxLatin1, unicode.MaxASCII).QueryRow(into(&w.encoding.foreign, &w.encoding.maxRune))
}

// column returns the expression that reads a column as UTF-8.
func (e encoding) column(name string) string {
	if e.foreign {
		return "pgwork.from_any_client(" + name + "::text)"
	}
	return name
}

// escape writes the characters that the database might refuse as JSON does. That leaves a JSON value
// the same, and any other text readable.
func (e encoding) escape(text string) string {
	if e.maxRune == unicode.MaxRune {
		return text
	}
	var b strings.Builder
	for _, r := range text {
		if r <= e.maxRune {
			b.WriteRune(r)
			continue
		}
		for _, unit := range utf16.AppendRune(nil, r) {
			fmt.Fprintf(&b, `\u%04x`, unit)
		}
	}
	return b.String()
}
