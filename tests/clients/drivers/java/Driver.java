import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.*;
import java.util.concurrent.Future;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.clients.producer.*;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.*;

/** The driver for Java's kafka-clients. ../README.md describes its command line. */
public final class Driver {
    private static final String NULL = "NULL";
    private static final Duration POLL = Duration.ofMillis(100);
    private static volatile boolean stopping;

    private final String topic;
    private final Map<String, String> options = new HashMap<>();
    private final Map<String, Object> config = new HashMap<>();

    private Driver(String[] args) {
        config.put("bootstrap.servers", args[1]);
        topic = args[2];
        for (int i = 3; i < args.length; i++) {
            String[] pair = args[i].split("=", 2);
            options.put(pair[0], pair[1]);
        }
        secure();
    }

    private void secure() {
        String mechanism = options.get("mechanism");
        config.put("security.protocol",
                (mechanism == null ? "" : "SASL_") + (options.containsKey("ca") ? "SSL" : "PLAINTEXT"));
        Map.of("ca", "ssl.truststore", "identity", "ssl.keystore").forEach((option, store) -> {
            if (options.containsKey(option)) {
                config.put(store + ".type", "PEM");
                config.put(store + ".location", options.get(option));
            }
        });
        if (mechanism != null) {
            String module = mechanism.equals("PLAIN") ? "plain.Plain" : "scram.Scram";
            config.put("sasl.mechanism", mechanism);
            config.put("sasl.jaas.config", String.format(
                    "org.apache.kafka.common.security.%sLoginModule required username='%s' password='%s';",
                    module, options.get("user"), options.get("password")));
        }
    }

    public static void main(String[] args) throws Exception {
        Driver driver = new Driver(args);
        switch (args[0]) {
            case "write" -> driver.write();
            case "read" -> driver.read();
            case "member" -> driver.member();
            case "transact" -> driver.transact();
            case "share" -> new ShareWorkers(driver.topic, driver.options, driver.config).obey();
            default -> throw new IllegalArgumentException(args[0]);
        }
    }

    private static byte[] field(String text) {
        return text.equals(NULL) ? null : text.getBytes(StandardCharsets.UTF_8);
    }

    private static String text(byte[] field) {
        return field == null ? NULL : new String(field, StandardCharsets.UTF_8);
    }

    private void write() throws Exception {
        config.put("compression.type", options.get("codec"));
        config.put("linger.ms", 50);
        Integer partition = options.containsKey("partition") ? Integer.valueOf(options.get("partition")) : null;
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        List<Future<RecordMetadata>> sent = new ArrayList<>();
        try (var producer = new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer())) {
            for (String line : input.lines().toList()) {
                String[] fields = line.split("\t", -1);
                var record = new ProducerRecord<>(
                        topic, partition, Long.valueOf(fields[0]), field(fields[1]), field(fields[2]));
                for (String header : fields[3].split(",")) {
                    String[] pair = header.split("=", 2);
                    if (pair.length == 2) {
                        record.headers().add(pair[0], field(pair[1]));
                    }
                }
                sent.add(producer.send(record));
            }
        }
        for (var result : sent) {
            result.get();
        }
    }

    private void transact() {
        config.put("transactional.id", options.get("id"));
        var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
        try (var producer = new KafkaProducer<>(config, new StringSerializer(), new StringSerializer())) {
            producer.initTransactions();
            for (String line : input.lines().toList()) {
                String[] fields = line.split("\t");
                producer.beginTransaction();
                for (int p = 0; p < Integer.parseInt(options.get("partitions")); p++) {
                    producer.send(new ProducerRecord<>(topic, p, null, fields[1]));
                }
                producer.flush();
                if (fields[0].equals("commit")) {
                    producer.commitTransaction();
                } else {
                    producer.abortTransaction();
                }
            }
        }
    }

    private KafkaConsumer<byte[], byte[]> consumer() {
        config.put("auto.offset.reset", "earliest");
        config.put("fetch.max.wait.ms", 100);
        return new KafkaConsumer<>(config, new ByteArrayDeserializer(), new ByteArrayDeserializer());
    }

    private static int print(ConsumerRecords<byte[], byte[]> records) {
        for (var r : records) {
            String headers = Arrays.stream(r.headers().toArray())
                    .map(h -> h.key() + "=" + text(h.value()))
                    .collect(Collectors.joining(","));
            System.out.println(String.join("\t", "record", "" + r.partition(), "" + r.offset(),
                    "" + r.timestamp(), text(r.key()), text(r.value()), headers));
        }
        return records.count();
    }

    private void read() {
        config.put("max.partition.fetch.bytes", options.get("fetch_bytes"));
        try (var consumer = consumer()) {
            consumer.assign(IntStream.range(0, Integer.parseInt(options.get("partitions")))
                    .mapToObj(p -> new TopicPartition(topic, p))
                    .toList());
            for (int left = Integer.parseInt(options.get("count")); left > 0; ) {
                left -= print(consumer.poll(POLL));
            }
        }
    }

    private void member() {
        config.put("group.id", options.get("group"));
        config.put("group.instance.id", options.get("instance"));
        config.put("auto.commit.interval.ms", 200);
        boolean classic = !"consumer".equals(options.get("protocol"));
        if (classic) {
            config.put("session.timeout.ms", options.get("session_ms"));
            config.put("heartbeat.interval.ms", 300);
            boolean cooperative = "cooperative".equals(options.get("assignor"));
            config.put("partition.assignment.strategy",
                    (cooperative ? CooperativeStickyAssignor.class : RangeAssignor.class).getName());
        } else {
            config.put("group.protocol", "consumer");
        }

        Thread main = Thread.currentThread();
        Runtime.getRuntime().addShutdownHook(new Thread(() -> {
            stopping = true;
            try {
                main.join();
            } catch (InterruptedException e) {
                Thread.currentThread().interrupt();
            }
        }));
        try (var consumer = consumer()) {
            if (classic) {
                consumeClassic(consumer);
            } else {
                consumeByEpochs(consumer);
            }
        }
    }

    private static String owns(Consumer<?, ?> consumer) {
        // The epoch is read first: a member has let go of partitions before its epoch rises.
        int generation = consumer.groupMetadata().generationId();
        String owned = consumer.assignment().stream()
                .map(p -> "" + p.partition())
                .collect(Collectors.joining(" "));
        return "owns\t" + generation + "\t" + owned;
    }

    private void consumeClassic(Consumer<byte[], byte[]> consumer) {
        consumer.subscribe(List.of(topic), new ConsumerRebalanceListener() {
            @Override
            public void onPartitionsRevoked(Collection<TopicPartition> revoked) {}

            @Override
            public void onPartitionsAssigned(Collection<TopicPartition> added) {
                System.out.println(owns(consumer));
            }
        });
        while (!stopping) {
            print(consumer.poll(POLL));
        }
    }

    /** A member epoch rises without a callback, so this looks after each poll. */
    private void consumeByEpochs(Consumer<byte[], byte[]> consumer) {
        if (options.containsKey("pattern")) {
            consumer.subscribe(new SubscriptionPattern(options.get("pattern")));
        } else {
            consumer.subscribe(List.of(topic));
        }
        for (String printed = ""; !stopping; ) {
            print(consumer.poll(POLL));
            String owns = owns(consumer);
            if (!owns.equals(printed)) {
                System.out.println(printed = owns);
            }
        }
    }
}
