package config

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/alecthomas/kong"
)

// testCLI has a flag of every value type, in commands that share one config file.
type testCLI struct {
	Config   string
	LogLevel Keyword `default:"info"`

	Serve struct {
		testAPIFlags
		MaxSeqs int  `default:"8"`
		Echo    bool `negatable:""`
	} `cmd:""`
	Gateway struct {
		testAPIFlags
		testModelFlags
		Models       testModelList
		WorkerSecret Credential
		TLSCert      string
		Store        string
	} `cmd:""`
	Worker struct {
		WorkerSecret Credential
		Threads      int
	} `cmd:""`
	Health struct{ Ready bool } `cmd:""`
}

func (*testCLI) BeforeResolve(command *kong.Context) error {
	_, err := Load(command)
	return err
}

type testAPIFlags struct {
	Listen            string `default:"127.0.0.1:8000"`
	APIKey            KeyList
	AdminKey          Credential
	Tenants           TenantList
	NoAuth            StringList `enum:"api,admin,worker"`
	RequestsPerMinute Count
}

type testModelFlags struct {
	Model           string
	ServedModelName StringList
	Decode, Worker  []string
	MaxModelLen     int
}

type testModelList []*ModelItem[testModelFlags]

func (l *testModelList) Decode(ctx *kong.DecodeContext) (err error) {
	*l, err = DecodeModelList[testModelFlags](ctx, nil)
	return err
}

func parseArgs(root *testCLI, args []string) (*kong.Context, error) {
	return kong.Must(root, WithDecimalInts()).Parse(args)
}

func mustParse(t *testing.T, args ...string) *testCLI {
	t.Helper()
	var root testCLI
	if _, err := parseArgs(&root, args); err != nil {
		t.Fatal(err)
	}
	return &root
}

func writeTempFile(t *testing.T, content string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "kvrelay.yaml")
	if err := os.WriteFile(path, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}
