package redis

import (
	"slices"
	"testing"
)

func TestPipelinesAreBoundedInBytesAndKeys(t *testing.T) {
	getEndIndices := func(b batch) (endIndices []int) {
		for endIndex := 0; endIndex < b.keyCount; {
			endIndex, _ = b.findPipelineEnd(endIndex)
			endIndices = append(endIndices, endIndex)
		}
		return endIndices
	}
	sizes := []int{900 << 10, 900 << 10, 900 << 10, 5 << 20, 0, 0}
	if actual := getEndIndices(batch{keyCount: len(sizes), getValueSize: func(i int) int { return sizes[i] }}); !slices.Equal(actual, []int{2, 3, 4, 6}) {
		t.Errorf("with values: actual end indices %v, expected [2 3 4 6]", actual)
	}
	if actual := getEndIndices(batch{keyCount: 2500}); !slices.Equal(actual, []int{1024, 2048, 2500}) {
		t.Errorf("without values: actual end indices %v, expected [1024 2048 2500]", actual)
	}
}
