package kernel

import "golang.org/x/sys/cpu"

// weightZeroPoint is added to each int8 weight, because VPDPBUSD requires one unsigned operand.
const weightZeroPoint = 128

func listAcceleratedSets() []*Set {
	if !cpu.X86.HasAVX2 || !cpu.X86.HasFMA {
		return nil
	}
	avx2 := Set{
		name: "avx2", multiplyPanel: multiplyPanelAVX2, computeScores: computeScoresAVX2, accumulateValues: accumulateValuesAVX2,
		findMax: findMaxAVX2, computeSoftmax: computeSoftmaxAVX2, computeExp: computeExpAVX2, sumSquares: sumSquaresAVX2,
		applyWeights: applyWeightsAVX2, scaleAndRound: scaleAndRoundAVX2, rotatePairs: rotatePairsAVX2, applySwiGLU: applySwiGLUAVX2,
		multiplyPanelInt8: multiplyPanelInt8AVX2, multiplyOutliers: multiplyOutliersAVX2, applyHadamard: applyHadamardAVX2,
		quantizeToInt8: quantizeToInt8AVX2, rescaleSums: rescaleSumsAVX2,
		multiplyPanelInt4: multiplyPanelInt4AVX2, measureInt4Errors: measureInt4ErrorsAVX2,
		singleRowPrefetchOffset: 1024, // 22 GB/s on Zen 3, compared with 19 GB/s when prefetching one slice ahead
	}
	if !cpu.X86.HasAVX512VNNI || !cpu.X86.HasAVX512DQ || !cpu.X86.HasAVX512VL {
		return []*Set{&avx2}
	}
	vnni := avx2
	vnni.name, vnni.multiplyPanelInt8, vnni.multiplyOutliers, vnni.rescaleSums = "vnni", multiplyPanelInt8AVX512, nil, rescaleSumsAVX512
	if !cpu.X86.HasAVX512BF16 {
		return []*Set{&vnni, &avx2}
	}
	return []*Set{{
		name: "avx512", multiplyPanel: multiplyPanelAVX512, computeScores: computeScoresAVX512, accumulateValues: accumulateValuesAVX512,
		findMax: findMaxAVX512, computeSoftmax: computeSoftmaxAVX512, computeExp: computeExpAVX512, sumSquares: sumSquaresAVX512,
		applyWeights: applyWeightsAVX512, scaleAndRound: scaleAndRoundAVX512, rotatePairs: rotatePairsAVX512, applySwiGLU: applySwiGLUAVX512,
		multiplyPanelInt8: multiplyPanelInt8AVX512, applyHadamard: applyHadamardAVX2,
		quantizeToInt8: quantizeToInt8AVX2, rescaleSums: rescaleSumsAVX512,
		multiplyPanelInt4: multiplyPanelInt4AVX2, measureInt4Errors: measureInt4ErrorsAVX2,
	}, &vnni, &avx2}
}
