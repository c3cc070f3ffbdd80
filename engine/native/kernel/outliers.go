package kernel

// AVX2's VPMADDUBSW multiplies twice as many values as the instructions that cannot saturate. It adds
// the products of two adjacent inputs in an int16. A stored weight is at most 255, so that sum
// fits if the two inputs add up to at most 128 in magnitude. After the Hadamard transform, nearly
// all pairs do. Each other pair gives its second input to a sparse row, which is multiplied separately.
// Both products are exact integers, so their sum equals the portable kernel's result.

// extractOutliers zeroes the second input of each pair of row whose sum is outside [-128, 127], and
// appends those inputs to outliers. An outlier covers two elements of row: they are its upper half,
// and its lower half is the index of their weights in a panel. len(row) must be a multiple of 4.
func extractOutliers(outliers []uint64, row []uint16) []uint64 {
	const lanes = 0x0001_0001_0001_0001 // a word has one pair in each 16-bit lane
	for i := 0; i+4 <= len(row); i += 4 {
		pairs := (*[4]uint16)(row[i:])
		word := uint64(pairs[0]) | uint64(pairs[1])<<16 | uint64(pairs[2])<<32 | uint64(pairs[3])<<48
		biased := word ^ 0x8080*lanes // adds 128 to each input
		// A lane holds its pair's sum plus 384, so bit 8 is set exactly if that sum is in range.
		outlierLanes := ^(biased&(0xff*lanes) + biased>>8&(0xff*lanes) + 128*lanes) >> 8 & lanes
		if outlierLanes == 0 {
			continue
		}
		removed := word & (outlierLanes * 0xff00)
		for k := 0; k < len(pairs); k, removed = k+2, removed>>32 {
			if uint32(removed) != 0 {
				outliers = append(outliers, removed<<32|uint64((i+k)*Panel))
				pairs[k], pairs[k+1] = pairs[k]^uint16(removed), pairs[k+1]^uint16(removed>>16)
			}
		}
	}
	return outliers
}
