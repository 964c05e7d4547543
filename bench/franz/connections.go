package main

import (
	"crypto/pbkdf2"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"os"

	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
	"github.com/twmb/franz-go/pkg/sasl/oauth"
	"github.com/twmb/franz-go/pkg/sasl/scram"
)

// connections opens a client on `listener`, makes one request, and closes it. With `ca` that takes a
// full TLS handshake, with `token` an OAUTHBEARER login, and otherwise a SCRAM login.
func connections(j job) {
	var security kgo.Opt
	if j["ca"] != "" {
		config := &tls.Config{RootCAs: x509.NewCertPool(), MinVersion: tls.VersionTLS13}
		config.RootCAs.AppendCertsFromPEM(must(os.ReadFile(j["ca"])))
		security = kgo.DialTLSConfig(config)
	} else if j["token"] != "" {
		security = kgo.SASL(oauth.Auth{Token: j["token"]}.AsMechanism())
	} else {
		security = kgo.SASL(j.newUser().AsSha256Mechanism())
	}
	connect := func() error {
		client := j.client(security, kgo.SeedBrokers(j["listener"]), kgo.DisableClientMetrics())
		defer client.Close()
		return client.Ping(ctx)
	}
	// A new user reaches the broker a moment after the controller.
	waitUntil(func() bool { return connect() == nil })
	j.repeat(j.number("clients"), func(int) func() {
		return func() { check(connect()) }
	})
}

func (j job) newUser() scram.Auth {
	const sha256Mechanism, iterations = 1, 4096
	user := scram.Auth{User: j["topic"], Pass: j["seed"]}
	salt := appendText(nil, j.random(0), 32)
	request := kmsg.AlterUserSCRAMCredentialsRequest{Upsertions: []kmsg.AlterUserSCRAMCredentialsRequestUpsertion{{
		Name: user.User, Mechanism: sha256Mechanism, Iterations: iterations, Salt: salt,
		SaltedPassword: must(pbkdf2.Key(sha256.New, user.Pass, salt, iterations, sha256.Size)),
	}}}
	succeeded(must(request.RequestWith(ctx, j.client())).Results[0].ErrorCode)
	return user
}
