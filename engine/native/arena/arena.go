// Package arena allocates the engine's large arrays (weights and KV pages) outside the Go heap. On the
// heap they would count as live data, and the garbage collector would allow an equal amount of garbage
// before each cycle.
package arena

import (
	"fmt"
	"unsafe"

	"github.com/edsrzf/mmap-go"
)

const (
	hugePageBytes     = 2 << 20
	alignmentElements = 32 // one cache line
)

// An Arena is zeroed memory that the operating system commits on first access.
type Arena struct {
	mapping     mmap.MMap
	unallocated []uint16
}

// New maps an arena of elementCount 16-bit elements. Each array consumes [GetAlignedSize] of them.
func New(elementCount int) (*Arena, error) {
	mapping, err := mmap.MapRegion(nil, 2*elementCount+hugePageBytes, mmap.COPY, mmap.ANON, 0)
	if err != nil {
		return nil, fmt.Errorf("reserving %d MiB of memory: %w", 2*elementCount>>20, err)
	}
	preferHugePages(mapping)
	alignedOffset := -uintptr(unsafe.Pointer(&mapping[0])) % hugePageBytes
	return &Arena{mapping, unsafe.Slice((*uint16)(unsafe.Pointer(&mapping[alignedOffset])), elementCount)}, nil
}

// GetAlignedSize returns the arena elements that an array of elementCount consumes, including alignment padding.
func GetAlignedSize(elementCount int) int {
	return (elementCount + alignmentElements - 1) / alignmentElements * alignmentElements
}

// Allocate returns an array of elementCount elements, directly after the previous allocation.
func (a *Arena) Allocate(elementCount int) []uint16 {
	array := a.unallocated[:elementCount:elementCount]
	a.unallocated = a.unallocated[GetAlignedSize(elementCount):]
	return array
}

// SizeInBytes returns the size of the memory mapping.
func (a *Arena) SizeInBytes() int { return len(a.mapping) }

// Close unmaps the memory. Arrays from Allocate must not be used afterwards.
func (a *Arena) Close() {
	_ = a.mapping.Unmap() // fails only for an invalid mapping
}
