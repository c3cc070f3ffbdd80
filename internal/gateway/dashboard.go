package gateway

// mayShowTenants is false if the API has keys and the admin listener has none,
// because any tenant that reaches the dashboard could then observe the others.
func (s *Server) mayShowTenants() bool { return s.adminAuth.HasKey() || !s.api.HasKeys() }
