package cpu

import (
	"kvrelay/engine/native/kernel"
	"kvrelay/engine/native/paged"
)

// A batch is the chunks of one forward pass, with one row per token.
type batch struct {
	chunks      []paged.Chunk
	tiles       [][]int32 // per chunk, the indices of its KV tiles
	rows        []batchRow
	queryGroups []queryGroup
}

type batchRow struct{ chunkIndex, position int }

// A queryGroup is the queries of one chunk that one attention call computes. Per KV head, each row
// has HeadCount / KVHeadCount queries, numbered consecutively across the batch.
type queryGroup struct {
	chunkIndex             int
	firstQuery, queryCount int
	position               int // of the token of firstQuery
	outputRow              int // that token's row in the attention output
}

func (b *batch) setChunks(chunks []paged.Chunk, cache *paged.Cache) {
	b.chunks, b.rows, b.tiles = chunks, b.rows[:0], kernel.Resize(b.tiles, len(chunks))
	for i, chunk := range chunks {
		end := chunk.Start + len(chunk.Tokens)
		for position := chunk.Start; position < end; position++ {
			b.rows = append(b.rows, batchRow{i, position})
		}
		tiles := b.tiles[i][:0]
		for position, blockSize := 0, cache.Shape.Tokens; position < end; position += kernel.Tile {
			offset := cache.Keys.Offset(0, 0, chunk.Pages[position/blockSize], position%blockSize, 0) // a tile of values has the same offset
			tiles = append(tiles, int32(offset/(kernel.Tile*cache.Shape.HeadSize)))
		}
		b.tiles[i] = kernel.PadTiles(tiles)
	}
}

// buildQueryGroups partitions the queries of all rows into groups. With isLogitRowsOnly, it
// includes only the rows that need logits, and numbers their output rows consecutively.
func (b *batch) buildQueryGroups(queriesPerRow int, isLogitRowsOnly bool) {
	b.queryGroups = b.queryGroups[:0]
	endRow, outputRowCount := 0, 0
	for i, chunk := range b.chunks {
		endRow += len(chunk.Tokens)
		rowCount := len(chunk.Tokens)
		if isLogitRowsOnly {
			rowCount = chunk.LogitCount
		}
		for query := 0; query < rowCount*queriesPerRow; query += kernel.MaxQueryCount {
			b.queryGroups = append(b.queryGroups, queryGroup{
				chunkIndex: i, firstQuery: (endRow-rowCount)*queriesPerRow + query, queryCount: min(kernel.MaxQueryCount, rowCount*queriesPerRow-query),
				position: chunk.Start + len(chunk.Tokens) - rowCount + query/queriesPerRow, outputRow: outputRowCount + query/queriesPerRow,
			})
		}
		outputRowCount += rowCount
	}
}

// keepLogitRows removes the rows that need no logits from b.rows and from hiddenStates.
func (b *batch) keepLogitRows(hiddenStates []float32, width int) {
	keptCount := 0
	for i, row := range b.rows {
		if chunk := &b.chunks[row.chunkIndex]; row.position >= chunk.Start+len(chunk.Tokens)-chunk.LogitCount {
			b.rows[keptCount] = row
			copy(getRow(hiddenStates, keptCount, width), getRow(hiddenStates, i, width))
			keptCount++
		}
	}
	b.rows = b.rows[:keptCount]
}

// getRow returns row i of a row-major matrix with width columns.
func getRow[T any](matrix []T, i, width int) []T { return matrix[i*width:][:width] }
