package httpio

import (
	"errors"
	"math"
	"strconv"
)

// ErrWrongType is the error with which a wire type rejects a JSON value.
// The client sees the description of the expected type instead.
var ErrWrongType = errors.New("JSON value has the wrong type")

// An Integer is a JSON integer. It may be written as 100.0 or 1e2, which JSON Schema
// allows and which clients that store settings as floats send.
type Integer int

// UnmarshalJSON clamps the value to ±2^53.
func (n *Integer) UnmarshalJSON(data []byte) error {
	value, err := strconv.ParseFloat(string(data), 64)
	if err != nil || value != math.Trunc(value) {
		return ErrWrongType
	}
	// This exceeds every limit, and sums of clamped values cannot overflow.
	const maxMagnitude = 1 << 53
	*n = Integer(min(max(value, -maxMagnitude), maxMagnitude))
	return nil
}
