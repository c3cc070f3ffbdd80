package httpserver

import "testing"

func TestValidateAddressChecksSyntaxAndExposure(t *testing.T) {
	for address, isValid := range map[string]bool{
		"8000": true, "[::1]:8000": true, "localhost:8000": true, "http://gateway.invalid:8000/": true,
		":8000": false, "0.0.0.0:8000": false, "192.0.2.1:8000": false, "localhost:65536": false, "localhost": false,
	} {
		if err := ValidateAddress("--listen", address, ExposurePolicy{}); (err == nil) != isValid {
			t.Errorf("%q: actual error %v, expected validity %t", address, err, isValid)
		}
	}
}
