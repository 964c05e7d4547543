import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.*;
import org.apache.kafka.clients.consumer.*;
import org.apache.kafka.common.serialization.StringDeserializer;

/** The verb `share` of Java's driver. ../README.md describes its orders. */
final class ShareWorkers {
    private final String topic;
    private final Map<String, Object> config;
    private final Map<String, ShareConsumer<String, String>> workers = new HashMap<>();
    private final Map<ShareConsumer<?, ?>, Map<Long, ConsumerRecord<String, String>>> held = new HashMap<>();

    ShareWorkers(String topic, Map<String, String> options, Map<String, Object> connection) {
        this.topic = topic;
        config = new HashMap<>(connection);
        config.put("group.id", options.get("group"));
        config.put("max.poll.records", options.get("max_records"));
        config.put("share.acquire.mode", options.getOrDefault("acquire", "batch_optimized"));
        config.put("share.acknowledgement.mode", "explicit");
        config.put("fetch.max.wait.ms", 50);
    }

    void obey() {
        new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8)).lines().forEach(line -> {
            List<String> words = List.of(line.split(" "));
            var worker = workers.computeIfAbsent(words.get(1), name -> join());
            List<String> answer = switch (words.get(0)) {
                case "poll" -> poll(worker);
                case "ack" -> acknowledge(worker, words.subList(2, words.size()));
                case "close" -> {
                    workers.remove(words.get(1)).close();
                    yield List.of();
                }
                default -> throw new IllegalArgumentException(line);
            };
            System.out.println(String.join("\t", answer));
        });
    }

    private ShareConsumer<String, String> join() {
        var worker = new KafkaShareConsumer<>(config, new StringDeserializer(), new StringDeserializer());
        worker.subscribe(List.of(topic));
        return worker;
    }

    private List<String> poll(ShareConsumer<String, String> worker) {
        List<String> records = new ArrayList<>();
        for (var record : worker.poll(Duration.ofMillis(100))) {
            held.computeIfAbsent(worker, key -> new HashMap<>()).put(record.offset(), record);
            records.add(record.offset() + " " + record.deliveryCount().orElseThrow() + " " + record.value());
        }
        return records;
    }

    private List<String> acknowledge(ShareConsumer<String, String> worker, List<String> outcomes) {
        for (String outcome : outcomes) {
            String[] pair = outcome.split("=");
            var type = AcknowledgeType.valueOf(pair[1].toUpperCase(Locale.ROOT));
            worker.acknowledge(held.get(worker).get(Long.valueOf(pair[0])), type);
        }
        return worker.commitSync().values().stream()
                .flatMap(Optional::stream)
                .map(error -> error.getClass().getSimpleName())
                .toList();
    }
}
