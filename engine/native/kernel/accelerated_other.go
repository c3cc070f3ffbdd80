//go:build !amd64 && !arm64

package kernel

const weightZeroPoint = 0

func listAcceleratedSets() []*Set { return nil }
