package kernel

// The int8 matrix multiplication uses one scale per weight row and one per token. With one scale, a
// few outliers would reduce the precision of all other values, so both operands first pass through the
// same Hadamard transform. It preserves their dot product up to a constant factor and distributes each
// outlier over hadamardSize elements. The sum over all inputs is then one exact integer.

// Int8Rows holds the quantized inputs of a matrix multiplication, one row per token.
type Int8Rows struct {
	isGrouped     bool // the rows have the layout for [Int4] weights
	width         int
	data          []uint16
	scales        []float32
	zeroPointSums []int32    // per row, the contribution of weightZeroPoint to each sum
	outliers      [][]uint64 // per row, the inputs that [extractOutliers] has removed from data
	outlierBuffer []uint64   // width/2 elements per row
}

// Resize sets the shape to rowCount rows of inputs of matrix. The contents are unspecified afterwards.
func (r *Int8Rows) Resize(rowCount int, matrix *Matrix) {
	r.isGrouped, r.width = matrix.quantization == Int4, matrix.width
	if r.isGrouped {
		r.width = countGroups(matrix.inputCount) * int4InputGroupSize
	}
	r.data = Resize(r.data, rowCount*r.width)
	r.scales = Resize(r.scales, rowCount)
	r.zeroPointSums = Resize(r.zeroPointSums, rowCount)
	r.outliers, r.outlierBuffer = Resize(r.outliers, rowCount), Resize(r.outlierBuffer, len(r.data)/2)
}

func (r *Int8Rows) getRow(rowIndex int) []uint16 { return r.data[rowIndex*r.width:][:r.width] }

// A Quantizer holds the scratch buffers of one thread for quantization.
type Quantizer struct {
	set         *Set
	padded      []BF16
	transformed []float32
	row         []uint16
	sums        []int32

	groupScales, groupErrors [2 * scalesPerSign]float32
}

// NewQuantizer returns a quantizer whose buffers grow on demand.
func (s *Set) NewQuantizer() *Quantizer { return &Quantizer{set: s} }

// transformRow returns the Hadamard transform of x, in a scratch buffer, and its maximum magnitude.
func (q *Quantizer) transformRow(x []BF16) (transformed []float32, maxMagnitude float32) {
	if len(x)%hadamardSize != 0 {
		q.padded = Resize(q.padded, RoundUp(len(x), hadamardSize))
		clear(q.padded[copy(q.padded, x):])
		x = q.padded
	}
	q.transformed = Resize(q.transformed, len(x))
	return q.transformed, max(q.set.applyHadamard(q.transformed, x), 0x1p-56) // only an all-zero row is below this minimum
}

// SetInputs quantizes x into row rowIndex of a.
func (q *Quantizer) SetInputs(a *Int8Rows, rowIndex int, x []BF16) {
	transformed, maxMagnitude := q.transformRow(x)
	if a.isGrouped {
		q.setInt4Inputs(a.getRow(rowIndex), transformed, 127/maxMagnitude)
		a.zeroPointSums[rowIndex] = 0
	} else {
		q.setInt8Inputs(a, rowIndex, transformed, 127/maxMagnitude)
	}
	a.scales[rowIndex] = maxMagnitude / 127
}

// setInt8Inputs writes x*scale to row rowIndex of a.
func (q *Quantizer) setInt8Inputs(a *Int8Rows, rowIndex int, x []float32, scale float32) {
	a.zeroPointSums[rowIndex] = weightZeroPoint * int32(q.set.quantizeToInt8(a.getRow(rowIndex), x, scale))
	if q.set.multiplyOutliers != nil {
		a.outliers[rowIndex] = extractOutliers(a.outlierBuffer[rowIndex*a.width/2:][:0], a.getRow(rowIndex))
	}
}

// SetRow stores weights as row outputIndex of matrix, quantizing them if matrix is quantized. Each row
// must be set only once. Rows of different stripes may be set concurrently.
func (q *Quantizer) SetRow(matrix *Matrix, outputIndex int, weights []BF16) {
	if !matrix.IsQuantized() {
		matrix.setRow(outputIndex, weights)
		return
	}
	setRow := q.setInt8Row
	if matrix.quantization == Int4 {
		setRow = q.setInt4Row
	}
	transformed, maxMagnitude := q.transformRow(weights)
	// The two transforms scale a dot product by hadamardSize.
	matrix.scales[outputIndex] = setRow(matrix, outputIndex, transformed, maxMagnitude) / hadamardSize
}

// setInt8Row quantizes x into row outputIndex of matrix, and returns the row's scale.
func (q *Quantizer) setInt8Row(matrix *Matrix, outputIndex int, x []float32, maxMagnitude float32) float32 {
	q.row = Resize(q.row, matrix.width)
	q.set.quantizeToInt8(q.row, x, 127/maxMagnitude)
	for i := range q.row {
		q.row[i] ^= packedZeroPoints
	}
	matrix.setRow(outputIndex, q.row)
	return maxMagnitude / 127
}

// dequantizeRow is the inverse of SetRow for [Int8], up to rounding error.
func (m *Matrix) dequantizeRow(dst []float32, outputIndex int) {
	column := m.getColumn(outputIndex)
	for start := 0; start < m.inputCount; start += hadamardSize {
		var transformed [hadamardSize]float32
		for i := range hadamardSize / 2 {
			k := start/2 + i
			lo, hi := unpackInt8Pair(column[k&^1*Panel+k&1] ^ packedZeroPoints)
			transformed[2*i], transformed[2*i+1] = float32(lo), float32(hi)
		}
		transformHadamardBlock(&transformed)
		for i := range min(hadamardSize, m.inputCount-start) {
			dst[start+i] = transformed[getHadamardIndex(i)] * m.scales[outputIndex]
		}
	}
}

// Mul is [Set.Mul] for a quantized matrix and rowCount rows of a, starting at firstRow. If
// shouldAccumulate is set, each complete dot product is added to its element of c.
func (q *Quantizer) Mul(c []float32, stride int, a *Int8Rows, firstRow, rowCount int, matrix *Matrix, panelIndex int, shouldAccumulate bool) {
	q.sums = Resize(q.sums, rowCount*Panel)
	if rows := a.data[firstRow*a.width:][:rowCount*a.width]; a.isGrouped {
		q.set.multiplyInt4(q.sums, rows, a.width, matrix.getPanel(panelIndex))
	} else {
		multiplyInSlices(q.set.multiplyPanelInt8, q.set.singleRowPrefetchOffset, q.sums, Panel, rows, matrix, panelIndex, false)
		weights := matrix.getPanel(panelIndex)
		for r, outliers := range a.outliers[firstRow:][:rowCount] {
			if len(outliers) > 0 {
				q.set.multiplyOutliers(q.sums[r*Panel:], outliers, weights)
			}
		}
	}
	q.set.rescaleSums(c[:(rowCount-1)*stride+Panel], stride, q.sums, a.zeroPointSums[firstRow:][:rowCount],
		a.scales[firstRow:][:rowCount], matrix.scales[panelIndex*Panel:][:Panel], shouldAccumulate)
}
