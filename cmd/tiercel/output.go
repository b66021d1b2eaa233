package main

import (
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
	"golang.org/x/term"
)

func isTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}

func isControl(r rune) bool {
	return unicode.In(r, unicode.Cc, unicode.Zl, unicode.Zp, unicode.Bidi_Control)
}

// printable escapes control characters, which a terminal would act on, and bytes that are not UTF-8.
func printable(text string) string {
	var out strings.Builder
	for len(text) > 0 {
		r, width := utf8.DecodeRuneInString(text)
		if r == utf8.RuneError && width == 1 || isControl(r) {
			quoted := strconv.Quote(text[:width])
			out.WriteString(quoted[1 : len(quoted)-1])
		} else {
			out.WriteString(text[:width])
		}
		text = text[width:]
	}
	return out.String()
}

// printLine writes exactly one line: line breaks and other control characters in the arguments are escaped.
func printLine(w io.Writer, format string, args ...any) error {
	_, err := fmt.Fprintln(w, printable(fmt.Sprintf(format, args...)))
	return err
}

// note prints a warning or a remark to stderr.
func note(cmd *cobra.Command, format string, args ...any) {
	_ = printLine(cmd.ErrOrStderr(), "tiercel: "+format, args...)
}

// columns aligns rows. Flush reports a failed write.
type columns struct{ *tabwriter.Writer }

func newColumns(w io.Writer) columns { return columns{tabwriter.NewWriter(w, 0, 0, 2, ' ', 0)} }

func (c columns) row(cells ...any) {
	texts := make([]string, len(cells))
	for i, cell := range cells {
		texts[i] = printable(fmt.Sprint(cell))
	}
	fmt.Fprintln(c, strings.Join(texts, "\t"))
}

func humanBytes(n int64) string { return humanize.IBytes(uint64(max(n, 0))) }

func humanTime(unixMs int64) string {
	if unixMs < 0 {
		return "-"
	}
	return time.UnixMilli(unixMs).UTC().Format(time.RFC3339)
}

func counted(n int64, noun string) string {
	if n != 1 {
		noun += "s"
	}
	return fmt.Sprint(n, " ", noun)
}

func yesNo(holds bool) string {
	if holds {
		return "yes"
	}
	return "no"
}
