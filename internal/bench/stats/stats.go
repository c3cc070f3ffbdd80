// Package stats computes the statistics that the benchmark commands report.
package stats

import (
	"slices"
	"time"
)

// ComputeQuantile returns the element at index ⌊q·len(values)⌋ of the sorted values,
// or 0 if values is empty. q must be in [0, 1). values is not modified.
func ComputeQuantile[T time.Duration | float64](values []T, q float64) T {
	if len(values) == 0 {
		return 0
	}
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)))]
}
