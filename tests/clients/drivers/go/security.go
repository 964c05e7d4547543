package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"log"
	"os"

	"github.com/IBM/sarama"
	"github.com/segmentio/kafka-go"
	"github.com/segmentio/kafka-go/sasl"
	kafkagoscram "github.com/segmentio/kafka-go/sasl/scram"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/sasl/plain"
	franzscram "github.com/twmb/franz-go/pkg/sasl/scram"
	"github.com/xdg-go/scram"
)

const sha512 = "SCRAM-SHA-512"

// tls is nil for plain text.
func (j job) tls() *tls.Config {
	if j.options["ca"] == "" {
		return nil
	}
	config := &tls.Config{RootCAs: x509.NewCertPool()}
	config.RootCAs.AppendCertsFromPEM(must(os.ReadFile(j.options["ca"])))
	if file := j.options["identity"]; file != "" {
		config.Certificates = []tls.Certificate{must(tls.LoadX509KeyPair(file, file))}
	}
	return config
}

// usesScram ends the driver if it is asked for a mechanism that it does not have.
func (j job) usesScram() bool {
	mechanism := j.options["mechanism"]
	if mechanism != "" && mechanism != sha512 {
		log.Fatalf("this driver has no %s", mechanism)
	}
	return mechanism == sha512
}

func (j job) franzClient(options ...kgo.Opt) *kgo.Client {
	options = append(options, kgo.SeedBrokers(j.broker))
	if config := j.tls(); config != nil {
		options = append(options, kgo.DialTLSConfig(config))
	}
	user, password := j.options["user"], j.options["password"]
	if j.options["mechanism"] == "PLAIN" {
		options = append(options, kgo.SASL(plain.Auth{User: user, Pass: password}.AsMechanism()))
	} else if j.usesScram() {
		options = append(options, kgo.SASL(franzscram.Auth{User: user, Pass: password}.AsSha512Mechanism()))
	}
	client := must(kgo.NewClient(options...))
	// Other calls would try a wrong password again without end.
	if user != "" {
		if err := client.Ping(context.Background()); err != nil {
			log.Fatal(err)
		}
	}
	return client
}

func (j job) kafkaGoLogin() sasl.Mechanism {
	if !j.usesScram() {
		return nil
	}
	return must(kafkagoscram.Mechanism(kafkagoscram.SHA512, j.options["user"], j.options["password"]))
}

func (j job) kafkaGoDialer() *kafka.Dialer {
	dialer := *kafka.DefaultDialer
	dialer.TLS, dialer.SASLMechanism = j.tls(), j.kafkaGoLogin()
	return &dialer
}

// saramaScram is the SCRAM that sarama leaves to its users.
type saramaScram struct{ *scram.ClientConversation }

func (s *saramaScram) Begin(user, password, actAs string) error {
	s.ClientConversation = must(scram.SHA512.NewClient(user, password, actAs)).NewConversation()
	return nil
}

func (j job) saramaConfig() *sarama.Config {
	config := sarama.NewConfig()
	config.Net.TLS.Config = j.tls()
	config.Net.TLS.Enable = config.Net.TLS.Config != nil
	if login := &config.Net.SASL; j.usesScram() {
		login.Enable, login.Mechanism = true, sha512
		login.User, login.Password = j.options["user"], j.options["password"]
		login.SCRAMClientGeneratorFunc = func() sarama.SCRAMClient { return &saramaScram{} }
	}
	return config
}
