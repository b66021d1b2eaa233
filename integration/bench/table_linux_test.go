package bench

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"
	"text/tabwriter"
)

// figures are the results of one run, by unit.
type figures map[string]float64

// side is one of the things that a row compares.
type side struct {
	name string
	run  func() figures
}

// table holds the figures of each side, one for each round.
type table map[string][]figures

// compare runs the sides in turn, each round starting with another, and prints
// each figure's median and range.
func compare(b *testing.B, rounds int, sides ...side) table {
	b.ReportMetric(0, "ns/op")
	t, loadBefore := table{}, loadAverage()
	for round := range rounds {
		for i := range sides {
			s := sides[(round+i)%len(sides)]
			t[s.name] = append(t[s.name], s.run())
		}
	}
	fmt.Printf("\n%s: median (least to most) of %d, scale %g, load average %s before\n", b.Name(), rounds, *scale, loadBefore)
	out := tabwriter.NewWriter(os.Stdout, 0, 0, 3, ' ', 0)
	all := figures{}
	for _, runs := range t {
		maps.Copy(all, runs[0])
	}
	units := slices.Sorted(maps.Keys(all))
	fmt.Fprintf(out, "\t%s\n", strings.Join(units, "\t"))
	for _, s := range sides {
		fmt.Fprint(out, s.name)
		for _, unit := range units {
			fmt.Fprint(out, "\t", spread(t.values(s.name, unit)))
		}
		fmt.Fprintln(out)
	}
	_ = out.Flush()
	return t
}

func (t table) values(side, unit string) (values []float64) {
	for _, run := range t[side] {
		if value, ok := run[unit]; ok {
			values = append(values, value)
		}
	}
	return values
}

// ratio prints how two sides compare, round by round.
func (t table) ratio(unit, ours, theirs string) {
	ratios := t.values(ours, unit)
	for i, value := range t.values(theirs, unit) {
		ratios[i] /= value
	}
	fmt.Printf("ratio of %s, %s to %s: %s\n", unit, ours, theirs, spread(ratios))
}

func spread(values []float64) string {
	if len(values) == 0 {
		return ""
	}
	if short(slices.Min(values)) == short(slices.Max(values)) {
		return short(values[0])
	}
	return fmt.Sprintf("%s (%s to %s)", short(percentile(values, 0.5)), short(slices.Min(values)), short(slices.Max(values)))
}

func short(value float64) string {
	if value >= 100 {
		return strconv.FormatFloat(value, 'f', 0, 64)
	}
	return strconv.FormatFloat(value, 'g', 3, 64)
}

func percentile(values []float64, share float64) float64 {
	sorted, at := slices.Sorted(slices.Values(values)), share*float64(len(values)-1)
	below := int(at)
	return sorted[below] + (at-float64(below))*(sorted[min(below+1, len(sorted)-1)]-sorted[below])
}
