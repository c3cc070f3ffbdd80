package kernel

import "math"

const (
	// Tile is the number of tokens whose keys, or values, are stored contiguously. The layout of a key
	// tile is [dimension pair][Tile][2], and that of a value tile is [token pair][dimension][2].
	Tile = 16
	// MaxQueryCount is the maximum number of queries in one call of [Attention.Attend].
	MaxQueryCount = maxRowCount
	// MaxHeadSize is the maximum head dimension that the kernels support.
	MaxHeadSize = longSliceLength

	tilesPerGroup      = Panel / Tile // tiles scored per iteration
	lookaheadTileCount = 4            // tile table entries that a kernel reads after its last tile
)

// A Context is the keys and values of one sequence in one KV head.
type Context struct {
	Keys, Values []BF16  // the tiles of all sequences
	Tiles        []int32 // this sequence's tile indices in order, padded by [PadTiles]
}

// PadTiles appends the entries that kernels read past the end of the tile table.
func PadTiles(tiles []int32) []int32 {
	lastTile := tiles[len(tiles)-1]
	for range tilesPerGroup - 1 + lookaheadTileCount {
		tiles = append(tiles, lastTile)
	}
	return tiles
}

// Store writes the key and value of the token at position. Values are read in token pairs, so if
// isLastToken is set and position is even, the unwritten half of the pair is zeroed: a weight of zero
// would not cancel a NaN there.
func (c Context) Store(position int, key, value []BF16, isLastToken bool) {
	dim, slot := len(key), position%Tile
	tileOffset := int(c.Tiles[position/Tile]) * Tile * dim
	keys := c.Keys[tileOffset+2*slot : tileOffset+Tile*dim]
	for d := 0; d < dim; d += 2 {
		*(*[2]BF16)(keys[d*Tile:]) = [2]BF16(key[d:])
	}
	values, parity := c.Values[tileOffset+slot&^1*dim:][:2*dim], slot&1
	if isLastToken && parity == 0 {
		clear(values)
	}
	for d, element := range value {
		values[2*d+parity] = element
	}
}

// Attention holds the scratch buffers of one thread for computing attention.
type Attention struct {
	set           *Set
	dim           int
	scale         float32 // log₂e / √dim
	scores        []float32
	probabilities []BF16
	sums          []float32
}

// NewAttention returns a workspace for head dimension dim, which must be a multiple of Panel up to MaxHeadSize.
func (s *Set) NewAttention(dim int) *Attention {
	scale := float32(math.Log2E / math.Sqrt(float64(dim)))
	return &Attention{set: s, dim: dim, scale: scale, sums: make([]float32, maxRowCount*dim)}
}

// Attend writes to out[r] the attention output of row r of queries over the first lengths[r] tokens of
// kv. lengths must be ascending. A row's result is independent of the other rows: tokens beyond its
// length have a weight of exactly zero.
func (a *Attention) Attend(out [][]BF16, queries []BF16, lengths []int, kv Context) {
	kernels, dim, rowCount := a.set, a.dim, len(lengths)
	maxLength := lengths[rowCount-1]
	tileCount := RoundUp(maxLength, Panel) / Tile
	stride := tileCount*Tile + Stripe // one Stripe of padding avoids cache set conflicts between rows
	tileTable := kv.Tiles[:tileCount+lookaheadTileCount]
	a.scores, a.probabilities = Resize(a.scores, rowCount*stride), Resize(a.probabilities, rowCount*stride)

	kernels.computeScores(a.scores, stride, queries[:rowCount*dim], dim, rowCount, kv.Keys, tileTable[:tileCount])
	var totals [maxRowCount]float32
	for r, length := range lengths {
		row := a.scores[r*stride:][:RoundUp(maxLength, Stripe)]
		for i := length; i < len(row); i++ {
			row[i] = float32(math.Inf(-1))
		}
		totals[r] = kernels.computeSoftmax(a.probabilities[r*stride:], row, kernels.findMax(row), a.scale)
	}
	for d := 0; d < dim; d += Panel {
		kernels.accumulateValues(a.sums[d:], dim, a.probabilities, stride, rowCount, kv.Values[2*d:], tileTable, (maxLength+1)/2)
	}
	for r := range rowCount {
		kernels.scaleAndRound(out[r][:dim], a.sums[r*dim:][:dim], 1/totals[r])
	}
}
