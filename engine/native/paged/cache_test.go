package paged

import (
	"encoding/binary"
	"slices"
	"testing"

	"kvrelay/kvstore"
)

// testedPage is in the last page group of the packed layout, which is not full.
const pageCount, testedPage = 35, 33

// An offsetFormula computes an element's offset in one layout, independently of newOffsets.
type offsetFormula func(shape kvstore.Shape, layer, head, page, token, dim int) int

func computeTokenMajorOffset(shape kvstore.Shape, layer, head, page, token, dim int) int {
	return (((layer*pageCount+page)*shape.Tokens+token)*shape.Heads+head)*shape.HeadSize + dim
}

func computeHeadMajorOffset(shape kvstore.Shape, layer, head, page, token, dim int) int {
	return (((layer*pageCount+page)*shape.Heads+head)*shape.Tokens+token)*shape.HeadSize + dim
}

func computePackedPageIndex(shape kvstore.Shape, layer, head, page int) int {
	pagesPerGroup := 512 / shape.Tokens
	return ((page/pagesPerGroup*shape.Layers+layer)*shape.Heads+head)*pagesPerGroup + page%pagesPerGroup
}

func computePackedKeyOffset(shape kvstore.Shape, layer, head, page, token, dim int) int {
	return (computePackedPageIndex(shape, layer, head, page)*shape.Tokens+token/16*16)*shape.HeadSize + dim/2*32 + token%16*2 + dim%2
}

func computePackedValueOffset(shape kvstore.Shape, layer, head, page, token, dim int) int {
	return (computePackedPageIndex(shape, layer, head, page)*shape.Tokens+token/2*2)*shape.HeadSize + dim*2 + token%2
}

func newPlainLayout(order ...Axis) (layout Layout) {
	for _, axis := range order {
		layout.Keys = append(layout.Keys, Dimension{Axis: axis})
	}
	return Layout{layout.Keys, layout.Keys}
}

func allocateElements(elementCount int) []uint16 { return make([]uint16, elementCount) }

func TestImportWritesEachElementAtItsOffsetAndExportRestoresThePayload(t *testing.T) {
	for _, shape := range []kvstore.Shape{
		{DType: kvstore.BF16, Layers: 2, Heads: 3, Tokens: 32, HeadSize: 64},
		{DType: kvstore.BF16, Layers: 2, Heads: 16, Tokens: 16, HeadSize: 16},
	} {
		for name, testCase := range map[string]struct {
			layout   Layout
			formulas [2]offsetFormula
		}{
			"token-major": {newPlainLayout(Layer, Page, Token, Head, Dim), [2]offsetFormula{computeTokenMajorOffset, computeTokenMajorOffset}},
			"head-major":  {newPlainLayout(Layer, Page, Head, Token, Dim), [2]offsetFormula{computeHeadMajorOffset, computeHeadMajorOffset}},
			"packed":      {NewPackedLayout(shape.Tokens), [2]offsetFormula{computePackedKeyOffset, computePackedValueOffset}},
		} {
			cache := New(shape, pageCount, testCase.layout, allocateElements)
			expected := [2][]uint16{allocateElements(len(cache.Keys.Data)), allocateElements(len(cache.Values.Data))}
			var payload []byte
			for elementIndex := range 2 * shape.Layers * shape.Heads * shape.Tokens * shape.HeadSize {
				vectorIndex := elementIndex / shape.HeadSize
				token, head, tensorIndex, layer := vectorIndex%shape.Tokens, vectorIndex/shape.Tokens%shape.Heads, vectorIndex/shape.Tokens/shape.Heads%2, vectorIndex/shape.Tokens/shape.Heads/2
				payload = binary.LittleEndian.AppendUint16(payload, uint16(elementIndex+1))
				expected[tensorIndex][testCase.formulas[tensorIndex](shape, layer, head, testedPage, token, elementIndex%shape.HeadSize)] = uint16(elementIndex + 1)
			}

			cache.Import(testedPage, payload)
			exportedPayload := make([]byte, len(payload))
			cache.Export(testedPage, exportedPayload)

			if !slices.Equal(cache.Keys.Data, expected[0]) || !slices.Equal(cache.Values.Data, expected[1]) || !slices.Equal(exportedPayload, payload) {
				t.Errorf("%s, %+v: the imported offsets or the exported payload differ from the expected ones", name, shape)
			}
		}
	}
}

func BenchmarkConvert(b *testing.B) {
	shape := kvstore.Shape{DType: kvstore.BF16, Layers: 30, Heads: 3, Tokens: 16, HeadSize: 64}
	cache, payload := New(shape, 64, NewPackedLayout(shape.Tokens), allocateElements), shape.Payload(make([]byte, shape.Size()))
	for name, convert := range map[string]func(int32, []byte){"import": cache.Import, "export": cache.Export} {
		b.Run(name, func(b *testing.B) {
			b.SetBytes(int64(len(payload)))
			for page := int32(0); b.Loop(); page = (page + 1) % 64 {
				convert(page, payload)
			}
		})
	}
}
