package grammar

import "testing"

func TestSlowMaskIsCachedOnlyForItsScope(t *testing.T) {
	skipInShortMode(t)
	tokens, testCase := loadTokenizer(t, "smollm2"), buildAmbiguousCases()["many strings"]
	matcher := newMatcherWithPrefix(t, NewVocabulary(tokens), compileSchema(t, testCase[0]), tokens.Encode(testCase[1], false))
	if matcher.TryGetAllowedTokens() != nil {
		t.Fatal("expected a mask that is too slow for TryGetAllowedTokens")
	}
	matcher.GetAllowedTokens()
	for scope, expected := range []bool{true, false} {
		matcher.CacheScope = uint64(scope)
		if actual := matcher.TryGetAllowedTokens() != nil; actual != expected {
			t.Errorf("scope %d: is cached %v, expected %v", scope, actual, expected)
		}
	}
}
