package grammar

import (
	"fmt"
	"math/big"
	"strconv"
	"strings"
)

// A numberSet is the multiples of step in [lo, hi], written without an exponent. lo, hi and step are
// in units of 10^-decimalCount.
type numberSet struct {
	decimalCount int
	lo, hi, step *big.Int
}

func (s *numberSet) buildRule() Rule {
	return newRule(nodeSpec{kind: kindNumber, text: fmt.Sprint(s.decimalCount, s.lo, s.hi, s.step)})
}

// parseNumberSet parses the encoding that buildRule writes. It returns nil if text is malformed or
// exceeds the digit limits.
func parseNumberSet(text string) *numberSet {
	fields := strings.SplitN(text, " ", 5)
	if len(fields) != 4 || len(text) > 4*(maxIntegerDigits+maxFractionDigits) {
		return nil
	}
	decimalCount, err := strconv.Atoi(fields[0])
	if err != nil || decimalCount < 0 || decimalCount > maxFractionDigits {
		return nil
	}
	set := &numberSet{decimalCount, new(big.Int), new(big.Int), new(big.Int)}
	limit := computePowerOfTen(maxIntegerDigits + decimalCount)
	for i, x := range []*big.Int{set.lo, set.hi, set.step} {
		if _, ok := x.SetString(fields[i+1], 10); !ok || x.CmpAbs(limit) >= 0 {
			return nil
		}
	}
	if set.step.Sign() <= 0 {
		return nil
	}
	return set
}

func computePowerOfTen(exponent int) *big.Int {
	return new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(exponent)), nil)
}

// computeNextBytes returns the bytes that may follow prefix, which must be a prefix of a member of s.
func (s *numberSet) computeNextBytes(prefix string) (nextBytes byteSet) {
	for _, b := range []byte("-.0123456789") {
		if s.isValidPrefix(prefix + string(b)) {
			nextBytes.add(b)
		}
	}
	return nextBytes
}

// isValidPrefix reports whether text is a member of s or a prefix of one. text without its last byte
// must be a valid prefix.
func (s *numberSet) isValidPrefix(text string) bool {
	digits, isNegative := strings.CutPrefix(text, "-")
	if digits == "" {
		return s.intersectsRange(isNegative, new(big.Int), computePowerOfTen(maxIntegerDigits+s.decimalCount))
	}
	integerPart, fraction, hasPoint := strings.Cut(digits, ".")
	switch lastByte := digits[len(digits)-1]; {
	case lastByte == '.' && (integerPart == "" || fraction != "" || s.decimalCount == 0),
		lastByte != '.' && (lastByte < '0' || lastByte > '9'),
		len(integerPart) > 1 && integerPart[0] == '0',
		len(fraction) > s.decimalCount:
		return false
	}
	// The numbers with this prefix form one interval for each length of the integer part.
	start, width := s.parseDigits(integerPart, fraction)
	ten := big.NewInt(10)
	for length := len(integerPart); length <= maxIntegerDigits; length++ {
		if s.intersectsRange(isNegative, start, width) {
			return true
		}
		if hasPoint || integerPart == "0" || start.CmpAbs(s.lo) > 0 && start.CmpAbs(s.hi) > 0 {
			break
		}
		start.Mul(start, ten)
		width.Mul(width, ten)
	}
	return false
}

// contains reports whether text, which must be a valid prefix, is a member of s.
func (s *numberSet) contains(text string) bool {
	if text == "" || text[len(text)-1] < '0' {
		return false
	}
	digits, isNegative := strings.CutPrefix(text, "-")
	integerPart, fraction, _ := strings.Cut(digits, ".")
	value, _ := s.parseDigits(integerPart, fraction)
	return s.intersectsRange(isNegative, value, big.NewInt(1))
}

// parseDigits returns the value of the digits and the unit of the last digit, both in the units of s.
func (s *numberSet) parseDigits(integerPart, fraction string) (value, unit *big.Int) {
	unit = computePowerOfTen(s.decimalCount - len(fraction))
	value, _ = new(big.Int).SetString(integerPart+fraction, 10)
	return value.Mul(value, unit), unit
}

// intersectsRange reports whether s has a member with the sign isNegative and a magnitude in [start,
// start+width). Zero is not negative.
func (s *numberSet) intersectsRange(isNegative bool, start, width *big.Int) bool {
	var lo, hi, scratch big.Int
	one := big.NewInt(1)
	lo.Set(start)
	hi.Sub(hi.Add(start, width), one)
	if isNegative {
		if lo.Sign() == 0 {
			lo.Set(one)
		}
		scratch.Neg(&hi)
		hi.Neg(&lo)
		lo.Set(&scratch)
	}
	if lo.Cmp(s.lo) < 0 {
		lo.Set(s.lo)
	}
	if hi.Cmp(s.hi) > 0 {
		hi.Set(s.hi)
	}
	return hi.Cmp(&lo) >= 0 && hi.Sub(&hi, scratch.Mod(&hi, s.step)).Cmp(&lo) >= 0
}
