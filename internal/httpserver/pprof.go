package httpserver

import (
	"net/http"
	"net/http/pprof"
)

// ProfilePath is the path prefix of the pprof endpoints, without a trailing slash.
const ProfilePath = "/debug/pprof"

// NewProfileHandler serves the endpoints of net/http/pprof under [ProfilePath],
// except cmdline. It performs no authentication.
func NewProfileHandler() http.Handler {
	mux := http.NewServeMux()
	mux.HandleFunc(ProfilePath+"/", pprof.Index)
	mux.HandleFunc(ProfilePath+"/profile", pprof.Profile)
	mux.HandleFunc(ProfilePath+"/symbol", pprof.Symbol)
	mux.HandleFunc(ProfilePath+"/trace", pprof.Trace)
	mux.HandleFunc(ProfilePath+"/cmdline", func(w http.ResponseWriter, _ *http.Request) { // The index page links to it.
		http.Error(w, "The command line is not served, because it may contain keys.", http.StatusNotFound)
	})
	return mux
}
